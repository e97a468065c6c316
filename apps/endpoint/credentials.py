"""Who a request comes from."""

from collections.abc import Callable
from typing import Any, NamedTuple

from django.conf import settings

from apps.access import callers
from apps.access.callers import Identity
from apps.access.models import Scope
from apps.endpoint import origins
from apps.endpoint.exchange import Exchange
from apps.protocol.errors import refused
from apps.runtime import lanes

CHALLENGE = [(b"www-authenticate", b'Bearer realm="mcpplatform"')]
_MCP = Scope.MCP.value


class Credential(NamedTuple):
    value: bytes | str
    look_up: Callable[[Any], Identity | None]


def presented(exchange: Exchange) -> Credential:
    header = exchange.headers.get(b"authorization")
    if header is None:
        if inside := exchange.scope.get("credential"):  # Nothing on the wire can set it.
            return Credential(*inside)
        if settings.MCP_ANONYMOUS and origins.is_local(exchange):
            return Credential(settings.MCP_ANONYMOUS, callers.for_anonymous)
        raise refused(401, "This endpoint needs a key: send 'Authorization: Bearer <key>'.")
    scheme, _, token = header.strip().partition(b" ")
    if scheme.lower() != b"bearer":
        raise refused(401, "The Authorization header must read 'Bearer <key>'.")
    return Credential(token.strip(), callers.for_token)


async def identify(credential: Credential) -> Identity:
    value, look_up = credential
    identity = callers.cached(value) or await lanes.query(look_up, value)
    if identity is None:
        raise refused(401, "The key is unknown, expired or revoked.")
    if _MCP not in identity.caller.scopes:
        raise refused(403, "This key does not have the 'mcp' scope.")
    return identity
