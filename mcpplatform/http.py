"""uvicorn's HTTP protocol, without two packets and a new timer for every small call.

It leans on uvicorn's internals, so pyproject.toml holds uvicorn to one minor version.
"""

import asyncio
import time

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from apps.protocol.replies import ANSWER_AT_ONCE

_HEAD = b"HTTP/1.1 200 OK\r\n%bcontent-type: application/json\r\ncontent-length: %d\r\n\r\n"


class Protocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, ANSWER_AT_ONCE: self._answer_at_once}
        self._answered_at = time.monotonic()
        self._close_if_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._idle_timer.cancel()

    def on_response_complete(self) -> None:
        self._answered_at = time.monotonic()
        if self.pipeline or self.flow.read_paused:
            super().on_response_complete()

    def _answer_at_once(self, scope: object, body: bytes) -> bool:
        """Send a 200 with JSON, or return False to have it sent the usual way."""
        cycle = self.cycle
        is_plain = cycle.scope is scope and cycle.keep_alive and not cycle.waiting_for_100_continue
        if not is_plain or self.flow.write_paused or self.transport.is_closing():
            return False
        usual = b"".join([b"%b: %b\r\n" % header for header in cycle.default_headers])
        self.transport.writelines((_HEAD % (usual, len(body)), body))
        cycle.response_started = cycle.response_complete = True
        cycle.message_event.set()
        self.on_response_complete()
        return True

    def _close_if_idle(self) -> None:
        """This also ends a connection that never finishes the head of a request."""
        is_serving = self.cycle is not None and not self.cycle.response_complete
        idle = 0.0 if is_serving else time.monotonic() - self._answered_at
        if idle >= self.timeout_keep_alive:
            self.transport.close()
        else:
            left = self.timeout_keep_alive - idle
            self._idle_timer = self.loop.call_later(left, self._close_if_idle)
