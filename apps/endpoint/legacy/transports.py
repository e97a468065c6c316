"""The old transports: Streamable HTTP of 2025 on `/mcp`, and HTTP+SSE of 2024 on `/sse`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qs

import msgspec
from django.conf import settings
from msgspec import UNSET, Raw

from mcpplatform.apps.concurrency import thread_pool
from mcpplatform.apps.database import clock
from mcpplatform.apps.endpoint import bodies, credentials, responses, traffic
from mcpplatform.apps.endpoint.exchange import Exchange, HeaderList, Receive, Scope, Send
from mcpplatform.apps.endpoint.legacy import messages, sessions, translation
from mcpplatform.apps.endpoint.legacy.sessions import Session, SessionStream
from mcpplatform.apps.events import bus
from mcpplatform.apps.runs.delivery import Delivery
from mcpplatform.apps.traffic import retirement
from mcpplatform.apps.traffic.signals import Feature
from mcpplatform.authoring import Client
from mcpplatform.protocol import errors, requests, versions, wire
from mcpplatform.protocol.requests import Envelope

# It takes a response, and with it the duty to record what the response delivers.
Sink = Callable[[bytes, Sequence[Delivery]], Awaitable[object]]
# None is a keep-alive.
StreamSink = Callable[[bytes | None], Awaitable[object]]

SESSION_HEADER = b"mcp-session-id"
MAX_BATCH = 100

traffic.known_methods.update({verb: verb for verb in ("GET", "DELETE")})

SSE_TRANSPORT = "http+sse"

_BEFORE_HANDSHAKE = Client(versions.OLD[-1], "", "", {})


def _mark_old(exchange: Exchange) -> None:
    exchange.reword = lambda problem: translation.error(problem, exchange.method, admitted=False)
    exchange.is_old = True
    # These revisions say that a dropped connection is not a cancellation.
    exchange.pauses_run = False


class Part(Exchange):
    """One message of a batch, or of HTTP+SSE. What it says goes to sinks, not to a response."""

    def __init__(self, whole: Exchange, aside: StreamSink, final: Sink) -> None:
        super().__init__(whole.scope, _receive_nothing, _discard)
        self.caller, self.client, self.transport = whole.caller, whole.client, whole.transport
        self.signals, self.body_size = whole.signals, whole.body_size
        self.selection, self.weight = whole.selection, whole.weight
        self.warning = whole.warning
        self._aside, self._final = aside, final
        _mark_old(self)

    async def respond(self, status: int, body: bytes = b"", more: HeaderList = ()) -> None:
        self.closed = True
        await self.finish_notifying()
        deliveries, self.deliveries = self.deliveries, ()
        if body:
            await self._final(body, deliveries)

    def has_hung_up(self) -> bool:
        return self.gone  # Its answer may not travel on the connection that brought it.

    async def send_event(self, message: bytes | None, *, last: bool = False) -> None:
        if not last:  # Only the whole ends the stream.
            await self._aside(message)


async def _receive_nothing() -> dict[str, Any]:
    return await asyncio.Future()


async def _discard(_message: dict[str, Any]) -> None:
    pass


def claims(exchange: Exchange, body: bytes) -> bool:
    """Whether a POST is an old client's. Per-request `_meta` marks a new one, whatever else."""
    is_old = SESSION_HEADER in exchange.headers or _header_version(exchange) in versions.OLD
    if is_old and b'/protocolVersion"' not in body:
        return True
    with suppress(errors.ProtocolError):
        envelope = requests.read_envelope(body)
        is_old = is_old or envelope.method == "initialize"
        meta = requests.read_params(envelope).meta
        return is_old and (meta is None or meta.version is None)
    return is_old


async def post(exchange: Exchange, body: bytes) -> None:
    _mark_old(exchange)
    exchange.client = Client(_header_version(exchange), "", "", {})
    if body.lstrip().startswith(b"["):
        return await _batch(exchange, await _session(exchange), body)
    message = messages.read(exchange, body)
    if isinstance(message, Envelope) and message.method == "initialize" and message.id is not UNSET:
        messages.admit(exchange)
        return await _initialize(exchange, message)
    return await messages.serve(exchange, await _session(exchange), message)


async def get(exchange: Exchange) -> None:
    _mark_old(exchange)
    await _session(exchange)
    # Events have no ids, so there is nothing to resume from.
    resuming = [Feature.LAST_EVENT_ID] if b"last-event-id" in exchange.headers else []
    traffic.use(exchange, [Feature.GET_STREAM, *resuming])
    await SessionStream.serve(exchange, exchange.headers[SESSION_HEADER], b":\n\n")


async def delete(exchange: Exchange) -> None:
    _mark_old(exchange)
    session = await _session(exchange)
    await thread_pool.query(sessions.change, session, lambda state: setattr(state, "ended", True))
    await exchange.respond(200)


async def _initialize(exchange: Exchange, envelope: Envelope) -> None:
    result = messages.negotiate(exchange, envelope)
    traffic.enforce(exchange, Feature.SESSION_ID)
    token = await thread_pool.query(sessions.issue, exchange.caller, exchange.client)
    exchange.extra_headers = [*exchange.extra_headers, (SESSION_HEADER, token)]
    await messages.respond(exchange, result)


async def _session(exchange: Exchange) -> Session:
    assert exchange.caller
    token, named = exchange.headers.get(SESSION_HEADER), _header_version(exchange)
    if token is None:
        raise errors.refused(400, f"Revision {named} needs the Mcp-Session-Id from initialize.")
    session = await sessions.find(exchange.caller, token)
    exchange.client = session.client
    if named and named not in versions.OLD:
        agreed = session.client.protocol_version
        raise traffic.unsupported(exchange, named, f"This session speaks {agreed}.")
    traffic.use(exchange, [Feature.SESSION_ID])
    traffic.enforce(exchange, session.client.protocol_version)
    return session


async def _batch(exchange: Exchange, session: Session, body: bytes) -> None:
    if (version := session.client.protocol_version) > translation.BATCHES:
        raise errors.refused(400, f"Revision {version} has no batches: send one message a POST.")
    wire.check_depth(body)
    try:
        parts = msgspec.json.decode(body, type=list[Raw])
    except msgspec.DecodeError as error:
        raise requests.not_json(body, error) from None
    if not 0 < len(parts) <= MAX_BATCH:
        raise errors.refused(400, f"A batch holds 1 to {MAX_BATCH} messages.")
    answers: list[bytes] = []
    carried: list[Delivery] = []

    async def collect(answer: bytes, deliveries: Sequence[Delivery]) -> None:
        answers.append(answer)
        carried.extend(deliveries)

    async def serve(part: Part, text: bytes) -> None:
        try:
            await messages.serve(part, session, messages.read(part, text))
        finally:
            part.gone |= exchange.gone
            exchange.extra_headers = list(
                dict([*part.extra_headers, *exchange.extra_headers]).items()
            )

    exchange.counted = True  # Each of its messages is counted instead.
    exchange.cancel_on_disconnect()
    async with asyncio.TaskGroup() as group:
        for text in parts:
            part = Part(exchange, exchange.send_event, collect)
            group.create_task(responses.answer_once(part, serve(part, bytes(text))))
    if answers:
        # A slow message beside a quick one makes both late.
        exchange.carry([each._replace(at=clock.timestamp()) for each in carried])
        await exchange.respond(200, b"[%b]" % b",".join(answers))
    elif exchange.streaming:
        await exchange.end_unanswered()
    else:
        await exchange.respond(202)


def _header_version(exchange: Exchange) -> str:
    return exchange.headers.get(b"mcp-protocol-version", b"").decode("latin-1")


async def serve_sse(scope: Scope, receive: Receive, send: Send) -> None:
    exchange = Exchange(scope, receive, send)
    exchange.transport, exchange.client = SSE_TRANSPORT, _BEFORE_HANDSHAKE
    exchange.signals = {Feature.HTTP_SSE.value}
    _mark_old(exchange)
    await responses.answer_once(exchange, _route_sse(exchange))


async def _route_sse(exchange: Exchange) -> None:
    credentials.check(exchange)
    caller = await credentials.admit(exchange)
    await traffic.load_rules()
    query = parse_qs(exchange.scope["query_string"].decode("latin-1"))
    token = query.get("session", [""])[0].encode()
    if exchange.scope["method"] == "GET":
        await _open_sse(exchange)
    elif exchange.scope["method"] == "POST" and token:
        await _post_sse(exchange, await sessions.find(caller, token))
    else:
        raise errors.refused(405, "Open this stream with GET. Streamable HTTP is at /mcp.")


async def _open_sse(exchange: Exchange) -> None:
    exchange.method = "GET"
    rule = retirement.restriction(Feature.HTTP_SSE)
    # An exception by client can be told only from the handshake, which is still to come.
    if not (rule and rule.except_clients):
        traffic.enforce(exchange, Feature.HTTP_SSE)
    token = await _resumed_token(exchange) or await thread_pool.query(
        sessions.issue, exchange.caller, exchange.client
    )
    path = settings.MCP_PUBLIC_PATH + exchange.scope["path"].rstrip("/")
    address = b"%b?session=%b" % (path.encode(), token)
    mode = b"&tools=search" if exchange.selection.searches else b""
    opening = b"event: endpoint\nid: %b\ndata: %b%b\n\n" % (token, address, mode)
    await SessionStream.serve(exchange, token, opening)


async def _resumed_token(exchange: Exchange) -> bytes | None:
    """Return the session of an EventSource that has reconnected, and repeats no handshake."""
    assert exchange.caller
    token = exchange.headers.get(b"last-event-id")
    if not token:
        return None
    traffic.use(exchange, [Feature.LAST_EVENT_ID])
    try:
        exchange.client = (await sessions.find(exchange.caller, token)).client
    except sessions.Unknown:
        return None
    return token


async def _post_sse(exchange: Exchange, session: Session) -> None:
    exchange.client = session.client
    message = messages.read(exchange, await bodies.read(exchange, settings.MCP_MAX_BODY_BYTES))
    is_handshake = isinstance(message, Envelope) and message.method == "initialize"
    if not is_handshake:
        traffic.enforce(exchange, Feature.HTTP_SSE)
        traffic.enforce(exchange, session.client.protocol_version)
    if not isinstance(message, Envelope) or message.id is UNSET:
        await messages.serve(exchange, session, message)
        return
    relay = partial(_relay, session.id)
    part = Part(exchange, relay, relay)
    part.headers = {**part.headers, b"accept": b"*/*"}  # The POST's own response is empty.
    part.method, part.request_id, exchange.counted = exchange.method, exchange.request_id, True
    await exchange.respond(202)
    serve = _initialize_sse if is_handshake else messages.serve
    await responses.answer_once(part, serve(part, session, message))


async def _initialize_sse(part: Exchange, session: Session, envelope: Envelope) -> None:
    result = messages.negotiate(part, envelope)
    traffic.enforce(part, Feature.HTTP_SSE)
    client = msgspec.structs.astuple(part.client)
    await thread_pool.query(
        sessions.change, session, lambda state: setattr(state, "client", client)
    )
    await messages.respond(part, result)


async def _relay(
    session_id: str, message: bytes | None, deliveries: Sequence[Delivery] = ()
) -> None:
    """Pass a message to the session's stream on any instance. That keeps itself alive."""
    if message:
        mail = {"mail": message.decode(), "deliveries": deliveries}
        bus.publish(sessions.topic(session_id), mail)
