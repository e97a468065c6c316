"""Large results from an upstream."""

from itertools import chain, repeat

import pytest

from tests.apps.limits.test_sizes import TEXT, copies
from tests.apps.upstreams.test_connections import JSON, OK, on_call
from tests.support.upstreams import register, tool

START = b'{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"'


@pytest.mark.parametrize(
    "head", [JSON + b"\r\n", OK + b"Content-Type: text/event-stream\r\n\r\ndata: "]
)
def test_a_write_whose_result_is_too_large_is_done(mcp, agent, server, head):
    register(server.url)
    on_call(server, lambda _: chain([head, START], repeat(b"x" * 65536)))
    reply = agent.call("up_pay")
    assert not reply.is_error and "The call completed" in reply.text
    assert mcp.run(reply).status == "completed"


@pytest.mark.once
@pytest.mark.parametrize("kind", ["object", "string"])
def test_a_result_that_was_too_large_is_not_said_to_break_its_schema(agent, server, kind):
    server.tools = [tool("pay", outputSchema={"type": kind})]
    register(server.url)
    on_call(server, lambda _: chain([JSON + b"\r\n", START], repeat(b"x" * 65536)))
    reply = agent.call("up_pay")
    assert "too large to keep" in reply.text and "schema" not in reply.text
    assert reply.result["structuredContent"] == {"unvalidatedResult": reply.text}


def test_a_large_result_is_stored_once(agent, server):
    register(server.url)
    result = {"content": [{"type": "text", "text": TEXT}], "structuredContent": {"result": TEXT}}
    server.script["tools/call"] = result
    assert agent.call("up_pay").value == TEXT and copies() == 1
