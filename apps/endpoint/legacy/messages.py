"""Serves one JSON-RPC message of an old client, `initialize` and session methods included."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar, cast

import msgspec
from msgspec import UNSET, UnsetType

from mcpplatform.apps.access import scopes
from mcpplatform.apps.catalog import registry
from mcpplatform.apps.concurrency import thread_pool
from mcpplatform.apps.endpoint import dispatch, instructions, traffic
from mcpplatform.apps.endpoint.exchange import Exchange
from mcpplatform.apps.endpoint.legacy import server_requests, sessions, translation
from mcpplatform.apps.endpoint.legacy.models import SessionState
from mcpplatform.apps.endpoint.legacy.sessions import Session
from mcpplatform.apps.endpoint.listings import CAPABILITIES
from mcpplatform.apps.endpoint.subscriptions import MAX_SUBJECTS
from mcpplatform.apps.events import bus
from mcpplatform.apps.traffic import retirement
from mcpplatform.apps.traffic.counters import MAX_TEXT
from mcpplatform.apps.traffic.signals import Feature, Health
from mcpplatform.authoring import Caller, Client
from mcpplatform.protocol import errors, headers, requests, ui, versions, wire
from mcpplatform.protocol.errors import ProtocolError, malformed, quote
from mcpplatform.protocol.requests import (
    Envelope,
    Implementation,
    LogLevel,
    Meta,
    Request,
    RequestId,
)
from mcpplatform.protocol.wire import Json, JsonObject

REPLY = "(reply)"
SHARED_METHODS = {*versions.LISTINGS, *versions.CALLS, "completion/complete"}
NOTIFICATIONS = ("initialized", "cancelled", "progress", "roots/list_changed")
# Until a client sets a level, these revisions leave the choice to the server.
DEFAULT_LOG_LEVEL: LogLevel = "info"

MAX_URI_CHARACTERS = 200_000

T = TypeVar("T")
SessionMethod: TypeAlias = Callable[[Exchange, Session, Envelope], Awaitable[None]]


class Reply(msgspec.Struct):
    jsonrpc: Literal["2.0"]
    id: RequestId | None
    result: JsonObject | None = None
    error: JsonObject | None = None
    method: UnsetType = UNSET


class _Cancellation(msgspec.Struct, rename="camel"):
    request_id: RequestId


class _InitializeParams(msgspec.Struct, rename="camel"):
    protocol_version: str
    capabilities: JsonObject | None = None
    client_info: Implementation | None = None


class _Level(msgspec.Struct):
    level: LogLevel


class _Subject(msgspec.Struct):
    uri: str


def read(exchange: Exchange, body: bytes) -> Envelope | Reply:
    try:
        return exchange.read_envelope(body)
    except ProtocolError as error:
        if error.code == errors.INVALID_REQUEST and (reply := _as_reply(body)):
            exchange.method, exchange.request_id = REPLY, None
            return reply
        raise


def admit(exchange: Exchange) -> None:
    """Answer errors with HTTP 200 from here on, since the transport has accepted the message."""
    exchange.reword = lambda problem: translation.error(problem, exchange.method, admitted=True)


async def serve(exchange: Exchange, session: Session, message: Envelope | Reply) -> None:
    assert exchange.caller
    if isinstance(message, Reply):
        await thread_pool.query(
            server_requests.accept_reply, exchange.caller, message.id, message.result
        )
    elif message.id is not UNSET:
        exchange.request_id = message.id
        admit(exchange)
        await respond(exchange, await _result(exchange, session, message, message.id))
        return
    elif message.method == "notifications/cancelled":
        with suppress(ProtocolError):  # One that names no request is to be ignored.
            bus.publish(_cancel_topic(session, _read_params(message, _Cancellation).request_id))
    await exchange.respond(202)


async def respond(exchange: Exchange, result: JsonObject) -> None:
    exchange.outcome = traffic.outcome_of(result)
    await exchange.respond_with(translation.result(result, exchange.client.protocol_version))


async def _result(
    exchange: Exchange, session: Session, envelope: Envelope, request_id: RequestId
) -> JsonObject:
    assert exchange.caller
    method = envelope.method
    if feature := traffic.FEATURE_OF_METHOD.get(method):
        traffic.use(exchange, [feature])
    if session_method := SESSION_METHODS.get(method):
        dispatch.backstop.charge(exchange.caller, exchange.began)
        await session_method(exchange, session, envelope)
        return {}
    if method not in SHARED_METHODS:
        raise errors.unknown_method(method)
    params = exchange.params = requests.read_params(envelope)
    exchange.meta = params.meta or Meta()
    exchange.meta.log_level = _log_level(exchange.caller, session)
    request = Request(request_id, method, params, exchange.meta, _as_reachable(exchange))
    headers.check_request(exchange.headers, request, required=False)
    exchange.cancel_on_disconnect()
    with bus.following(_cancel_topic(session, request_id), partial(_cancel, exchange)):
        return await server_requests.serve(exchange, exchange.caller, request)


def _as_reachable(exchange: Exchange) -> Client:
    """Return the client without its capabilities if there is no stream to ask it on."""
    if exchange.accepts(b"text/event-stream"):
        return exchange.client
    return msgspec.structs.replace(exchange.client, capabilities={})


def _log_level(caller: Caller, session: Session) -> LogLevel | None:
    if retirement.refuses(Feature.LOGGING, caller, session.client.name):
        return None
    return cast(LogLevel, session.state.log_level) or DEFAULT_LOG_LEVEL


def _cancel(exchange: Exchange, _: Json) -> None:
    exchange.pauses_run = True
    exchange.abandon()


def _cancel_topic(session: Session, request_id: RequestId) -> str:
    return f"cancel:{session.id}:{quote(request_id)}"


def _as_reply(body: bytes) -> Reply | None:
    with suppress(ValueError, ProtocolError):
        wire.check_depth(body)
        reply = msgspec.json.decode(body, type=Reply)
        if reply.result is not None or reply.error is not None:
            return reply
    return None


def negotiate(exchange: Exchange, envelope: Envelope) -> JsonObject:
    """Sets `exchange.client` to what was agreed, and returns the result of `initialize`."""
    assert exchange.caller
    params = _read_params(envelope, _InitializeParams)
    info, version = params.client_info or Implementation(), params.protocol_version
    if version not in versions.OLD:
        # The client is offered the newest that has a handshake, and decides whether to stay.
        offered = retirement.offered(exchange.caller, info.name[:MAX_TEXT])
        version = next((each for each in offered if each in versions.OLD), versions.OLD[0])
        exchange.signals = {*exchange.signals, Health.VERSION_ERROR.value}
    declared = Client(version, "", "", params.capabilities or {})
    possible = [
        "sampling",
        "roots",
        *(["elicitation"] if version >= translation.ELICITATION else []),
    ]
    capabilities: JsonObject = {name: {} for name in possible if declared.supports(name)}
    if version >= translation.URL_MODE and declared.supports("elicitation.url"):
        modes = ["form", "url"] if declared.supports("elicitation") else ["url"]
        capabilities["elicitation"] = {mode: {} for mode in modes}
    shows_pages = ui.is_declared(declared.capabilities)
    if shows_pages:
        capabilities["extensions"] = ui.DECLARATION
    exchange.client = Client(version, info.name[:MAX_TEXT], info.version[:MAX_TEXT], capabilities)
    traffic.use(exchange, [Feature.HANDSHAKE])
    traffic.enforce(exchange, version)
    served = {name: value for name, value in CAPABILITIES.items() if name != "extensions"}
    if shows_pages:
        served["extensions"] = {ui.EXTENSION: {}}
    return {
        "protocolVersion": version,
        "capabilities": served,
        "serverInfo": instructions.server_info(exchange.selection, exchange.caller),
        **instructions.for_caller(exchange.selection, exchange.caller),
    }


def _read_params(envelope: Envelope, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(envelope.params, type=shape)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise malformed(f"Invalid params: {error}.") from None


async def _ping(*_: Any) -> None:
    pass


async def _set_level(_exchange: Exchange, session: Session, envelope: Envelope) -> None:
    level = _read_params(envelope, _Level).level
    await thread_pool.query(
        sessions.change, session, lambda state: setattr(state, "log_level", level)
    )


async def _subscribe(exchange: Exchange, session: Session, envelope: Envelope) -> None:
    uri = _read_params(envelope, _Subject).uri
    assert exchange.caller
    caller = exchange.selection.narrow(exchange.caller)
    found = registry.current().resolve(versions.READ_RESOURCE, uri, caller)
    if not found:
        message = f"Resource not found: {quote(uri)}."
        raise ProtocolError(message, code=errors.OLD_NOT_FOUND, data={"uri": uri})
    scopes.require(exchange.caller, found[0].spec.toolset, writes=False)

    def add(state: SessionState) -> None:
        state.uris = list(dict.fromkeys([*state.uris, uri]))
        if len(state.uris) > MAX_SUBJECTS:
            raise ProtocolError(f"A session can follow at most {MAX_SUBJECTS:,} resources.")
        if sum(map(len, state.uris)) > MAX_URI_CHARACTERS:
            raise ProtocolError(f"A session's URIs can total {MAX_URI_CHARACTERS:,} characters.")

    await thread_pool.query(sessions.change, session, add)


async def _unsubscribe(_exchange: Exchange, session: Session, envelope: Envelope) -> None:
    uri = _read_params(envelope, _Subject).uri

    def remove(state: SessionState) -> None:
        state.uris = [each for each in state.uris if each != uri]

    await thread_pool.query(sessions.change, session, remove)


SESSION_METHODS: dict[str, SessionMethod] = {
    "ping": _ping,
    "logging/setLevel": _set_level,
    "resources/subscribe": _subscribe,
    "resources/unsubscribe": _unsubscribe,
}
_counted = [REPLY, *SESSION_METHODS, *(f"notifications/{n}" for n in NOTIFICATIONS)]
traffic.known_methods.update({name: name for name in _counted})
