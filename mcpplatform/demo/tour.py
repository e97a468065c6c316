"""A refund through the official MCP client, against a demo that is running.

python -m mcpplatform.demo.tour [the demo's data folder]
"""

import asyncio
import json
import secrets
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CallToolResult, ElicitResult, Implementation, InputRequiredResult

from mcpplatform import demo

RESENDS = 20
YES = ElicitResult(action="accept", content={"confirm": True})

say = partial(print, flush=True)


async def tour(client: Client, console: str) -> None:
    say("Tools:", ", ".join(tool.name for tool in (await client.list_tools()).tools))
    order = {"order_id": f"A{secrets.randbelow(10**6):06}"}
    refund = {**order, "amount": 20}

    # The session shows each round, where `client.call_tool` would answer through the callback.
    question = await client.session.call_tool("billing_refund", refund, allow_input_required=True)
    assert isinstance(question, InputRequiredResult)
    say(f"\nAsked to refund 20 on order {order['order_id']}. The server wants that confirmed.")

    async def confirm() -> CallToolResult:
        answers: Any = {"confirm": YES}
        state = question.request_state
        return await client.call_tool(
            "billing_refund", refund, input_responses=answers, request_state=state
        )

    result = await confirm()
    say(f"Confirmed. The server says: {text_of(result)}")
    say(f"\nNow approve or reject it at {console}")
    while (meta := result.meta or {}).get("mcpplatform/status") == "pending":
        result = await client.call_tool("platform_result", {"run": meta["mcpplatform/run"]})
    say(f"\n{'Not paid' if result.is_error else 'Receipt'}: {text_of(result)}")

    say(f"\nResending the confirmation {RESENDS} times in a row, and {RESENDS} times at once.")
    for _ in range(RESENDS):
        await confirm()
    await asyncio.gather(*(confirm() for _ in range(RESENDS)))
    paid = await client.call_tool("billing_list_refunds", order)
    say(f"Refunds paid on this order: {len(paid.structured_content['refunds'])}")


def text_of(result: CallToolResult) -> str:
    return " ".join(part.text for part in result.content if part.type == "text")


async def agree(*_: Any, **__: Any) -> ElicitResult:
    return YES


async def connect(url: str, key: str) -> None:
    headers = {"Authorization": f"Bearer {key}"}
    async with httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
        try:
            await http.get(url.replace("/mcp", "/readyz"))
        except httpx2.TransportError:
            sys.exit(f"Nothing answers at {url}. Start the demo first: mcpplatform demo")
        transport = streamable_http_client(url, http_client=http)
        info = Implementation(name="demo tour", version="1")
        async with Client(transport, elicitation_callback=agree, client_info=info) as client:
            await tour(client, url.replace("/mcp", "/admin/"))


def main() -> None:
    file = Path(sys.argv[1] if sys.argv[1:] else demo.data_dir(), demo.CONNECTION_FILE)
    if not file.is_file():
        sys.exit(f"There is no {file}. Start the demo first: mcpplatform demo")
    with suppress(KeyboardInterrupt):
        asyncio.run(connect(**json.loads(file.read_text())))


if __name__ == "__main__":
    main()
