"""A tool call from inside this process, through everything that a client's call passes."""

import asyncio
import contextvars
import math
from base64 import b64encode
from typing import Any

from apps.access.callers import Identity
from apps.authoring import Caller
from apps.catalog import registry
from apps.endpoint.application import Endpoint
from apps.endpoint.credentials import Credential
from apps.endpoint.exchange import Scope
from apps.protocol import versions, wire
from apps.protocol.wire import Json, JsonObject
from apps.runtime import loop

_META = {
    "io.modelcontextprotocol/protocolVersion": versions.LATEST,
    "io.modelcontextprotocol/clientInfo": {"name": "mcpplatform console", "version": "1"},
    "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}},
}


def call_tool(caller: Caller, params: JsonObject, key: str) -> JsonObject:
    """The JSON-RPC response. It blocks, so it is not for the event loop's thread."""
    meta = _META | {"mcpplatform/idempotencyKey": key}
    request = {"jsonrpc": "2.0", "id": 1, "method": versions.CALL_TOOL}
    body = wire.encode(request | {"params": params | {"_meta": meta}})
    identity = Identity(caller, math.inf, math.inf)
    scope = {
        "type": "http",
        "method": "POST",
        "path": "/mcp",
        "client": ("127.0.0.1", 0),
        "headers": [(name.encode(), value.encode()) for name, value in _headers(params).items()],
        "credential": Credential(f"inside:{caller.user_id}", lambda _: identity),
    }
    # An empty context, as a server gives each request.
    serving = contextvars.Context().run(
        asyncio.run_coroutine_threadsafe, _exchange(scope, body), loop.current()
    )
    return dict(wire.decode(serving.result()))


async def _exchange(scope: Scope, body: bytes) -> bytes:
    incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    chunks: list[bytes] = []

    async def send(message: dict[str, Any]) -> None:
        chunks.append(message.get("body", b""))

    await Endpoint()(scope, incoming.get, send)
    return b"".join(chunks)


def _headers(params: JsonObject) -> dict[str, str]:
    headers = {
        "host": "localhost",
        "content-type": "application/json",
        "accept": "application/json",
        "mcp-protocol-version": versions.LATEST,
        "mcp-method": versions.CALL_TOOL,
        "mcp-name": _encoded(params["name"]),
    }
    tool = registry.current().find(versions.CALL_TOOL, params["name"], None)
    for name, path in tool.headers.items() if tool else ():
        value = params["arguments"]
        for part in path:
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None:
            headers[f"mcp-param-{name.lower()}"] = _encoded(value)
    return headers


def _encoded(value: Json) -> str:
    text = value.encode() if isinstance(value, str) else wire.encode(value)
    return f"=?base64?{b64encode(text).decode()}?="
