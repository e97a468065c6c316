"""What the server is, and what it has for this caller."""

from datetime import timedelta

from apps.authoring import Caller
from apps.catalog import registry
from apps.endpoint.exchange import Exchange
from apps.protocol import versions
from apps.protocol.requests import Request
from apps.protocol.wire import JsonObject

LISTINGS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}
# Short, since a deploy or a grant changes them. A stale entry gives no access.
LISTING_TTL = timedelta(seconds=10)
DISCOVERY_TTL = timedelta(minutes=1)

CAPABILITIES = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
    "logging": {},
    "extensions": {versions.TASKS: {}},
}


def cache_hints(ttl: timedelta, scope: str = "private") -> JsonObject:
    return {"ttlMs": max(0, int(ttl.total_seconds() * 1000)), "cacheScope": scope}


async def discover(_exchange: Exchange, _caller: Caller, _request: Request) -> JsonObject:
    found = {"supportedVersions": versions.SUPPORTED, "capabilities": CAPABILITIES}
    return found | cache_hints(DISCOVERY_TTL, "public")


async def page(_exchange: Exchange, caller: Caller, request: Request) -> JsonObject:
    entries = registry.current().page(LISTINGS[request.method], caller, request.params.cursor)
    return entries | cache_hints(LISTING_TTL)
