"""Every method that the endpoint knows."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from apps.authoring import Caller
from apps.endpoint import calling, completing, listing, subscriptions, tally, tasks
from apps.endpoint.exchange import Exchange
from apps.protocol import errors, versions
from apps.protocol.requests import Request
from apps.protocol.wire import JsonObject

Handler: TypeAlias = Callable[[Exchange, Caller, Request], Awaitable[JsonObject]]

HANDLERS: dict[str, Handler] = {
    "server/discover": listing.discover,
    **dict.fromkeys(listing.LISTINGS, listing.page),
    versions.CALL_TOOL: calling.call_tool,
    versions.GET_PROMPT: calling.get_prompt,
    versions.READ_RESOURCE: calling.read_resource,
    "completion/complete": completing.complete,
    "subscriptions/listen": subscriptions.listen,
    "tasks/get": tasks.get,
    "tasks/update": tasks.update,
    "tasks/cancel": tasks.cancel,
}
tally.known_methods.update({name: name for name in HANDLERS})


def handler(method: str) -> Handler:
    try:
        return HANDLERS[method]
    except KeyError:
        raise errors.unknown_method(method) from None
