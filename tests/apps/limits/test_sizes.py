"""Large arguments, results and messages: bounded, stored once, and kept out of others' way."""

import asyncio
import gc
import json
import threading
from decimal import Decimal
from fractions import Fraction

import jsonschema_rs
import pytest
from django.db import connection
from pydantic import BaseModel, field_validator

from mcpplatform import Context, ToolError, Workflow
from mcpplatform.apps.database import group_commit
from mcpplatform.apps.limits import memory
from mcpplatform.apps.runs.models import Run
from mcpplatform.protocol import sizes, wire
from mcpplatform.serialization import results
from mcpplatform.testing import Request
from tests.support import in_process
from tests.support.in_process import post
from tests.support.services import wait_until

TOO_LONG = sizes.MAX_RESULT_BYTES + 1
MARK = "needle"
TEXT = MARK + "é\n" * 20_000


class Row(BaseModel):
    n: int = 0


class Page(BaseModel):
    text: str


def copies():
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT result FROM {Run._meta.db_table}")
        rows = cursor.fetchall()
        cursor.execute(f"SELECT value FROM {Run.journal.field.model._meta.db_table}")
        return str([*rows, *cursor.fetchall()]).count(MARK)


@pytest.mark.parametrize("value", [TEXT, [TEXT], Page(text=TEXT)], ids=["text", "list", "model"])
def test_a_large_result_is_stored_once_and_a_repeat_gets_all_of_it(shop, connect, value):
    def export(key: str):
        return value

    export.__annotations__["return"] = type(value)
    shop.tool(idempotency_key="key")(export)
    client = connect()
    first, again = client.call("export", key="a"), client.call("export", key="a")
    assert copies() == 1 and first.run_id == again.run_id
    assert MARK in str(again.value) and (again.value, again.text) == (first.value, first.text)


def test_a_childs_large_result_is_not_copied_and_is_there_on_replay(mcp, shop, connect):
    @shop.tool
    def export() -> str:
        return TEXT

    @shop.tool(task=True)
    def measure(flow: Workflow) -> int:
        text = flow.call("fetch", "export").value
        flow.sleep("rest", 3600)
        return len(text)

    client = connect(supports=["tasks"])
    reply = client.call("measure")
    mcp.wait()
    assert MARK in mcp.export_journals()
    mcp.move_clock(hours=2)
    assert client.result(reply).value == len(TEXT) and copies() == 1


@pytest.mark.once
@pytest.mark.parametrize(
    ("text", "structured", "is_packed"),
    [
        (json.dumps({"a": TEXT, "b": 1}, indent=2), {"a": TEXT, "b": 1}, True),
        (json.dumps({"a": TEXT, "b": 1}), {"a": TEXT, "b": True}, False),
        (json.dumps({"b": 1, "a": TEXT}), {"a": TEXT, "b": 1}, False),
        (TEXT, {"result": TEXT + "."}, False),
    ],
    ids=["indented", "true for 1", "reordered", "other text"],
)
def test_a_copy_is_dropped_only_if_it_comes_back_exactly(text, structured, is_packed):
    result = {"structuredContent": structured, "content": [{"type": "text", "text": text}]}
    stored = wire.decode(wire.encode(results.pack(result)))
    assert isinstance(stored, list) == is_packed
    assert wire.encode(results.unpack(stored)) == wire.encode(result)


def test_a_result_that_was_stored_with_both_copies_still_reads(mcp, shop, connect):
    @shop.tool(idempotency_key="key")
    def export(key: str) -> str:
        return TEXT

    client = connect()
    whole = json.dumps(mcp.run(client.call("export", key="a")).result)
    with connection.cursor() as cursor:
        cursor.execute(f"UPDATE {Run._meta.db_table} SET result = %s", [whole])
    assert copies() == 2 and client.call("export", key="a").value == TEXT


def test_a_write_whose_result_is_too_large_is_done_and_says_so(mcp, shop, connect, done):
    @shop.tool(idempotency_key="key")
    def export(key: str) -> str:
        done.append(key)
        return "x" * TOO_LONG

    client = connect()
    tools = client.send(Request("tools/list", {})).result["tools"]
    [listed] = (each for each in tools if each["name"].endswith("export"))
    for _ in range(2):
        reply = client.call("export", key="a")
        assert not reply.is_error and "The call completed" in reply.text
        assert "over the limit of 16,777,216" in reply.text and "schema" not in reply.text
        assert jsonschema_rs.is_valid(listed["outputSchema"], reply.result["structuredContent"])
    assert done == ["a"] and mcp.run(reply).status == "completed"


@pytest.mark.once
def test_a_read_whose_result_is_too_large_is_told_to_ask_for_less(tool, connect):
    @tool(read_only=True)
    async def export() -> str:
        return "x" * TOO_LONG

    reply = connect().call("export")
    assert reply.is_error and "Ask for less" in reply.text


def test_a_step_whose_value_is_too_large_is_done_and_stops_its_workflow(mcp, shop, connect, done):
    @shop.tool
    def export(flow: Workflow) -> None:
        flow.step("dump", lambda: "x" * TOO_LONG)
        done.append("went on")

    reply = connect().call("export")
    assert reply.is_error and "too large to keep" in reply.text and "'dump'" in reply.text
    assert not done and mcp.run(reply).journal.get().state == "done"


@pytest.mark.once
def test_a_question_may_quote_large_arguments_but_not_outgrow_them(shop, connect):
    @shop.tool(confirm=True)
    def write(text: str) -> None: ...

    @shop.tool(confirm=lambda arguments: "?" * arguments["n"])
    def ask(n: int) -> None: ...

    @shop.tool
    def approve(flow: Workflow, n: int) -> None:
        flow.approval("boss", "?" * n)

    client, size = connect(), 2 * sizes.MAX_QUESTION_BYTES
    assert client.call("write", text='"' * (size // 2)).questions
    assert "its question has 2,097," in client.call("ask", n=size).text
    assert "its message to approvers has 2,097," in client.call("approve", n=size).text


@pytest.mark.once
def test_progress_logs_and_errors_are_cut_short(shop, connect):
    @shop.tool(read_only=True)
    def chatter(ctx: Context) -> None:
        ctx.progress(1, 2, "p" * 2_000_000)
        ctx.log({"rows": "l" * 2_000_000})
        raise ToolError("e" * 1_500_000)

    meta = {"progressToken": 1, "io.modelcontextprotocol/logLevel": "info"}
    client = in_process.wire(connect().key)
    progress, log, reply = client.post("tools/call", {"name": "chatter", "_meta": meta}).text.split(
        "\n\n"
    )[:3]
    assert all("(cut from " in each for each in (progress, log, reply))
    assert len(progress) < 11_000 and len(log) < sizes.MAX_LOG_BYTES and len(reply) < 101_000


@pytest.mark.once
@pytest.mark.parametrize("number", ["1e50000000", "-1E-50000000", "0e50000000"])
def test_a_number_with_a_huge_exponent_is_refused_before_anything_writes_it_out(
    shop, connect, number
):
    class Line(BaseModel):
        amount: Decimal

    @shop.tool(confirm="Pay {lines[0].amount:,.2f}?")
    def pay(lines: list[Line], share: Fraction = Fraction(1)) -> None: ...

    client = connect()
    assert "exponent from -1000 to 1000" in client.call("pay", lines=[{"amount": number}]).text
    assert "exponent from" in client.call("pay", lines=[{"amount": 1}], share=number).text
    assert client.call("pay", lines=[{"amount": "1e308"}], share="1e-3").questions


@pytest.mark.once
def test_requests_are_budgeted_by_their_objects_and_not_only_their_bytes(
    shop, connect, configure, gate, done
):
    @shop.tool(read_only=True)
    async def hold(rows: list[Row] = [], text: str = "") -> None:  # noqa: B006
        done.append("began")
        while rows and not gate.is_set():
            await asyncio.sleep(0.02)

    configure(MCP_REQUEST_MEMORY_BYTES=40_000_000)
    client = connect()
    refused = post(in_process.wire(client.key), "hold", rows=[{}] * 20_000)
    assert refused.status_code == 413 and "Send them in several calls" in refused.text
    held = client.start(client.request("hold", rows=[{}] * 15_000))
    wait_until(lambda: done, "the first call")
    assert post(in_process.wire(client.key), "hold", rows=[{}] * 5_000).status_code == 503
    assert not client.call("hold", text="x" * 500_000).is_error
    gate.set()
    held.result(60)
    assert not client.call("hold", rows=[{}] * 5_000).is_error


def test_heavy_tasks_take_turns(mcp, shop, connect, configure, gate, done):
    @shop.tool(task=True)
    def load(rows: list[Row], n: int) -> int:
        done.append(n)
        gate.wait(60)
        return n

    configure(MCP_REQUEST_MEMORY_BYTES=40_000_000)
    client, rows = connect(supports=["tasks"]), [{}] * 6_000
    calls = [client.start(client.request("load", rows=rows, n=n)) for n in (1, 2)]
    waiting = Run.objects.filter(awaiting="retry")
    wait_until(lambda: done and waiting.exists(), "one run to begin and one to wait")
    assert len(done) == 1
    gate.set()
    replies = [call.result(60) for call in calls]
    mcp.wait()
    mcp.move_clock(minutes=1)
    assert [client.result(reply).value for reply in replies] == [1, 2]


@pytest.mark.once
@pytest.mark.hosted
@pytest.mark.parametrize("read_only", [True, False])
def test_others_are_served_while_large_arguments_are_validated(
    shop, connect, gate, done, read_only
):
    class Slow(BaseModel):
        text: str

        @field_validator("text")
        @classmethod
        def wait(cls, text):
            done.append("began")
            done.append(gate.wait(20))
            return text

    @shop.tool(read_only=read_only)
    async def load(slow: Slow) -> None: ...

    @shop.tool(read_only=True)
    async def release() -> None:
        gate.set()

    client = connect()
    large = client.start(client.request("load", slow={"text": "x" * (memory.LARGE // 5)}))
    wait_until(lambda: done, "the validator")
    client.call("release")
    assert not large.result(60).is_error and done == ["began", True]


def test_a_large_commit_is_not_part_of_a_group(shop, connect, monkeypatch):
    @shop.tool
    def export(n: int) -> str:
        return "x" * n

    threads, execute = {}, group_commit._execute

    def watched(writes, **options):
        threads[len(str(writes)) > 500_000] = threading.current_thread().name
        return execute(writes, **options)

    monkeypatch.setattr(group_commit, "_execute", watched)
    assert len(connect().call("export", n=500_000).value) == 500_000
    assert threads[False] == "commits"
    assert (threads[True] == "commits") == (connection.vendor == "sqlite"), "SQLite has one writer"


@pytest.mark.parametrize("version", ["2026-07-28", "2025-06-18"])
@pytest.mark.parametrize("read_only", [True, False])
def test_a_reply_that_is_encoded_in_pieces_is_whole(shop, connect, read_only, version):
    rows = [{"text": f'"{n}"\n\\é😀' * 10} for n in range(3 * wire.PIECE_ITEMS + 1)]

    @shop.tool(read_only=read_only)
    def export() -> list[Page]:
        return [Page(**row) for row in rows]

    reply = connect(version=version).call("export")
    assert len(reply.text) > wire.PIECE_LENGTH and reply.value == json.loads(reply.text) == rows


@pytest.mark.once
def test_full_collections_are_rare_only_while_a_heavy_request_is_served(shop, connect):
    @shop.tool(read_only=True)
    def load(rows: list[Row]) -> int:
        return gc.get_threshold()[2]

    client, usual = connect(), gc.get_threshold()[2]
    assert client.call("load", rows=[{}] * 6_000).value > usual
    assert client.call("load", rows=[]).value == usual


@pytest.mark.once
@pytest.mark.parametrize("key", [None, "result"])
def test_a_result_that_is_stored_once_keeps_every_digit(key):
    text = '{"rates":[%s]}' % ",".join(["1.000000000000000001"] * 1000)  # noqa: UP031
    value = wire.decode_exact(text)
    result = {"content": [{"type": "text", "text": text}]}
    result["structuredContent"] = {key: value} if key else value
    packed = results.pack(result)
    assert packed is not result and wire.encode(results.unpack(packed)) == wire.encode(result)


@pytest.mark.once
@pytest.mark.hosted
def test_the_arguments_of_large_calls_that_wait_do_not_pile_up(shop, connect, monkeypatch):
    monkeypatch.setattr("mcpplatform.apps.limits.capacity.MAX_UNCOLLECTED_BYTES", 3_000_000)

    @shop.tool(confirm="Sure?")
    def save(page: Page, n: int) -> None: ...

    client = connect()
    gc.disable()
    try:
        for n in range(20):
            assert client.call("save", page={"text": "x" * 100_000}, n=n).questions
        assert sum(type(each) is Page for each in gc.get_objects()) <= 6
    finally:
        gc.enable()
