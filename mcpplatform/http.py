"""uvicorn's HTTP protocol, without two packets and a new timer for every small call.

It also bounds what a stranger's connection can hold, which uvicorn leaves to a proxy. It leans on
uvicorn's internals, so pyproject.toml holds uvicorn to one minor version.
"""

import asyncio
import math
import socket
import struct
import sys
import time

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mcpplatform.protocol.replies import ANSWER_AT_ONCE, HAS_HUNG_UP, SINCE_ARRIVAL, UNTIL_READ

MAX_HEAD_BYTES = 128 * 1024

# Of Linux's `struct tcp_info`: `tcpi_state`, and `tcpi_last_data_recv`, which is in milliseconds.
_TCP_INFO = struct.Struct("B51xI")
_ESTABLISHED = 1
# It counts in ticks. Erring early would make a call seem older than the answer that it follows.
_TICK = 0.02

_HEAD = b"HTTP/1.1 200 OK\r\n%bcontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
_WORTH_COPYING = 16 * 1024  # Bytes. One buffer is quicker to send than two.


class Protocol(HttpToolsProtocol):
    _head_size = 0
    # What the last look at the connection found unfinished.
    _uploading: object = None
    _unsent = 0
    _is_lost = False
    _last_arrival = math.inf  # Kept for when the socket can no longer be asked.
    _has_peer_closed = False  # The kernel knows that before the event loop has read as far.
    _usual: tuple[object, bytes] = (None, b"")  # The headers of every answer, and as they are sent.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        shortcuts: dict[str, object] = {
            ANSWER_AT_ONCE: self._answer_at_once,
            UNTIL_READ: self.flow.drain,
            HAS_HUNG_UP: self._has_hung_up,
        }
        if sys.platform == "linux":
            shortcuts[SINCE_ARRIVAL] = self._since_arrival
        self.app_state = {**self.app_state, **shortcuts}
        self._answered_at = time.monotonic()
        self._look()

    def connection_lost(self, exc: Exception | None) -> None:
        """The socket is about to be closed, and a request on it may not have been served yet."""
        if sys.platform == "linux" and self.cycle and not self.cycle.response_complete:
            self._last_arrival = time.monotonic() - self._since_arrival()
        self._is_lost = True
        super().connection_lost(exc)
        self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        begun = self.scope
        while True:
            try:
                self.parser.feed_data(data)
                break
            except (HttpParserError, HttpParserUpgrade) as stop:
                if isinstance(stop, HttpParserError) or self.scope["method"] == "CONNECT":
                    self.send_400_response("Invalid HTTP request received.")
                    return
                self.parser = HttpRequestParser(self)
                data = self._head_without_upgrade() + data[stop.args[0] :]
        if self.scope is not begun:
            self._head_size = 0
        elif self.cycle is None or self.cycle.scope is not begun:
            self._head_size += len(data)
            if self._head_size > MAX_HEAD_BYTES:
                self.send_400_response(f"The headers are over {MAX_HEAD_BYTES:,} bytes.")

    def _should_upgrade(self) -> bool:
        return True  # So that uvicorn starts nothing for a request whose body the parser skips.

    def _head_without_upgrade(self) -> bytes:
        """Some clients offer h2c with every request. The offer is declined, and the rest stands."""
        method, version = self.scope["method"].encode(), self.scope["http_version"].encode()
        kept = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(kept))

    def on_response_complete(self) -> None:
        self._answered_at = time.monotonic()
        if self.pipeline or self.flow.read_paused:
            super().on_response_complete()
            self._unset_keepalive_if_required()

    def _answer_at_once(self, scope: object, body: bytes) -> bool:
        """Send a 200 with JSON, or return False to have it sent the usual way."""
        cycle = self.cycle
        is_plain = cycle.scope is scope and cycle.keep_alive and not cycle.waiting_for_100_continue
        if not is_plain or self.flow.write_paused or self.transport.is_closing():
            return False
        if cycle.default_headers is not self._usual[0]:  # They change once a second.
            headers = cycle.default_headers
            self._usual = headers, b"".join([b"%b: %b\r\n" % header for header in headers])
        head = _HEAD % (self._usual[1], len(body))
        if len(body) < _WORTH_COPYING:
            self.transport.write(head + body)
        else:
            self.transport.writelines((head, body))
        cycle.response_started = cycle.response_complete = True
        cycle.message_event.set()
        self.on_response_complete()
        return True

    def _since_arrival(self) -> float:
        """Seconds since the kernel received the request, which is before this process read it."""
        connection = self.transport.get_extra_info("socket")
        if self._is_lost or connection.family == socket.AF_UNIX:
            return time.monotonic() - self._last_arrival
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        state, milliseconds = _TCP_INFO.unpack(info)
        self._has_peer_closed = state != _ESTABLISHED
        return float(milliseconds / 1000 - _TICK)

    def _has_hung_up(self) -> bool:
        return self._has_peer_closed or self.transport.is_closing()

    def _look(self) -> None:
        """End a connection that rests, never finishes a request, or has stopped reading."""
        cycle, left = self.cycle, float(self.timeout_keep_alive)
        is_serving = cycle is not None and not cycle.response_complete
        uploading = cycle if is_serving and cycle.more_body and not self.pipeline else None
        unsent = self.transport.get_write_buffer_size()
        if (uploading and uploading is self._uploading) or 0 < unsent == self._unsent:
            self.transport.abort()  # `close` would wait for the client to read.
            return
        self._uploading, self._unsent = uploading, unsent
        if not (is_serving or unsent):
            left -= time.monotonic() - self._answered_at
        if left <= 0:
            self.transport.close()
        else:
            self._timer = self.loop.call_later(left, self._look)
