"""The `/mcp` application: checks a request's origin, caller and revision, and serves it."""

from collections.abc import Awaitable

from django.conf import settings
from msgspec import UNSET

from mcpplatform.apps.endpoint import bodies, credentials, dispatch, responses, traffic
from mcpplatform.apps.endpoint.exchange import Exchange, Receive, Scope, Send
from mcpplatform.apps.endpoint.legacy import transports
from mcpplatform.apps.limits import memory
from mcpplatform.apps.traffic import retirement
from mcpplatform.apps.traffic.signals import Feature
from mcpplatform.protocol import errors, headers, replies, requests
from mcpplatform.protocol.requests import Envelope, Request
from mcpplatform.protocol.versions import LATEST, OLD, SERVER_INFO

_LATEST = LATEST.encode()
_OLD_VERBS = {"GET": transports.get, "DELETE": transports.delete}
# The specification has a 2026 server ignore these, so they are counted but never refused.
_IGNORED_HEADERS = {
    transports.SESSION_HEADER: Feature.SESSION_ID.value,
    b"last-event-id": Feature.LAST_EVENT_ID.value,
}


class Endpoint:
    def __init__(self) -> None:
        self._meta = {SERVER_INFO: settings.MCP_SERVER_INFO}
        self._max_body = settings.MCP_MAX_BODY_BYTES

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange = Exchange(scope, receive, send)
        return responses.answer_once(exchange, self._serve(exchange))

    async def _serve(self, exchange: Exchange) -> None:
        credentials.check(exchange)
        verb = exchange.scope["method"]
        if verb != "POST" and not (
            verb in _OLD_VERBS and transports.SESSION_HEADER in exchange.headers
        ):
            return await _other_verb(exchange)
        # Before the body, so that a stranger cannot make the server parse a large one.
        caller = await credentials.admit(exchange)
        if not retirement.cache.is_loaded:
            await traffic.load_rules()
        if verb != "POST":
            exchange.method = verb
            return await _OLD_VERBS[verb](exchange)
        body = await bodies.read(exchange, self._max_body)
        is_latest = exchange.headers.get(b"mcp-protocol-version") == _LATEST
        if not is_latest and transports.claims(exchange, body):
            return await transports.post(exchange, body)
        envelope = exchange.read_envelope(body)
        # No revision is agreed before the handshake, so its body decides, whatever the header.
        if envelope.method == "initialize" and transports.claims(exchange, body):
            return await transports.post(exchange, body)
        if exchange.weight >= memory.HEAVY:
            await bodies.pause(exchange)
        if request := _admit(exchange, envelope):
            exchange.cancel_on_disconnect()
            result = await dispatch.serve(exchange, caller, request)
            if "inputRequests" in result:
                traffic.use_questions(exchange, result)
            exchange.outcome = traffic.outcome_of(result)
            meta = exchange.result_meta or self._meta
            return await exchange.respond_with(replies.completed(result, meta))
        return await exchange.respond(202)


def _admit(exchange: Exchange, envelope: Envelope) -> Request | None:
    """None for a notification, of which this revision needs none."""
    method = envelope.method
    if envelope.id is UNSET:
        return None
    params = None
    try:
        params = exchange.params = requests.read_params(envelope)
        request = requests.read_request(envelope.id, method, params)
    except errors.ProtocolError:
        _refuse_if_foreign(exchange, method if params is None else None)
        raise
    exchange.meta, exchange.client = request.meta, request.client
    version = request.client.protocol_version
    headers.check_version(exchange.headers, version)
    if version != LATEST:
        reason = "" if version not in OLD else "That revision begins with initialize."
        raise traffic.unsupported(exchange, version, reason)
    headers.check_request(exchange.headers, request)
    if retirement.cache.value.by_subject:
        traffic.enforce(exchange, LATEST)
    if not exchange.headers.keys().isdisjoint(_IGNORED_HEADERS):
        exchange.signals = {f for name, f in _IGNORED_HEADERS.items() if name in exchange.headers}
    if method in traffic.FEATURE_OF_METHOD:  # It is unknown here, whatever its rule.
        exchange.signals = {*exchange.signals, traffic.FEATURE_OF_METHOD[method]}
    if request.meta.log_level:
        traffic.use(exchange, [Feature.LOGGING])
    return request


def _refuse_if_foreign(exchange: Exchange, method: str | None) -> None:
    """Params are malformed only by our rules, which another revision or method need not share."""
    named = exchange.headers.get(b"mcp-protocol-version", _LATEST).decode("latin-1")
    if named != LATEST and named not in OLD:
        raise traffic.unsupported(exchange, named)
    if method is not None and method not in dispatch.HANDLERS:
        raise errors.unknown_method(method)


async def _other_verb(exchange: Exchange) -> None:
    if exchange.scope["method"] != "OPTIONS" or not exchange.extra_headers:
        raise errors.refused(405, "This endpoint takes POST, and GET or DELETE with a session.")
    asked = exchange.headers.get(b"access-control-request-headers", b"")
    allowed = [
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
        (b"access-control-allow-headers", asked),
    ]
    exchange.counted = True
    await exchange.respond(200, more=allowed)
