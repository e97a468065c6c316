"""A request's way in: where from, who, what, and then the reply."""

import asyncio
import logging

from django.conf import settings
from msgspec import UNSET

from apps.endpoint import credentials, methods, origins
from apps.endpoint.exchange import Exchange, HeaderList, Receive, Scope, Send
from apps.protocol import errors, headers, replies, requests
from apps.protocol.errors import ProtocolError
from apps.protocol.requests import RequestId
from apps.protocol.versions import SERVER_INFO
from apps.runs import faults
from apps.runtime import connections

logger = logging.getLogger("mcpplatform.endpoint")

_HEADERS_BY_STATUS: dict[int, HeaderList] = {
    401: credentials.CHALLENGE,
    405: [(b"allow", b"POST")],
    503: [(b"retry-after", b"1")],
}


class Endpoint:
    def __init__(self) -> None:
        self._meta = {SERVER_INFO: settings.MCP_SERVER_INFO}
        self._max_body = settings.MCP_MAX_BODY_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            await self._serve(exchange)
        except asyncio.CancelledError:
            if not exchange.gone:
                raise
        finally:
            exchange.close()

    async def _serve(self, exchange: Exchange) -> None:
        request_id: RequestId | None = None
        body, username = b"", ""
        try:
            origins.check(exchange)
            if exchange.scope["method"] != "POST":
                return await _other_verb(exchange)
            # Before the body, so that a stranger cannot make the server parse anything.
            caller = (await credentials.identify(credentials.presented(exchange))).caller
            username = caller.username
            body = await exchange.read_body(self._max_body)
            envelope = requests.read_envelope(body)
            if envelope.id is UNSET:
                return await _notification(exchange, envelope.method)
            request_id = envelope.id
            params = requests.read_params(envelope)
            request = requests.read_request(request_id, envelope.method, params)
            headers.check_request(exchange.headers, request)
            exchange.meta = request.meta
            exchange.cancel_on_disconnect()
            result = await methods.handler(request.method)(exchange, caller, request)
            reply = replies.result(request_id, result, self._meta)
        except Exception as error:
            problem = _as_protocol_error(error, username)
            if request_id is None and problem.code == errors.INVALID_REQUEST:
                request_id = requests.salvage_id(body)
            extra = _HEADERS_BY_STATUS.get(problem.status, ())
            await exchange.respond(problem.status, replies.error(request_id, problem), extra)
        else:
            await exchange.respond(200, reply)


async def _other_verb(exchange: Exchange) -> None:
    if exchange.scope["method"] != "OPTIONS" or not exchange.extra_headers:
        raise errors.refused(405, "This endpoint takes only POST.")
    asked = exchange.headers.get(b"access-control-request-headers", b"")
    allowed = [(b"access-control-allow-methods", b"POST"), (b"access-control-allow-headers", asked)]
    await exchange.respond(200, more=allowed)


async def _notification(exchange: Exchange, method: str) -> None:
    if not method.startswith("notifications/"):
        raise errors.refused(400, f"{errors.quote(method)} is a request, so it needs an id.")
    await exchange.respond(202)


def _as_protocol_error(error: Exception, username: str) -> ProtocolError:
    if isinstance(error, ProtocolError):
        if error.code == errors.HEADER_MISMATCH:
            logger.warning("Refused a request of %r. %s", username, error)
        return error
    if connections.is_outage(error):
        return errors.unavailable("The database is unavailable.")
    message = faults.apology("The request", faults.report(error, "endpoint"))
    return ProtocolError(message, code=errors.INTERNAL_ERROR)
