"""The one ASGI application: the endpoint and the probes first, and Django for the rest."""

import asyncio
import logging
import os
import signal
import threading
from types import FrameType
from typing import Any

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mcpplatform.settings")

from django.core.asgi import get_asgi_application

site = get_asgi_application()

from django.conf import settings

from mcpplatform.apps.access import proxies
from mcpplatform.apps.concurrency import event_loop
from mcpplatform.apps.database import encryption
from mcpplatform.apps.endpoint import bodies, hub, probes
from mcpplatform.apps.endpoint.application import Endpoint
from mcpplatform.apps.endpoint.event_receiver import EventReceiver
from mcpplatform.apps.endpoint.exchange import Exchange, Receive, Scope, Send
from mcpplatform.apps.endpoint.legacy import transports
from mcpplatform.apps.limits import capacity
from mcpplatform.apps.runs import mailboxes
from mcpplatform.process import Process, tune_interpreter
from mcpplatform.protocol import wire
from mcpplatform.protocol.errors import ProtocolError

STOPPING = "Stopping once the steps in flight have ended. Another Ctrl-C cuts them short."

logger = logging.getLogger("mcpplatform.serve")

_ROUTES = {
    "/mcp": Endpoint(),
    "/sse": transports.serve_sse,
    "/metrics": probes.scrape,
    "/healthz": probes.alive,
    "/readyz": probes.ready,
}
_ROUTES |= {f"{path}/": route for path, route in _ROUTES.items()}
_receive_event = EventReceiver()
_IS_PROXIED = bool(settings.MCP_TRUSTED_PROXIES or settings.MCP_PUBLIC_PATH)


async def application(scope: Scope, receive: Receive, send: Send) -> None:
    """For any ASGI server. It leaves the interpreter's settings as they are."""
    if scope["type"] == "http":
        if _IS_PROXIED:
            proxies.adapt(scope)
        await _ROUTES.get(scope["path"], _site)(scope, receive, send)  # type: ignore[operator]
    elif scope["type"] == "lifespan":
        await _lifespan(receive, send, tune=False)


async def tuned_application(scope: Scope, receive: Receive, send: Send) -> None:
    """For `serve`, whose processes are the platform's own to tune."""
    if scope["type"] == "http":
        if _IS_PROXIED:
            proxies.adapt(scope)
        await _ROUTES.get(scope["path"], _site)(scope, receive, send)  # type: ignore[operator]
    elif scope["type"] == "lifespan":
        await _lifespan(receive, send, tune=True)


async def _site(scope: Scope, receive: Receive, send: Send) -> None:
    """Django would spool a body of any size to disk before it looks at who sent it."""
    if scope["path"].startswith(("/mcp/", "/sse/")):  # With the names of toolsets.
        await _ROUTES[scope["path"][:4]](scope, receive, send)  # type: ignore[operator]
        return
    if scope["path"].startswith(mailboxes.PATH):
        await _receive_event(scope, receive, send)
        return
    exchange = Exchange(scope, receive, send)
    try:
        body = await bodies.read(exchange, settings.MCP_MAX_BODY_BYTES)
        async with capacity.django_queue(scope["path"]).slot():
            await _hand_to_django(scope, body, receive, send)
    except ProtocolError as error:
        retry = [(b"retry-after", b"1")] if error.status == 503 else []
        await exchange.respond(error.status, wire.encode({"detail": str(error)}), retry)


async def _hand_to_django(scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> dict[str, Any]:
        return unread.pop() if unread else await receive()

    if settings.SECURE_SSL_REDIRECT:
        scope["scheme"] = "https"  # TLS ends at a proxy, which need not say so.
    scope["path"] = settings.MCP_PUBLIC_PATH + scope["path"]  # Django builds links from it.
    await site(scope, replay, send)  # type: ignore[arg-type]


async def _lifespan(receive: Receive, send: Send, *, tune: bool) -> None:
    await receive()
    event_loop.adopt(asyncio.get_running_loop())
    process = Process.for_server()
    try:
        await asyncio.to_thread(process.start)
    except encryption.WrongSecretKey as error:
        await send({"type": "lifespan.startup.failed", "message": str(error)})
        return
    if tune:
        tune_interpreter()
    _drain_on_signals(process)
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await asyncio.to_thread(process.stop)
    await send({"type": "lifespan.shutdown.complete"})


def _drain_on_signals(process: Process) -> None:
    """The server announces its shutdown only after open streams have ended, so listen first."""
    if threading.current_thread() is not threading.main_thread():
        return
    running, streams = asyncio.get_running_loop(), hub.current()
    servers_own = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}

    def drain(number: int, frame: FrameType | None) -> None:
        process.drain()
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # uvicorn's own forced exit prints a traceback.
            running.call_soon_threadsafe(logger.info, STOPPING)
        running.call_soon_threadsafe(streams.close)
        if callable(handler := servers_own[signal.Signals(number)]):
            handler(number, frame)

    for each in servers_own:
        signal.signal(each, drain)
