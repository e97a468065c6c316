"""The official Python client, on its own defaults, with requests and replies that are large."""

import asyncio

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from tests.support.seeding import seed

pytestmark = pytest.mark.once

SIZE = 600_000  # It is sent twice.
TOOLS = """
from mcpplatform import Context, Toolset

shop = Toolset("shop", team="shop", prefix="")

@shop.tool
def export(ctx: Context, size: int, rows: list[dict[str, int]] = []) -> str:
    ctx.progress(1, 2)
    with open("exports", "a") as file:
        file.write("e")
    return "x" * size
"""


@pytest.fixture
def deployment(deploy, tmp_path):
    (tools := tmp_path / "export_tools.py").write_text(TOOLS)
    return deploy(tools)


@pytest.fixture
def export(deployment):
    """Calls the tool on a new connection. Returns its text, or else the client's error."""
    headers = {"Authorization": f"Bearer {seed(deployment, ann=['shop'])['ann']}"}
    deployment.run("traffic", "set", "http_sse", "allow")
    url = deployment.serve().url

    async def on_progress(*_): ...

    async def call(way, arguments):
        async with httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
            if way == "sse":
                transport = sse_client(f"{url}/sse", headers=headers)
            else:
                transport = streamable_http_client(f"{url}/mcp", http_client=http)
            async with Client(transport, mode="auto" if way == "auto" else "legacy") as client:
                try:
                    result = await client.call_tool("export", arguments, 20, on_progress)
                except MCPError as error:
                    return error
                return result.content[0].text

    return lambda way, **arguments: asyncio.run(call(way, arguments))


def test_a_write_whose_reply_the_client_drops_is_not_run_again(deployment, export):
    assert "exceeded" in str(export("auto", size=SIZE))
    assert "exceeded" in str(export("legacy", size=SIZE + 1))
    with pytest.RaisesGroup(httpx2.SSEError, flatten_subgroups=True):
        export("sse", size=SIZE + 2)
    for size in range(SIZE, SIZE + 3):
        assert export("auto", size=size) == "x" * size
    assert (deployment.directory / "exports").read_text() == "eee"


def test_the_client_shows_why_a_large_request_was_refused(export):
    for way in ("auto", "legacy"):
        assert "limit of 4,194,304" in str(export(way, size=1, rows=[{"x" * 5_000_000: 1}]))
        assert "too many values" in str(export(way, size=1, rows=[{}] * 300_000))
