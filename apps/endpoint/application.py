"""A request's way in: where from, who, which revision, allowed now, and then what it asks."""

from django.conf import settings
from msgspec import UNSET

from apps.endpoint import credentials, methods, origins, replying, tally
from apps.endpoint.exchange import Exchange, Receive, Scope, Send
from apps.endpoint.legacy import streamable
from apps.protocol import errors, headers, replies, requests
from apps.protocol.requests import Request
from apps.protocol.versions import LATEST, OLD, SERVER_INFO
from apps.traffic import policy
from apps.traffic.signals import Feature

_LATEST = LATEST.encode()
_OLD_VERBS = {"GET": streamable.get, "DELETE": streamable.delete}
# The specification has a 2026 server ignore these, so they are counted but never refused.
_IGNORED_HEADERS = {
    streamable.SESSION_HEADER: Feature.SESSION_ID.value,
    b"last-event-id": Feature.LAST_EVENT_ID.value,
}


class Endpoint:
    def __init__(self) -> None:
        self._meta = {SERVER_INFO: settings.MCP_SERVER_INFO}
        self._max_body = settings.MCP_MAX_BODY_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        await replying.see_through(exchange, self._serve(exchange))

    async def _serve(self, exchange: Exchange) -> None:
        origins.check(exchange)
        verb = exchange.scope["method"]
        if verb != "POST" and not (
            verb in _OLD_VERBS and streamable.SESSION_HEADER in exchange.headers
        ):
            return await _other_verb(exchange)
        # Before the body, so that a stranger cannot make the server parse anything.
        caller = exchange.caller = (
            await credentials.identify(credentials.presented(exchange))
        ).caller
        if policy.stored is None:
            await tally.load_rules()
        if verb != "POST":
            exchange.method = verb
            return await _OLD_VERBS[verb](exchange)
        body = await exchange.read_body(self._max_body)
        is_latest = exchange.headers.get(b"mcp-protocol-version") == _LATEST
        if not is_latest and streamable.claims(exchange, body):
            return await streamable.post(exchange, body)
        if request := _admit(exchange, body):
            exchange.cancel_on_disconnect()
            result = await methods.serve(exchange, caller, request)
            if "inputRequests" in result:
                tally.use_questions(exchange, result)
            exchange.outcome = tally.outcome_of(result)
            return await exchange.respond(200, replies.result(request.id, result, self._meta))
        return await exchange.respond(202)


def _admit(exchange: Exchange, body: bytes) -> Request | None:
    """None for a notification, of which this revision needs none."""
    envelope = exchange.read_envelope(body)
    method = envelope.method
    if envelope.id is UNSET:
        return None
    params = None
    try:
        params = requests.read_params(envelope)
        request = requests.read_request(envelope.id, method, params)
    except errors.ProtocolError:
        _refuse_if_foreign(exchange, method if params is None else None)
        raise
    exchange.meta, exchange.client = request.meta, request.client
    version = request.client.protocol_version
    headers.check_version(exchange.headers, version)
    if version != LATEST:
        reason = "" if version not in OLD else "That revision begins with initialize."
        raise tally.unsupported(exchange, version, reason)
    headers.check_request(exchange.headers, request)
    if policy.stored:
        tally.enforce(exchange, LATEST)
    if not exchange.headers.keys().isdisjoint(_IGNORED_HEADERS):
        exchange.signals = {f for name, f in _IGNORED_HEADERS.items() if name in exchange.headers}
    if method in tally.FEATURE_OF_METHOD:  # It is unknown here, whatever its rule.
        exchange.signals = {*exchange.signals, tally.FEATURE_OF_METHOD[method]}
    if request.meta.log_level:
        tally.use(exchange, [Feature.LOGGING])
    return request


def _refuse_if_foreign(exchange: Exchange, method: str | None) -> None:
    """Params are malformed only by our rules, which another revision or method need not share."""
    named = exchange.headers.get(b"mcp-protocol-version", _LATEST).decode("latin-1")
    if named != LATEST and named not in OLD:
        raise tally.unsupported(exchange, named)
    if method is not None and method not in methods.HANDLERS:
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
