"""Holding a request to the limits, once its headers are known to match its body."""

from contextlib import suppress

from apps.authoring import Caller, ToolError
from apps.catalog import builtin, registry
from apps.endpoint.exchange import Exchange
from apps.limits import rates
from apps.limits.capacity import Capacity
from apps.limits.models import RateLimit
from apps.protocol import headers, versions
from apps.protocol.requests import Request

_METHODS = dict.fromkeys(versions.CALLS, RateLimit.Methods.CALL) | dict.fromkeys(
    (*versions.LISTINGS, "server/discover", "completion/complete"), RateLimit.Methods.LIST
)

backstop = rates.Backstop()
capacity = Capacity()


async def charge_configured(exchange: Exchange, caller: Caller, request: Request) -> None:
    """Polling is free of them: a caller who is over a limit can still learn what happened."""
    methods = _METHODS.get(request.method)
    if request.params.request_state and request.method in versions.CALLS:
        return  # It can only go on with a call that has been charged for.
    name = request.params.name if request.method == versions.CALL_TOOL else None
    tool = registry.current().find(request.method, name, caller) if name else None
    if methods is None or (tool and tool.toolset is builtin.platform):
        return
    if tool and tool.headers:
        with suppress(ToolError):
            given = tool.parser.decode(request.params.arguments)
            with suppress(ToolError):
                tool.parser.validate(given)  # Which opens strings of JSON.
            headers.check_arguments(
                exchange.headers, tool.headers, given, required=not exchange.is_old
            )
    exchange.operation = tool
    await rates.charge(caller, methods, tool.name if tool else "")
