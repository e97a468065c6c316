"""Keys, repeats without a key, and retention."""

import threading
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated
from unittest import mock
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from mcpplatform import Approval, AsyncWorkflow, ToolError, Toolset, Workflow
from mcpplatform.apps.runs import admission, expiry
from mcpplatform.apps.runs.models import Entry, IdempotencyKey, Run
from tests.apps.engine import ledger
from tests.support.services import wait_until

SOURCES = {
    "header": lambda request, key: request.with_key(key),
    "meta": lambda request, key: request.with_params(_meta={"mcpplatform/idempotencyKey": key}),
    "argument": lambda request, key: request.with_params(
        arguments={**request.params["arguments"], "ref": key}
    ),
}


@pytest.fixture
def client(shop, connect, done):
    def pay(amount: int, ref: str | None = None) -> int:
        if amount < 0:
            raise ToolError("Negative.")
        done.append(amount)
        return len(done)

    shop.tool(pay, idempotency_key="ref")
    shop.tool(pay, name="tip", idempotency_key="ref")
    shop.tool(pay, name="alert", dedupe=timedelta(days=40))
    shop.tool(pay, name="refund", confirm=True)
    shop.tool(pay, name="wire", approval=Approval())
    return connect()


@pytest.mark.parametrize("source", SOURCES)
def test_a_key_makes_any_number_of_calls_one(mcp, client, done, source):
    request = SOURCES[source](
        client.request("pay", amount=5), "k\0é"[:: 2 if source == "header" else 1]
    )
    replies = client.resend(request, 20, at_once=True)
    mcp.move_clock(days=20)
    replies.append(client.send(request))
    assert {reply.value for reply in replies} == {1} and done == [5]
    assert sum(not reply.repeated for reply in replies) == 1


@pytest.mark.parametrize("source", SOURCES)
def test_a_key_with_other_arguments_is_refused(client, done, source):
    client.send(SOURCES[source](client.request("pay", amount=5), "k"))
    reply = client.send(SOURCES[source](client.request("pay", amount=6), "k"))
    assert reply.is_error and "other arguments" in reply.text and done == [5]


def test_a_clients_key_belongs_to_one_caller_and_one_tool(mcp, client):
    calls = [(client, "pay"), (client, "tip"), (mcp.client("bob"), "pay"), (mcp.client(), "pay")]
    replies = [who.send(who.request(name, amount=5).with_key("k")) for who, name in calls]
    assert [reply.value for reply in replies] == [1, 2, 3, 1]


def test_an_authors_key_refuses_a_second_caller_and_shows_them_nothing(mcp, client, done):
    first = client.call("pay", amount=5, ref="k")
    for amount in (5, 6):
        refusal = mcp.client("bob").call("pay", amount=amount, ref="k")
        assert refusal.is_error and "by another caller" in refusal.text
        assert first.run_id not in str(refusal.result) and "alice" not in refusal.text
    assert client.call("pay", amount=5, ref="k").run_id == first.run_id and done == [5]
    assert client.call("tip", amount=5, ref="k").value == 2


def test_an_authors_key_is_one_key_for_callers_at_once(mcp, client, done):
    clients = [mcp.client(f"user{number}") for number in range(8)]
    flights = [each.start(each.request("pay", amount=5, ref="k")) for each in clients]
    assert sum(not flight.result(60).is_error for flight in flights) == 1 and done == [5]


def test_key_scope_gives_each_caller_their_own_keys_and_a_change_of_it_loses_none(mcp, done):
    def deploy(**options):
        shop = Toolset("shop", prefix="")
        shop.tool(name="pay", idempotency_key="ref", **options)(lambda ref: done.append(ref))
        mcp.serve(shop)

    deploy()
    mcp.client().call("pay", ref="k")
    deploy(key_scope="caller")
    assert mcp.client().call("pay", ref="k").repeated
    assert not mcp.client("bob").call("pay", ref="k").is_error and done == ["k", "k"]


def test_a_fresh_client_key_does_not_defeat_the_authors(client, done):
    for key in "abc":
        assert client.send(client.request("pay", amount=5, ref="k").with_key(key)).value == 1
    assert done == [5]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("promise", [{}, {"idempotent": True}, {"atomic": True}, {"task": True}])
def test_a_failure_that_did_nothing_releases_its_key(shop, connect, done, source, promise):
    outages = [ToolError("The gateway is down.")]

    @shop.tool(idempotency_key="ref", **promise)
    def pay(ref: str = "") -> None:
        if outages:
            raise outages.pop()
        done.append(1)

    client = connect()
    replies = client.resend(SOURCES[source](client.request("pay"), "k"), 3)
    assert [reply.text for reply in replies] == ["The gateway is down.", "Done.", "Done."]
    assert done == [1]


def test_a_failure_after_something_may_have_been_done_keeps_its_key(mcp, shop, connect, done):
    errors = [ToolError("Refused."), ConnectionError()]

    @shop.tool(idempotency_key="ref")
    def order(flow: Workflow, ref: str):
        flow.step("charge", done.append, ref)
        raise ToolError("Out of stock.")

    @shop.tool(idempotency_key="ref", idempotent=True)
    def pay(ref: str):
        raise errors.pop()

    client = connect()
    for name in ("order", "pay"):
        first = client.call(name, ref="k")
        mcp.move_clock(days=2)
        assert client.call(name, ref="k").run_id == first.run_id
    assert done == ["k"] and "may have taken effect" in first.text


def test_a_run_that_ends_before_any_step_releases_its_key(client):
    assert client.send(client.request("refund", amount=5).with_key("k")).decline().is_error
    assert client.send(client.request("refund", amount=6).with_key("k")).accept().value == 1


def test_a_dedupe_window_holds_for_its_length_even_past_retention(mcp, client):
    assert [client.call("alert", amount=n).value for n in (5, 5, 6)] == [1, 1, 2]
    mcp.move_clock(days=39)
    mcp.purge()
    assert "did not run again" in client.call("alert", amount=5).text
    mcp.move_clock(days=2)
    assert client.call("alert", amount=5).value == 3


def test_a_repeat_joins_a_call_that_is_still_running(tool, connect, done):
    finish = threading.Event()

    @tool
    async def slow(flow: AsyncWorkflow) -> bool:
        await flow.step("wait", lambda: done.append(finish.wait(60)))
        return True

    client = connect()
    flights = [client.start(client.request("slow")) for _ in range(3)]
    wait_until(lambda: Run.objects.filter(duplicates=2).exists(), "the repeats to join")
    finish.set()
    assert [flight.result(60).value for flight in flights] == [True] * 3 and done == [True]


def test_a_repeated_gated_call_joins_until_a_minute_after_delivery(mcp, client, done):
    first, second = client.resend(client.request("refund", amount=5), 2, at_once=True)
    assert first.accept().value == second.accept().value == 1
    mcp.move_clock(seconds=30)
    assert "did not run again" in client.call("refund", amount=5).text
    mcp.move_clock(seconds=31)
    assert client.call("refund", amount=5).accept().value == 2


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("name", ["pay", "pay_through"])
def test_a_retry_gets_the_rejection_for_a_minute_though_the_gate_is_gone(mcp, done, name, key):
    def pay() -> None:
        done.append(1)

    def pay_through(flow: Workflow) -> None:
        flow.call("pay", "pay")

    def deploy(**gate):
        shop = Toolset("shop", prefix="")
        shop.tool(pay, **gate)
        shop.tool(pay_through)
        return mcp.serve(shop).client()

    def call(client):
        return client.send(client.request(name).with_key(key) if key else client.request(name))

    client = deploy(approval=Approval())
    mcp.reject(call(client), reason="Not now")
    assert "Not now" in call(client).text
    client = deploy()
    mcp.move_clock(seconds=50)
    assert "Not now" in call(client).text and done == []
    mcp.move_clock(seconds=11)
    assert not call(client).is_error and done == [1]


@pytest.mark.parametrize(("hours", "joins"), [(23, True), (25, False)])
def test_an_undelivered_result_is_joined_for_a_day(mcp, client, done, hours, joins):
    mcp.approve(client.call("wire", amount=5))
    mcp.move_clock(hours=hours)
    reply = client.call("wire", amount=5)
    assert (reply.repeated, reply.pending, done) == (joins, not joins, [5])


class Line(BaseModel):
    price: Decimal
    tags: set[str]
    extra: dict[str, float]
    id: UUID = Field(default_factory=uuid4)
    note: str | None = None


def test_other_spellings_of_the_same_arguments_are_the_same_call(shop, connect, done):
    @shop.tool
    def add(
        flow: Workflow,
        line: Line,
        at: datetime,
        nonce: Annotated[UUID, Field(default_factory=uuid4)],
        memo: str | None = None,
    ):
        flow.step("add", done.append, line)

    client = connect()
    line = {"price": "10.0", "tags": ["a", "b"], "extra": {"x": 1, "y": 2}}
    same = {"extra": {"y": 2.0, "x": 1}, "tags": ["b", "a", "a"], "price": 10, "note": None}
    first = client.call("add", line=line, at="2030-01-01T00:00:00Z")
    assert client.call("add", line=same, at="2030-01-01T00:00+00:00", memo=None).repeated
    assert Run.objects.get(pk=first.run_id).arguments["line"]["id"] == str(done[0].id)
    assert not client.call("add", line=line | {"price": "10.01"}, at="2030-01-01T00:00Z").repeated


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-inf"])
def test_non_finite_numbers_are_refused(shop, connect, number):
    @shop.tool
    def weigh(kilos: float = 0, price: Decimal = Decimal()): ...

    client = connect()
    assert "kilos" in client.call("weigh", kilos=number).text
    assert "price" in client.call("weigh", price=number).text
    assert not Run.objects.exists()


def test_an_atomic_tool_with_a_key_writes_once_through_a_crash(mcp, shop, connect):
    shop.tool(ledger.abook, name="post", atomic=True)
    client = connect()
    mcp.crash(after="body")
    replies = client.resend(client.request("post").with_key("k"), 10, at_once=True)
    assert len({reply.value for reply in replies}) == ledger.count() == 1


def test_only_finished_runs_are_purged_and_in_batches(mcp, shop, client, connect, monkeypatch):
    shop.tool(lambda: 1, name="later", approval=Approval(expires=timedelta(days=99)))
    client = connect()
    for number in range(5):
        client.call("pay", amount=number, ref=str(number))
    mcp.crash(after="body")
    kept = {client.call("pay", amount=9, ref="9").run_id, client.call("later").run_id}
    mcp.move_clock(days=29)
    mcp.purge()
    assert Run.objects.count() == 7
    monkeypatch.setattr(expiry, "BATCH", 2)
    mcp.move_clock(days=2)
    assert expiry.purge_batch() == 2
    mcp.purge()
    for model, column in ((Run, "id"), (Entry, "run"), (IdempotencyKey, "run")):
        assert set(model.objects.values_list(column, flat=True)) == kept


def test_calls_with_two_keys_that_share_a_commit_are_one_run(mcp, client, done):
    request = client.request("pay", amount=5, ref="A1").with_key("k")
    together, commit = threading.Barrier(8), admission._insert

    def insert_together(*args):
        together.wait(10)
        return commit(*args)

    with mock.patch.object(admission, "_insert", insert_together):
        replies = client.resend(request, together.parties, at_once=True)
    assert {reply.value for reply in replies} == {1} and done == [5]


def test_a_run_that_outlasts_its_dedupe_window_is_still_found(mcp, shop, connect, done):
    @shop.tool(approval=Approval(), dedupe=timedelta(minutes=5))
    def wire() -> None:
        done.append(1)

    client = connect()
    pending = client.call("wire")
    mcp.move_clock(hours=1)
    mcp.approve(pending)
    assert client.call("wire").run_id == pending.run_id and done == [1]
    mcp.move_clock(seconds=61)
    assert client.call("wire").run_id != pending.run_id


def test_a_key_argument_is_one_key_as_a_number_and_as_text(shop, connect, done):
    @shop.tool(idempotency_key="order")
    def pay(order: int | str) -> None:
        done.append(order)

    client = connect()
    client.call("pay", order=5)
    assert "already used" in client.call("pay", order="5").text
    assert done == [5]
