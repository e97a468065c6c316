"""The event loop of `serve`. A tool's `sys.exit` cannot stop it, and it accepts while busy."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import uvloop

from mcpplatform.coroutines import EXITS

# Seconds. Idle processes that share the port have spread a burst among them by then.
ACCEPT_DELAY = 0.02


class Loop(uvloop.Loop):
    def run_until_complete(self, work: Any) -> Any:
        task = asyncio.ensure_future(work, loop=self)
        while True:
            try:
                return super().run_until_complete(task)
            except EXITS:
                if task.done():
                    raise

    async def create_server(self, protocol_factory: Any, *args: Any, **options: Any) -> Any:
        if options.get("ssl"):
            return await super().create_server(protocol_factory, *args, **options)
        acceptor = _Acceptor(self, protocol_factory)
        acceptor.server = await super().create_server(acceptor.new_protocol, *args, **options)
        return acceptor.server


class _Acceptor:
    """Accepts the connections that uvloop leaves waiting: it takes one in each turn of the loop.

    A client that timed out retries on a new connection, just when turns are slow.
    """

    server: Any  # uvloop does not export its type.

    def __init__(self, loop: Loop, protocol_factory: Callable[[], asyncio.Protocol]) -> None:
        self._loop, self._protocol_factory = loop, protocol_factory
        self._is_due = False
        self._connecting: set[asyncio.Task[None]] = set()

    def new_protocol(self) -> asyncio.Protocol:
        if not self._is_due:
            self._is_due = True
            self._loop.call_later(ACCEPT_DELAY, self._accept_waiting)
        return self._protocol_factory()

    def _accept_waiting(self) -> None:
        self._is_due = False
        for listener in self.server.sockets:
            with suppress(OSError), listener.dup() as own:  # Ends when nobody waits.
                for _ in range(socket.SOMAXCONN):
                    task = self._loop.create_task(self._connect(own.accept()[0]))
                    self._connecting.add(task)
                    task.add_done_callback(self._connecting.discard)

    async def _connect(self, connection: socket.socket) -> None:
        transport, _ = await self._loop.connect_accepted_socket(self._protocol_factory, connection)
        if not self.server.is_serving():  # Too late to be told of the shutdown.
            cast(asyncio.BaseTransport, transport).close()  # uvloop's stub is wrong.
