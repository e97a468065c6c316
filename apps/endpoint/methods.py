"""Every method that the endpoint knows."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from apps.authoring import Caller
from apps.endpoint import calling, completing, limiting, listing, subscriptions, tally, tasks
from apps.endpoint.exchange import Exchange
from apps.limits import rates
from apps.protocol import errors, versions
from apps.protocol.requests import Request
from apps.protocol.wire import JsonObject
from apps.runtime import tracing

Handler: TypeAlias = Callable[[Exchange, Caller, Request], Awaitable[JsonObject]]

HANDLERS: dict[str, Handler] = {
    "server/discover": listing.discover,
    **dict.fromkeys(versions.LISTINGS, listing.page),
    versions.CALL_TOOL: calling.call_tool,
    versions.GET_PROMPT: calling.get_prompt,
    versions.READ_RESOURCE: calling.read_resource,
    "completion/complete": completing.complete,
    "subscriptions/listen": subscriptions.listen,
    "tasks/get": tasks.get,
    "tasks/update": tasks.update,
    "tasks/cancel": tasks.cancel,
}
_TRACE_HEADERS = (b"traceparent", b"tracestate")
tally.known_methods.update({name: name for name in HANDLERS})


async def serve(exchange: Exchange, caller: Caller, request: Request) -> JsonObject:
    """For a request of any revision whose headers have been checked."""
    handler = HANDLERS.get(request.method)
    if handler is None:
        raise errors.unknown_method(request.method)
    if exchange.operation:
        # An old client's later round. Its answer is recorded, so it is too late to refuse.
        return await (
            _traced(handler, exchange, caller, request)
            if tracing.tracer
            else handler(exchange, caller, request)
        )
    limiting.backstop.charge(caller, exchange.began)
    if handler is subscriptions.listen:  # Streams have a cap of their own.
        return await handler(exchange, caller, request)
    size = len(request.params.arguments)
    limiting.capacity.enter(size)
    try:
        if rates.configured:
            await limiting.charge_configured(exchange, caller, request)
        if tracing.tracer:
            return await _traced(handler, exchange, caller, request)
        return await handler(exchange, caller, request)
    except errors.ProtocolError as error:
        if error.code == errors.HEADER_MISMATCH:  # An Mcp-Param, which only its tool can tell.
            limiting.backstop.refund(caller)
        raise
    finally:
        limiting.capacity.leave(size, exchange.toolset)
        exchange.toolset = ""


async def _traced(
    handler: Handler, exchange: Exchange, caller: Caller, request: Request
) -> JsonObject:
    sent = (exchange.headers.get(name, b"").decode("latin-1") for name in _TRACE_HEADERS)
    in_meta = tracing.carrier(request.meta.traceparent, request.meta.tracestate)
    parent = in_meta or tracing.carrier(*sent)
    about = {
        "mcp.method.name": request.method,
        "mcp.protocol.version": request.client.protocol_version,
    }
    with tracing.span(request.method, about, parent, is_server=True) as span:
        exchange.trace = tracing.current()
        try:
            result = await handler(exchange, caller, request)
        finally:
            if operation := exchange.operation:
                span.update_name(f"{request.method} {operation.name}")
                span.set_attribute("mcpplatform.team", operation.toolset.team)
        if tally.outcome_of(result) == "tool_error":
            tracing.fail(span, "tool_error")
        return result
