"""An identical call with no key joins the earlier run until its caller has had the outcome."""

import threading
import time
from datetime import timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated
from unittest import mock

import pytest
from django.test import override_settings
from pydantic import AfterValidator, BaseModel, Field, HttpUrl

from mcpplatform import Approval, ToolError, Toolset, Workflow
from mcpplatform.apps.access.errors import InvalidChange
from mcpplatform.apps.database import clock
from mcpplatform.apps.endpoint.run_requests import RunRequest
from mcpplatform.apps.engine.active_runs import active
from mcpplatform.apps.runs import delivery
from mcpplatform.apps.runs.models import Run
from mcpplatform.testing.client import Request
from tests.support.services import wait_until

VERSIONS = ["2026-07-28", "2025-06-18"]
SHORT_HOLD = {"MCP_HOLD": timedelta(seconds=0.3)}


@pytest.fixture
def gate():
    opened = threading.Event()
    yield opened
    opened.set()


@pytest.fixture
def client(shop, connect, done, gate):
    def pay(amount: int = 5, hang: bool = False, seconds: float = 0, fail: str = "") -> int:
        if fail == "cleanly":
            raise ToolError("The gateway is down.")
        done.append(amount)
        clock.move(seconds)
        assert not hang or gate.wait(60)
        if fail:
            raise ConnectionError(fail)
        return len(done)

    shop.tool(pay)
    shop.tool(pay, name="later", task=True)
    shop.tool(pay, name="limited", timeout=0.2)
    shop.tool(pay, name="tip", repeatable=True)
    return connect()


def hang_up(mcp, client, done, gate, tool="pay"):
    flight = client.start(client.request(tool, hang=True))
    wait_until(lambda: done, "the effect")
    flight.cancel()
    [run_id] = active.run_ids()
    wait_until(lambda: active.of(run_id)[0].channel.gone, "the hang-up")
    gate.set()
    mcp.wait()


@pytest.mark.parametrize("version", VERSIONS)
def test_after_a_quick_delivered_result_an_identical_call_is_a_new_one(mcp, client, version):
    client = mcp.client(version=version)
    assert [client.call("pay").value for _ in range(30)] == list(range(1, 31))


def test_a_pause_while_a_call_is_dated_does_not_make_it_a_repeat(client):
    timestamp, start, paused = clock.timestamp, RunRequest.__init__, []

    def pausing():
        now = timestamp()
        if paused == [threading.get_ident()]:
            paused.clear()
            time.sleep(0.2)
        return now

    def start_paused(*arguments):
        paused.append(threading.get_ident())
        start(*arguments)

    with (
        mock.patch.object(clock, "timestamp", pausing),
        mock.patch.object(RunRequest, "__init__", start_paused),
    ):
        assert [client.call("pay").value for _ in range(2)] == [1, 2]


def test_a_call_that_overtakes_the_record_of_a_delivery_is_still_a_new_one(client):
    record = delivery.record

    def record_late(deliveries):
        threading.Timer(0.1, record, [deliveries]).start()

    with mock.patch.object(delivery, "record", record_late):
        assert [client.call("pay").value for _ in range(2)] == [1, 2]


def test_a_process_that_dies_before_it_replies_has_delivered_nothing(client, done):
    with mock.patch.object(delivery, "record"):
        client.call("pay")
    assert client.call("pay").repeated and done == [5]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("minutes", "joins"), [(14, True), (16, False)])
def test_a_retry_after_a_hang_up_gets_the_first_result(
    mcp, client, done, gate, version, minutes, joins
):
    client = mcp.client(version=version)
    hang_up(mcp, client, done, gate)
    first = Run.objects.get()
    mcp.move_clock(minutes=minutes)
    retry = client.call("pay", hang=True)
    assert (retry.repeated, retry.value) == (joins, 1 if joins else 2)
    assert (f"{first.created_at:%Y-%m-%d %H:%M:%S} UTC" in retry.text) == joins
    assert not client.call("pay", hang=True).repeated


def test_a_repeatable_tool_is_never_joined(mcp, client, done, gate):
    hang_up(mcp, client, done, gate, "tip")
    assert client.call("tip", hang=True).value == 2
    assert (
        len({reply.run_id for reply in client.resend(client.request("tip"), 5, at_once=True)}) == 5
    )


def test_a_call_that_was_told_pending_is_joined_until_its_outcome_is_fetched(
    mcp, client, done, gate
):
    with override_settings(**SHORT_HOLD):
        pending, again = client.resend(client.request("pay", hang=True), 2)
    assert pending.pending and again.pending and again.run_id == pending.run_id
    gate.set()
    mcp.wait()
    mcp.move_clock(minutes=2)
    assert client.result(pending).value == 1
    assert client.call("pay", hang=True).value == 2


def test_a_task_is_joined_until_its_result_is_fetched(mcp, client, done):
    client = mcp.client(supports=["tasks"])
    task = client.call("later")
    mcp.wait()
    mcp.move_clock(minutes=2)
    assert client.call("later").run_id == task.run_id
    assert client.result(task).value == 1
    assert client.call("later").run_id != task.run_id


@pytest.mark.parametrize(("hours", "joins"), [(23, True), (25, False)])
def test_a_plain_call_in_doubt_is_joined_for_a_day(mcp, client, done, hours, joins):
    mcp.crash(after="body")
    assert client.call("pay").in_doubt
    mcp.move_clock(hours=hours)
    assert client.call("pay").in_doubt == joins and len(done) == (1 if joins else 2)


@pytest.mark.parametrize(("seconds", "joins"), [(1, False), (3, True), (5, True)])
def test_a_slow_call_is_joined_for_a_minute_after_its_answer(mcp, client, done, seconds, joins):
    client.call("pay", seconds=seconds)
    mcp.move_clock(seconds=50)
    assert client.call("pay", seconds=seconds).repeated == joins
    mcp.move_clock(seconds=11)
    assert not client.call("pay", seconds=seconds).repeated


@pytest.mark.parametrize("arguments", [{"seconds": 5}, {"fail": "reset"}])
def test_that_minute_begins_with_the_answer_however_late_it_comes(mcp, client, done, arguments):
    with mock.patch.object(delivery, "record"):
        client.call("pay", **arguments)
    for seconds in (120, 50):
        mcp.move_clock(seconds=seconds)
        assert client.call("pay", **arguments).repeated
    mcp.move_clock(seconds=11)
    assert not client.call("pay", **arguments).repeated


def test_a_retry_that_arrives_in_that_minute_joins_however_long_it_is_held_up(client, done):
    client.call("pay", seconds=5)
    start = RunRequest._start

    def held_up(request):
        clock.move(90)
        return start(request)

    with mock.patch.object(RunRequest, "_start", held_up):
        assert client.call("pay", seconds=5).repeated and done == [5]


def test_a_retry_is_answered_while_every_thread_of_its_toolset_is_taken(mcp, configure, done, gate):
    configure(MCP_THREADS=1)
    crowded = Toolset("crowded")  # A pool is made once for each name.

    @crowded.tool
    def pay(amount: int) -> int:
        done.append(amount)
        assert amount == 1 or gate.wait(60)
        return amount

    client = mcp.serve(crowded).client()
    with mock.patch.object(delivery, "record"):
        finished = client.call("crowded_pay", amount=1)
    running = client.start(client.request("crowded_pay", amount=2))
    wait_until(lambda: done == [1, 2], "the only thread to be taken")
    new = client.start(client.request("crowded_pay", amount=3))
    retry = client.call("crowded_pay", amount=1)
    assert (retry.value, retry.run_id, retry.repeated) == (1, finished.run_id, True)
    assert client.call("crowded_pay", amount=2).pending
    gate.set()
    assert (running.result(60).value, new.result(60).value, done) == (2, 3, [1, 2, 3])
    assert list(Run.objects.order_by("id").values_list("duplicates", flat=True)) == [1, 1, 0]


@pytest.mark.parametrize(
    ("tool", "arguments"), [("pay", {"fail": "reset"}), ("limited", {"hang": True})]
)
def test_a_call_that_broke_off_says_so_and_is_joined_for_a_minute(
    mcp, client, done, tool, arguments
):
    first, retry = client.resend(client.request(tool, **arguments), 2)
    assert first.is_error and "may have taken effect" in first.text
    assert retry.run_id == first.run_id and done == [5]
    mcp.move_clock(seconds=61)
    assert not client.call(tool, **arguments).repeated


def test_a_quick_refusal_is_not_joined(client):
    first, retry = client.resend(client.request("pay", fail="cleanly"), 2)
    assert first.text == retry.text == "The gateway is down." and not retry.repeated


def test_another_callers_identical_call_is_their_own(mcp, client, done, gate):
    hang_up(mcp, client, done, gate)
    assert mcp.client("bob").call("pay", hang=True).value == 2


def test_a_repeat_is_answered_within_four_seconds(client, done, gate):
    client.start(request := client.request("pay", hang=True))
    wait_until(lambda: done, "the effect")
    began = time.monotonic()
    assert client.send(request).pending and 3 < time.monotonic() - began < 4.5
    gate.set()


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


class Options(BaseModel):
    urgent: bool = False
    fee: Decimal = Decimal()


DEFAULTS = [
    {"notify": True},
    {"notify": "true"},
    {"speed": "slow"},
    {"fee": "0.00"},
    {"tags": []},
    {"options": {}},
    {"options": {"urgent": False, "fee": 0.0}},
    {"memo": None},
]


def test_a_default_that_is_spelled_out_makes_no_new_call(mcp, shop, connect):
    @shop.tool(approval=Approval())
    def wire(
        order: str,
        notify: bool = True,
        speed: Speed = Speed.SLOW,
        fee: Decimal = 0,
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        options: Options = Options(),  # noqa: B008
        memo: str | None = None,
    ): ...

    client = connect()
    first = client.call("wire", order="A", notify=True)
    for spelled in [{}, *DEFAULTS]:
        assert client.call("wire", order="A", **spelled).run_id == first.run_id, spelled
    for other in ({"notify": False}, {"fee": 1}, {"options": {"urgent": True}}, {"memo": "x"}):
        assert not client.call("wire", order="A", **other).repeated, other


def test_a_default_in_a_raw_schema_makes_no_new_call(shop, connect):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "default": 1}}}
    shop.tool(name="wire", approval=Approval(), input_schema=schema)(lambda **_: None)
    client = connect()
    assert client.call("wire").run_id == client.call("wire", n=1).run_id
    assert not client.call("wire", n=2).repeated


def test_a_spelled_out_default_fits_the_first_calls_key_and_request_state(shop, connect, done):
    @shop.tool(confirm=True, idempotency_key="order")
    def wire(order: str, notify: bool = True) -> None:
        done.append(order)

    client = connect()
    spelled = {"order": "A", "notify": True}
    answer = client.call("wire", order="A").accepted().with_params(arguments=spelled)
    assert client.send(answer).text == client.call("wire", **spelled).text == "Done."
    assert done == ["A"]


def test_a_retry_joins_across_a_deploy_that_changes_the_default_it_spelled_out(mcp):
    def deploy(default):
        def wire(flow: Workflow, notify: bool = default):
            flow.approval("sign-off", "Wire?")

        shop = Toolset("shop", prefix="")
        shop.tool(wire)
        return mcp.serve(shop).client()

    assert deploy(True).call("wire", notify=True).run_id == (
        deploy(False).call("wire", notify=True).run_id
    )


@pytest.mark.parametrize(
    ("hint", "default", "sent"),
    [
        (HttpUrl, "https://a.example.com", "https://a.example.com"),
        (Annotated[str, AfterValidator(str.upper)], "usd", "usd"),
        (timedelta, timedelta(hours=1), "PT1H"),
        (Decimal, "0.50", "0.50"),
        (list[str] | None, None, ""),
        (str | None, None, ""),
        (bool, True, None),
    ],
)
def test_a_default_is_known_in_any_form_that_it_is_sent_in(shop, connect, hint, default, sent):
    @shop.tool(approval=Approval())
    def pay(amount: int, option: hint = default): ...

    client = connect()
    assert client.call("pay", amount=1).run_id == client.call("pay", amount=1, option=sent).run_id


def test_a_doubt_cannot_be_run_again_once_a_later_call_has_done_the_work(mcp, client, done):
    mcp.crash(before="body")
    doubtful = client.call("pay")
    mcp.move_clock(hours=25)
    client.call("pay")
    with pytest.raises(InvalidChange):
        mcp.settle(doubtful, "run_again")
    assert done == [5]


def test_a_cancelled_task_says_which_steps_stay_done(mcp, shop, connect, done):
    @shop.tool(task=True)
    def order(flow: Workflow):
        flow.step("charge", done.append, 1)
        flow.sleep("wait", 3600)

    client = connect(supports=["tasks"])
    task = {"taskId": client.call("order").run_id}
    mcp.wait()
    client.send(Request("tasks/cancel", task))
    assert "'charge'" in client.send(Request("tasks/get", task)).result["statusMessage"]
