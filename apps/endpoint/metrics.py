"""`/metrics`. It names every team's tools, so it takes a token of its own or a superuser's key."""

import hmac

from django.conf import settings
from django.contrib.auth.models import User

from apps.access import callers
from apps.access.models import Scope as KeyScope
from apps.endpoint.exchange import Exchange, Receive, Scope, Send
from apps.limits import strangers
from apps.protocol import wire
from apps.protocol.errors import ProtocolError, refused, unavailable
from apps.runtime import connections, lanes

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"


async def scrape(scope: Scope, receive: Receive, send: Send) -> None:
    exchange = Exchange(scope, receive, send)
    token = exchange.headers.get(b"authorization", b"").strip().partition(b" ")[2].strip()
    try:
        await _authorize(token)
        text = await lanes.query(_render)
    except (ProtocolError, *connections.DATABASE_AWAY) as error:
        problem = (
            error if isinstance(error, ProtocolError) else unavailable("The database is away.")
        )
        challenge = [(b"www-authenticate", b"Bearer")] if problem.status == 401 else []
        await exchange.respond(problem.status, wire.encode({"detail": str(problem)}), challenge)
        return
    headers = [(b"content-type", CONTENT_TYPE), (b"content-length", b"%d" % len(text))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": text})


async def _authorize(token: bytes) -> None:
    if token and hmac.compare_digest(token, settings.MCP_METRICS_TOKEN.encode()):
        return
    identity = await strangers.look_up(callers.for_key, token) if token else None
    if identity is None:
        raise refused(401, "Send MCP_METRICS_TOKEN, or a superuser's key, as a bearer token.")
    operator = User.objects.filter(pk=identity.caller.user_id, is_superuser=True)
    if not (KeyScope.API in identity.caller.scopes and await lanes.query(operator.exists)):
        raise refused(403, "It takes a superuser's key with the 'api' scope.")


def _render() -> bytes:
    from apps.monitoring import exposition

    return exposition.render()
