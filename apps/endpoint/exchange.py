"""One POST and its response, which is plain JSON unless something has to be said first."""

import asyncio
import io
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeAlias

from django.conf import settings
from msgspec import UNSET

from mcpplatform.apps.endpoint.selection import EVERYTHING
from mcpplatform.apps.engine.sessions import Channel
from mcpplatform.apps.limits import memory
from mcpplatform.apps.limits.capacity import Capacity
from mcpplatform.apps.runs import delivery
from mcpplatform.apps.runs.delivery import Delivery
from mcpplatform.apps.runs.models import Run
from mcpplatform.authoring import Caller, Client
from mcpplatform.backend import ToolSpec
from mcpplatform.protocol import errors, headers, replies, requests, wire
from mcpplatform.protocol.requests import SEVERITY, Envelope, LogLevel, Meta, Params, RequestId
from mcpplatform.protocol.wire import Json, JsonObject

Scope: TypeAlias = dict[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[dict[str, Any]]]
Send: TypeAlias = Callable[[dict[str, Any]], Awaitable[None]]
HeaderList: TypeAlias = Sequence[tuple[bytes, bytes]]

# Watching for a disconnect takes a task, which most calls are too quick to need. So one timer
# starts them, for those of a group that are still open this many seconds after its last began.
WATCH_AFTER = 0.05
# For a client that reads slowly, the oldest notifications are dropped.
MAX_UNSENT, MAX_UNSENT_BYTES = 1000, 4 * 1024 * 1024

_KEEP_THEMSELVES_ALIVE = ("GET", "subscriptions/listen", "")  # The last is a batch: its parts do.

_JSON = (b"content-type", b"application/json")
_EVENT_STREAM = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
)


capacity = Capacity()


class Exchange(Channel):
    # What is learnt of the request as it is read, for its reply and for the counters.
    selection = EVERYTHING
    caller: Caller | None = None
    warning = ""  # For the caller, beside a tool's result.
    client = Client("", "", "", {})
    request_id: RequestId | None = None
    method = ""
    body_size = 0
    params: Params | None = None
    meta = Meta()
    spec: ToolSpec | None = None
    toolset = ""  # The one whose room it takes up, while it does.
    wrapper = ""  # The tool through which the call came, if it did.
    result_meta: JsonObject | None = None  # In place of the server's usual.
    is_old = False
    transport = "http"
    outcome = "ok"
    refusal = ""  # An `Outcome` for the call log, if the request was refused.
    counted = False
    deliveries: Sequence[Delivery] = ()  # To be recorded once the reply is written.

    reword: Callable[[errors.ProtocolError], errors.ProtocolError] | None = None
    extra_headers: HeaderList = ()
    streaming = False
    closed = False
    large_reply = b""  # Sent once the call has returned, and so has let go of its objects.
    _unsent_bytes = 0
    _last_progress = -math.inf
    _unsent: deque[bytes] | None = None
    _pump: "asyncio.Task[None] | None" = None
    _serving: "asyncio.Task[None] | None" = None
    _peers: "set[Exchange] | None" = None
    _watcher: "asyncio.Task[None] | None" = None
    _keep_alive: asyncio.TimerHandle | None = None

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.began = time.monotonic()
        self.scope = scope
        self.headers = headers.collect(scope["headers"])
        self.receive = receive
        self._send = send
        self._loop = asyncio.get_running_loop()

    def read_envelope(self, body: bytes) -> Envelope:
        try:
            envelope = requests.read_envelope(body)
        except errors.ProtocolError as error:
            if error.code == errors.INVALID_REQUEST:
                self.request_id = requests.salvage_id(body)
            raise
        self.method = envelope.method
        if envelope.id is not UNSET:
            self.request_id = envelope.id
        elif not self.method.startswith("notifications/"):
            raise errors.refused(
                400, f"{errors.quote(self.method)} is a request, so it needs an id."
            )
        return envelope

    def cancel_on_disconnect(self) -> None:
        """From here on, a client that hangs up cancels the task that is serving it."""
        loop = self._loop
        self._serving = asyncio.current_task(loop)
        if loop not in _unwatched:
            _unwatched[loop] = set()
            loop.call_later(WATCH_AFTER, _close_group, loop, context=Context())
        self._peers = _unwatched[loop]
        self._peers.add(self)

    def enter(self, size: int) -> None:
        """Count the request against the process's capacity, until `leave`."""
        capacity.enter(size)

    def enter_toolset(self, toolset: str) -> None:
        capacity.enter_toolset(toolset)
        self.toolset = toolset

    def leave(self, size: int, is_complete: bool) -> None:
        capacity.leave(size, self.toolset, is_complete)
        self.toolset = ""

    def arrived_at(self) -> float:
        """A frozen process reads a request late, perhaps after its retry was answered."""
        since_arrival = self.scope.get("state", {}).get(replies.SINCE_ARRIVAL, float)
        waited = float(since_arrival())  # First, so that a pause here cannot backdate it.
        return min(self.began, time.monotonic() - waited)

    def deliver(self, run: Run) -> None:
        self.carry(delivery.of(run))

    def carry(self, deliveries: Sequence[Delivery]) -> None:
        if not self.has_hung_up():
            self.deliveries = [*self.deliveries, *deliveries]

    def has_hung_up(self) -> bool:
        # The watch for a disconnect starts too late for a quick call.
        return self.gone or bool(self.scope.get("state", {}).get(replies.HAS_HUNG_UP, bool)())

    def close(self) -> None:
        self.closed = True
        if self.deliveries and not self.gone:
            delivery.record(self.deliveries)
        if self._peers:
            self._peers.discard(self)
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None  # Its error refers to this, and the cycle would keep the body.
            if self._keep_alive:
                self._keep_alive.cancel()
        if self._pump:
            self._pump.cancel()

    def respond_with(self, result: JsonObject) -> Awaitable[None]:
        message = {"jsonrpc": "2.0", "id": self.request_id, "result": result}
        if replies.has_long_text(result):
            return self._respond_in_slices(message)
        return self.respond(200, wire.encode(message))

    async def _respond_in_slices(self, message: JsonObject) -> None:
        body = io.BytesIO()
        for piece in wire.pieces(message):
            if body.write(piece) > memory.LARGE_REPLY_BYTES // 2:
                await asyncio.sleep(0)
        await self.respond(200, body.getvalue())

    async def respond(self, status: int, body: bytes = b"", more: HeaderList = ()) -> None:
        self.closed = True
        if self._pump:
            await self._pump
        if status == 200 and len(body) > memory.LARGE_REPLY_BYTES and self.caller and not more:
            self.large_reply = body
            return
        if self.streaming or (status == 200 and body and not self.accepts(b"application/json")):
            await self.send_event(body, last=True)
            return
        if status == 200 and not more and self._answer_at_once(body):
            return
        fields = [_JSON, (b"content-length", b"%d" % len(body)), *self.extra_headers, *more]
        await self._send({"type": "http.response.start", "status": status, "headers": fields})
        await self._send({"type": "http.response.body", "body": body})

    def _answer_at_once(self, body: bytes) -> bool:
        """Send a plain JSON answer the quick way, if the server has one."""
        at_once = self.scope.get("state", {}).get(replies.ANSWER_AT_ONCE)
        is_plain = self.scope["method"] == "POST" and not self.extra_headers
        return bool(at_once and is_plain and at_once(self.scope, body))

    async def send_large_reply(self) -> None:
        """Send it as fast as it is read. Only then does it count as delivered."""
        body, self.large_reply = self.large_reply, b""
        deliveries, self.deliveries = self.deliveries, ()
        assert self.caller
        user, size = self.caller.user_id, len(body) + self.body_size
        if not memory.unread_replies.add(user, size):
            del body  # The error's traceback would keep it until the next garbage collection.
            raise self._too_many_unread()
        try:
            if is_event := self.streaming or not self.accepts(b"application/json"):
                deliveries = delivery.in_event(deliveries, body)
                await self.send_raw(b"event: message\ndata: ")
            elif len(body) <= memory.PIECE_BYTES and self._answer_at_once(body):
                await self.scope["state"][replies.UNTIL_READ]()
                self.carry(deliveries)
                return
            else:
                fields = [_JSON, (b"content-length", b"%d" % len(body)), *self.extra_headers]
                await self._send({"type": "http.response.start", "status": 200, "headers": fields})
            for start in range(0, len(body), memory.PIECE_BYTES):
                if start:
                    await asyncio.sleep(0)
                piece = body[start : start + memory.PIECE_BYTES]
                if self.has_hung_up():
                    return
                await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            self.deliveries = deliveries
            await self._send({"type": "http.response.body", "body": b"\n\n" * is_event})
        finally:
            memory.unread_replies.remove(user, size)

    def _too_many_unread(self) -> errors.ProtocolError:
        cause = "Too many large replies have not been read yet, so this one was not sent."
        if self.is_poll or not self.run_id:
            return errors.unavailable(cause)
        # A 503 would invite the same call again.
        advice = f"The call itself stands: do not repeat it. Call {replies.poll(self.run_id)}."
        return errors.ProtocolError(f"{cause} {advice}", code=errors.INTERNAL_ERROR, status=200)

    async def finish_notifying(self) -> None:
        if self._pump:
            await self._pump

    async def end_unanswered(self) -> None:
        """For a request that was cancelled, or a stream that has no last word."""
        self.closed = True
        await self.send_event(None, last=True)

    async def send_event(self, message: bytes | None, *, last: bool = False) -> None:
        """`None` sends a comment, which keeps proxies from closing a quiet stream."""
        event = b":\n\n" if message is None else b"event: message\ndata: %b\n\n" % message
        await self.send_raw(event, last=last)

    async def send_raw(self, event: bytes, *, last: bool = False) -> None:
        if not self.streaming:
            self.streaming = True
            fields = [*_EVENT_STREAM, *self.extra_headers]
            await self._send({"type": "http.response.start", "status": 200, "headers": fields})
        await self._send({"type": "http.response.body", "body": event, "more_body": not last})

    def progress(self, progress: float, total: float | None, message: str | None) -> None:
        token = self.meta.progress_token
        if token is not None and self._last_progress < progress < math.inf:
            self._last_progress = progress
            known = total if total is not None and math.isfinite(total) else None
            params: JsonObject = {"progress": progress, "total": known}
            params |= {"progressToken": token, "message": message}
            if self._notify("notifications/progress", replies.without_none(params)):
                self.progressed_at = time.monotonic()

    def log(self, data: Json, level: LogLevel, source: str) -> None:
        wanted = self.meta.log_level
        if wanted is not None and SEVERITY[level] >= SEVERITY[wanted]:
            self._notify("notifications/message", {"level": level, "logger": source, "data": data})

    def _notify(self, method: str, params: JsonObject) -> bool:
        if self.closed or not self.accepts(b"text/event-stream"):
            return False
        message = replies.notification(method, params)
        if _running_loop() is self._loop:
            self._enqueue(message)
        else:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._enqueue, message)
        return True

    def _enqueue(self, message: bytes) -> None:
        if self.closed:
            return
        if self._unsent is None:
            self._unsent = deque()
        self._unsent.append(message)
        self._unsent_bytes += len(message)
        while len(self._unsent) > MAX_UNSENT or self._unsent_bytes > MAX_UNSENT_BYTES:
            self._unsent_bytes -= len(self._unsent.popleft())
        if self._pump is None or self._pump.done():
            self._pump = self._loop.create_task(self._drain(self._unsent))

    async def _drain(self, unsent: deque[bytes]) -> None:
        while unsent:
            self._unsent_bytes -= len(unsent[0])
            await self.send_event(unsent.popleft() or None)  # An empty one is a keep-alive.

    def accepts(self, media_type: bytes) -> bool:
        """Clients send incomplete Accept headers, so only naming just the other type says no."""
        accept = self.headers.get(b"accept", b"")
        if media_type in accept or b"*" in accept:
            return True
        return b"application/json" not in accept and b"text/event-stream" not in accept

    def watch(self) -> None:
        self._watcher = self._loop.create_task(self._until_disconnect())
        # Only a client that names the type, since to any other a slow call should still be JSON.
        takes_events = b"text/event-stream" in self.headers.get(b"accept", b"")
        if takes_events and self.method not in _KEEP_THEMSELVES_ALIVE:
            self._keep_alive_later()

    def _keep_alive_later(self) -> None:
        """A proxy gives up on a response that is silent for long, so it becomes a stream."""

        def send() -> None:
            if not self._unsent:
                self._enqueue(b"")
            self._keep_alive_later()

        self._keep_alive = self._loop.call_later(settings.MCP_SSE_KEEP_ALIVE.total_seconds(), send)

    async def _until_disconnect(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
        self.abandon()

    def abandon(self) -> None:
        if self._serving and not (self.closed or self.gone):
            self.gone = True
            self._serving.cancel()


_unwatched: dict[asyncio.AbstractEventLoop, set[Exchange]] = {}


def _close_group(loop: asyncio.AbstractEventLoop) -> None:
    loop.call_later(WATCH_AFTER, _watch, _unwatched.pop(loop))


def _watch(exchanges: set[Exchange]) -> None:
    while exchanges:
        exchanges.pop().watch()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
