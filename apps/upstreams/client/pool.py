"""Connections to one host. The stock pool looks at every one of them for every request, so a slow
upstream with many calls open would slow the whole event loop.
"""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator
from functools import cache

import httpx2

from apps.upstreams.client.sockets import Socket
from apps.upstreams.client.troubles import Lost, Unsent

MAX_REPLY_BYTES = 16 * 1024 * 1024
TOO_LONG = f"answered with over {MAX_REPLY_BYTES:,} bytes"

tls = cache(ssl.create_default_context)


class Pool(httpx2.AsyncBaseTransport):
    """Its failures are `Trouble`."""

    def __init__(self, connect_timeout: float) -> None:
        self.busy = 0
        self._connect_timeout = connect_timeout
        self._idle: dict[Socket, float] = {}  # The freshest comes last.

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        encoded = _head_of(request) + request.content
        body = _Body(self, socket := self._reuse() or await self._connect(request.url))
        try:
            status, headers = await socket.exchange(encoded)
        except BaseException:
            await body.aclose()
            raise
        response = httpx2.Response(status, headers=headers, stream=body)
        body.is_endless = is_stream(response)
        if status >= 300:  # The SDK reads a challenge's body whole, however far it inflates.
            response.headers.pop("content-encoding", None)
        return response

    async def aclose(self) -> None:
        for socket in list(self._idle):
            socket.close()

    def _reuse(self) -> Socket | None:
        while self._idle:
            socket, good_until = self._idle.popitem()
            if time.monotonic() < good_until:  # Its own timer is late if the loop was held up.
                return socket
            socket.close()
        return None

    async def _connect(self, url: httpx2.URL) -> Socket:
        context = tls() if url.scheme == "https" else None
        host, port = url.raw_host.decode(), url.port or (443 if context else 80)
        try:
            async with asyncio.timeout(self._connect_timeout):
                _, socket = await asyncio.get_running_loop().create_connection(
                    lambda: Socket(self._idle), host, port, ssl=context
                )
        except (OSError, UnicodeError) as error:  # Their own words can hold the address.
            raise Unsent(f"could not be reached ({type(error).__name__})") from None
        return socket


class _Body(httpx2.AsyncByteStream):
    def __init__(self, pool: Pool, socket: Socket) -> None:
        self.is_endless = False
        self._pool, self._socket = pool, socket
        pool.busy += 1

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        while piece := await self._socket.read():
            if (size := size + len(piece)) > MAX_REPLY_BYTES and not self.is_endless:
                raise Lost(TOO_LONG)
            yield piece

    async def aclose(self) -> None:
        self._pool.busy -= 1
        self._socket.release()


def is_stream(response: httpx2.Response) -> bool:
    """The SDK limits each of its events."""
    kind = response.headers.get("content-type", "").lower()
    return response.status_code == 200 and kind.startswith("text/event-stream")


def _head_of(request: httpx2.Request) -> bytes:
    lines = [b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
    lines += [b"%s: %s" % header for header in request.headers.raw]
    head = b"\r\n".join(lines)
    if not head.count(b"\r") == head.count(b"\n") == len(lines) - 1:
        raise Unsent("cannot be sent a header that has a line break in it")
    return head + b"\r\n\r\n"
