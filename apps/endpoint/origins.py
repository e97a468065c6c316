"""Host and Origin, which keep a web page from reaching the endpoint through a visitor's browser."""

from functools import lru_cache

from django.conf import settings
from django.http.request import split_domain_port, validate_host

from apps.access.tokens.addresses import is_loopback
from apps.endpoint.exchange import Exchange
from apps.protocol.errors import quote, refused

_ADDED_BY_PROXIES = frozenset([b"forwarded", b"x-forwarded-for", b"x-real-ip", b"via"])


def check(exchange: Exchange) -> None:
    host = exchange.headers.get(b"host", b"")
    if not _is_allowed_host(host):
        raise refused(
            403,
            f"The host {quote(host.decode('latin-1'))} is not this server's. "
            "Its operator can set MCP_PUBLIC_URL or MCP_ALLOWED_HOSTS.",
        )
    if (origin := exchange.headers.get(b"origin")) is not None:
        _check_origin(exchange, origin.decode("latin-1").lower(), host.decode("latin-1").lower())


def is_local(exchange: Exchange) -> bool:
    """Whether the request was made on this machine, and not just passed on by a proxy here."""
    headers, peer = exchange.headers, exchange.scope.get("client")
    if peer is None or not _ADDED_BY_PROXIES.isdisjoint(headers):
        return False
    return is_loopback(peer[0]) and is_loopback(split_domain_port(headers[b"host"].decode())[0])


@lru_cache(maxsize=256)
def _is_allowed_host(host: bytes) -> bool:
    domain, _ = split_domain_port(host.decode("latin-1"))
    return bool(domain) and validate_host(domain, settings.ALLOWED_HOSTS)


def _check_origin(exchange: Exchange, origin: str, host: str) -> None:
    if origin in settings.MCP_ALLOWED_ORIGINS:
        exchange.extra_headers = [
            (b"access-control-allow-origin", exchange.headers[b"origin"]),
            (b"access-control-expose-headers", b"*"),
            (b"vary", b"origin"),
        ]
        return
    domains = [split_domain_port(each)[0] for each in (origin.partition("://")[2], host)]
    # A browser sends JSON across origins only after a preflight, which gets no permission here.
    is_json = exchange.headers.get(b"content-type", b"").lower().startswith(b"application/json")
    if not (is_json and all(map(is_loopback, domains))):
        raise refused(
            403,
            f"Requests from the origin {quote(origin)} are not allowed. "
            "The server's operator can set MCP_ALLOWED_ORIGINS.",
        )
