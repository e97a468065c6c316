"""POSTs to the platform's ASGI application, with no socket in between."""

import asyncio
import contextvars
import json
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from apps.protocol.wire import JsonObject


def post(headers: Mapping[str, str], body: bytes) -> "Future[list[JsonObject]]":
    """Every JSON-RPC message of the response. Cancelling the future hangs up."""
    from apps.runtime import loop

    # An empty context, as a server gives each request.
    return contextvars.Context().run(
        asyncio.run_coroutine_threadsafe, _exchange(headers, body), loop.current()
    )


async def _exchange(headers: Mapping[str, str], body: bytes) -> list[JsonObject]:
    from mcpplatform.asgi import application

    incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    chunks: list[bytes] = []

    async def send(message: dict[str, Any]) -> None:
        chunks.append(message.get("body", b""))

    scope = {"type": "http", "method": "POST", "path": "/mcp", "client": ("127.0.0.1", 0)}
    fields = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    serving = asyncio.ensure_future(application({**scope, "headers": fields}, incoming.get, send))
    try:
        await asyncio.shield(serving)
    finally:
        incoming.put_nowait({"type": "http.disconnect"})
    response = b"".join(chunks)
    if response.startswith(b"{"):
        return [json.loads(response)]
    return [json.loads(line[5:]) for line in response.split(b"\n") if line.startswith(b"data:")]
