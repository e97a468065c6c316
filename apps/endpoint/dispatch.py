"""Routing a request to the handler of its method, under the limits on rates and load."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import TypeAlias

from mcpplatform.apps.endpoint import (
    calls,
    listings,
    spans,
    subscriptions,
    tasks,
    traffic,
    wrapped_calls,
)
from mcpplatform.apps.endpoint.exchange import Exchange
from mcpplatform.apps.limits import rates
from mcpplatform.apps.limits.models import RateLimit
from mcpplatform.apps.limits.windows import Refund
from mcpplatform.apps.telemetry import tracing
from mcpplatform.apps.traffic.models import Outcome
from mcpplatform.authoring import Caller, ToolError
from mcpplatform.backend import Unavailable
from mcpplatform.protocol import errors, replies, versions
from mcpplatform.protocol.requests import Request
from mcpplatform.protocol.wire import JsonObject

Handler: TypeAlias = Callable[[Exchange, Caller, Request], Awaitable[JsonObject]]

HANDLERS: dict[str, Handler] = {
    "server/discover": listings.discover,
    **dict.fromkeys(versions.LISTINGS, listings.page),
    versions.CALL_TOOL: calls.call_tool,
    versions.GET_PROMPT: calls.get_prompt,
    versions.READ_RESOURCE: calls.read_resource,
    "completion/complete": calls.complete,
    "subscriptions/listen": subscriptions.listen,
    "tasks/get": tasks.get,
    "tasks/update": tasks.update,
    "tasks/cancel": tasks.cancel,
}
traffic.known_methods.update({name: name for name in HANDLERS})


_METHODS = dict.fromkeys(versions.CALLS, RateLimit.Methods.CALL) | dict.fromkeys(
    (*versions.LISTINGS, "server/discover", "completion/complete"), RateLimit.Methods.LIST
)

backstop = rates.Backstop()


def serve(exchange: Exchange, caller: Caller, request: Request) -> Awaitable[JsonObject]:
    """Serve a request of any revision, once its headers have been checked."""
    handler = HANDLERS.get(request.method)
    if handler is None:
        raise errors.unknown_method(request.method)
    if exchange.warning and handler is calls.call_tool:
        return _with_warning(exchange, caller, request)
    # An old client's later round has a spec. Its answer is recorded, so it is too late to refuse.
    serving = (
        handler(exchange, caller, request)
        if exchange.spec
        else _within_limits(handler, exchange, caller, request)
    )
    if tracing.tracer and handler is not subscriptions.listen:
        return spans.around(serving, exchange, request)
    return serving


async def _within_limits(
    handler: Handler, exchange: Exchange, caller: Caller, request: Request
) -> JsonObject:
    backstop.charge(caller, exchange.began)
    if handler is subscriptions.listen:  # Streams have a cap of their own.
        return await handler(exchange, caller, request)
    if request.params.name in wrapped_calls.WRAPPERS and handler is calls.call_tool:
        try:
            wrapped_calls.unwrap(exchange, caller, request.params)
        except ToolError as error:
            exchange.refusal = exchange.refusal or Outcome.INVALID_ARGUMENTS
            return replies.tool_error(str(error))
    exchange.enter(size := exchange.weight)
    refund, is_complete = None, False
    try:
        if rates.cache.value:
            refund = await charge_configured(exchange, caller, request)
        result = await handler(exchange, caller, request)
        is_complete = "content" in result and "isError" not in result
        return result
    except errors.ProtocolError as error:
        # Nothing has started: a limit or a cap refused it, or its tool found a wrong Mcp-Param.
        if error.status == HTTPStatus.TOO_MANY_REQUESTS or error.code == errors.HEADER_MISMATCH:
            backstop.refund(caller)
            if refund:
                await refund()
        raise
    finally:
        exchange.leave(size, is_complete)


async def _with_warning(exchange: Exchange, caller: Caller, request: Request) -> JsonObject:
    warning, exchange.warning = exchange.warning, ""
    try:
        result = await serve(exchange, caller, request)
    finally:
        exchange.warning = warning  # For an old client's next round.
    if not isinstance(content := result.get("content"), list):
        return result
    return {**result, "content": [*content, {"type": "text", "text": warning}]}


async def charge_configured(exchange: Exchange, caller: Caller, request: Request) -> Refund | None:
    """Polling is free of them: a caller who is over a limit can still learn what happened."""
    methods = _METHODS.get(request.method)
    if request.params.request_state and request.method in versions.CALLS:
        return None  # It can only go on with a call that has been charged for.
    name = request.params.name if request.method == versions.CALL_TOOL else None
    tool = calls.find_tool(exchange, caller, name) if name else None
    if methods is None or (tool and tool.spec.is_public):
        return None
    if tool and tool.spec.headers:
        with suppress(ToolError, Unavailable):
            await calls.validate(exchange, tool, tool.decode(request.params.arguments))
    exchange.spec = tool.spec if tool else None
    return await rates.charge(caller, methods, tool.spec.name if tool else "")
