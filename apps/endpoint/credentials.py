"""Who a request comes from."""

from collections.abc import Callable
from typing import Any, NamedTuple

from django.conf import settings

from apps.access import callers, scopes
from apps.access.callers import Identity
from apps.access.models import Scope
from apps.access.tokens import addresses, issuers
from apps.endpoint import origins
from apps.endpoint.exchange import Exchange, HeaderList
from apps.limits import strangers
from apps.protocol.errors import ProtocolError, refused
from apps.runtime import lanes

_MCP = Scope.MCP.value
_fetching = lanes.Lane("issuers", 8)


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
        raise refused(
            401, "This endpoint needs a key or a token: send 'Authorization: Bearer <key>'."
        )
    scheme, _, token = header.strip().partition(b" ")
    if scheme.lower() != b"bearer":
        raise refused(401, "The Authorization header must read 'Bearer <key>'.")
    return Credential(token.strip(), callers.for_token)


async def identify(credential: Credential) -> Identity:
    identity = callers.cached(credential.value) or await _look_up(credential)
    if identity is None:
        raise refused(401, "The key or token is unknown, expired or revoked.")
    if _MCP not in identity.caller.scopes:
        if not identity.caller.client_id:
            raise refused(403, "This key does not have the 'mcp' scope.")
        if not identity.caller.scopes:
            raise scopes.InsufficientScope(settings.MCP_OAUTH_SCOPE)
    return identity


def challenge(exchange: Exchange, problem: ProtocolError) -> HeaderList:
    """Tells a client where to get a token, and for what."""
    fields = {"realm": "mcpplatform"}
    if isinstance(problem, scopes.InsufficientScope):
        fields |= {"error": "insufficient_scope", "scope": problem.needed}
    elif exchange.headers.get(b"authorization", b"").lower().startswith(b"bearer"):
        fields["error"] = "invalid_token"
    origin = addresses.origin(exchange.headers.get(b"host", b"").decode("latin-1"))
    if origin and (settings.MCP_OAUTH_SERVER or issuers.for_tokens()):
        path = exchange.scope["path"].rstrip("/")
        fields["resource_metadata"] = f"{origin}{addresses.METADATA}{path}"
        fields.setdefault("scope", settings.MCP_OAUTH_SCOPE)
    listed = ", ".join(f'{name}="{value}"' for name, value in fields.items())
    return [(b"www-authenticate", f"Bearer {listed}".encode())]


async def _look_up(credential: Credential) -> Identity | None:
    value, look_up = credential
    if isinstance(value, bytes) and callers.is_jwt(value):
        from apps.access.tokens import outside

        if outside.needs_keys(value):
            await _fetching.run(outside.fetch_keys, value)
    return await strangers.look_up(look_up, value)
