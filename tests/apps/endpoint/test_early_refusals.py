"""A request that is refused ahead of its body gets its id back, if that costs little."""

import asyncio
import json
from contextlib import closing
from http.client import HTTPConnection

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from mcpplatform.apps.endpoint.bodies import HEAD_BYTES

pytestmark = pytest.mark.once

WRONG_KEY = {"Authorization": "Bearer mcp_wrong"}
PING = {"jsonrpc": "2.0", "id": 7, "method": "ping"}


@pytest.fixture
def connection(site):
    with closing(HTTPConnection("127.0.0.1", site.server.port, timeout=30)) as connection:
        yield connection


def refusal(connection):
    response = connection.getresponse()
    return response.status, json.load(response).get("id")


def test_the_official_client_shows_why_its_key_was_refused(site):
    async def connect():
        async with httpx2.AsyncClient(headers=WRONG_KEY, timeout=60, trust_env=False) as http:
            transport = streamable_http_client(f"{site.server.url}/mcp", http_client=http)
            async with Client(transport) as client:
                await client.list_tools()

    told = pytest.RaisesExc(MCPError, match="unknown, expired or revoked")
    with pytest.RaisesGroup(told, flatten_subgroups=True, allow_unwrapped=True):
        asyncio.run(connect())


@pytest.mark.parametrize("path", ["/mcp", "/sse?session=a"])
@pytest.mark.parametrize(
    ("headers", "status"), [(WRONG_KEY, 401), ({"Origin": "https://other.example"}, 403)]
)
def test_an_early_refusal_has_the_requests_id(connection, path, headers, status):
    connection.request("POST", path, json.dumps(PING), headers)
    assert refusal(connection) == (status, 7)


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("is_id_first", [False, True])
def test_only_the_start_of_a_strangers_large_body_is_looked_at(connection, is_chunked, is_id_first):
    params = {"params": {"id": 1, "text": "x" * HEAD_BYTES}}
    body = json.dumps(PING | params if is_id_first else params | PING).encode()
    connection.request("POST", "/mcp", iter([body]) if is_chunked else body, WRONG_KEY)
    assert refusal(connection) == (401, 7 if is_id_first else None)


def test_a_stranger_whose_body_never_ends_is_refused_all_the_same(connection):
    connection.request("POST", "/mcp", b"{", WRONG_KEY | {"Content-Length": "100"})
    assert refusal(connection) == (401, None)
