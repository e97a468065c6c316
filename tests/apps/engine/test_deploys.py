"""Runs that one version of a tool stored and another meets, with no change of `version=`."""

import sys
from contextlib import contextmanager
from datetime import timedelta
from typing import Literal
from unittest import mock

import pytest
from django.test import override_settings

from mcpplatform import Approval, Rejected, Toolset, Workflow
from mcpplatform.apps.approvals import policies
from mcpplatform.apps.catalog import registry
from mcpplatform.apps.catalog.models import Worker
from mcpplatform.apps.database import clock
from mcpplatform.apps.engine import executor
from mcpplatform.apps.runs.models import Run
from tests.support.services import wait_until

LIMIT = 500


@pytest.fixture
def deploy(mcp):
    def serve(function, **options):
        shop = Toolset("shop", prefix="")
        shop.tool(function, name="drop", **options)
        return mcp.serve(shop).client(supports=["elicitation", "tasks"])

    return serve


@pytest.fixture
def plain(done):
    def drop(name: str) -> None:
        done.append(name)

    return drop


@pytest.fixture
def with_backups(done):
    def drop(name: str, backups: bool = True) -> None:
        done.append((name, backups))

    return drop


@contextmanager
def no_worker():
    with mock.patch.object(executor, "tool_to_take", return_value=None):
        yield


def keep_alive_elsewhere():
    """Another worker has the catalog that is served now."""
    offers = [
        [spec.toolset, spec.name, spec.version, spec.fingerprint]
        for spec in (each.spec for each in registry.current().backends())
    ]
    now = clock.now()
    return Worker.objects.create(id="w", name="other", offers=offers, started_at=now, seen_at=now)


def stranded(mcp, client, task):
    mcp.move_clock(seconds=5)
    reply = client.result(task)
    return reply.pending and "No live worker" in reply.text


def test_a_worker_without_the_gate_leaves_the_run_and_its_caller_is_told(mcp, deploy, plain, done):
    with no_worker():
        task = deploy(plain, task=True, approval=Approval()).call("drop", name="db")
        client = deploy(plain, task=True)
    assert stranded(mcp, client, task) and done == []
    polled = client.call("platform_result", run=task.run_id)
    assert "approval= gate" in polled.text and "stop polling" in polled.text
    deploy(plain, task=True, approval=Approval())
    mcp.approve(task)
    assert done == ["db"]


def test_a_run_whose_version_is_gone_says_so(mcp, deploy, plain):
    task = deploy(plain, approval=Approval()).call("drop", name="db")
    client = deploy(plain, approval=Approval(), version=2)
    mcp.approve(task)
    wait_until(lambda: stranded(mcp, client, task), "the sweeper")


@pytest.mark.parametrize("gate", [{"approval": Approval()}, {"approval": Approval("security")}])
def test_a_gate_that_is_added_binds_runs_whose_body_has_not_begun(mcp, deploy, plain, done, gate):
    asked = deploy(plain, confirm=True).call("drop", name="db")
    deploy(plain, confirm=True, **gate)
    task = asked.accept()
    assert mcp.approval(task).team == (gate["approval"].team or "shop") and done == []
    mcp.approve(task)
    assert done == ["db"]


def test_an_approval_does_not_stand_in_for_a_stricter_one(mcp, deploy, plain, done):
    task = deploy(plain, approval=Approval()).call("drop", name="db")
    deploy(plain, approval=Approval(quorum=2))
    mcp.approve(task)
    assert mcp.approval(task).quorum == 2 and done == []


def test_a_gate_that_is_removed_still_binds_those_that_were_asked(mcp, deploy, plain, done):
    client = deploy(plain, approval=Approval())
    approved, rejected = (client.call("drop", name=name) for name in ("a", "b"))
    deploy(plain)
    mcp.approve(approved)
    mcp.reject(rejected)
    assert done == ["a"] and "Rejected" in client.result(rejected).text


def test_an_older_when_waives_nothing_that_the_newer_one_would_not(mcp, deploy, plain, done):
    def over_the_limit(arguments):
        return len(arguments["name"]) > LIMIT

    with no_worker():
        with mock.patch.dict(globals(), LIMIT=1):
            task = deploy(plain, task=True, approval=Approval(when=over_the_limit)).call(
                "drop", name="db"
            )
        deploy(plain, task=True, approval=Approval(when=over_the_limit))
    mcp.move_clock(seconds=2)
    assert mcp.approval(task) and done == []


def test_a_when_that_differs_only_in_its_data_waives_nothing(mcp, deploy, plain, done):
    def among(*names):
        return Approval(when=lambda arguments: arguments["name"] in names)

    with no_worker():
        task = deploy(plain, task=True, approval=among("live", "test")).call("drop", name="test")
        deploy(plain, task=True, approval=among("live"))
    mcp.move_clock(seconds=2)
    assert done == []
    mcp.approve(task)
    assert done == ["test"]


@pytest.mark.parametrize("how", ["deploy", "policy"])
def test_a_new_gate_binds_a_workflow_that_has_only_asked_questions(mcp, deploy, done, how):
    def drop(flow: Workflow, name: str):
        flow.confirm("sure", "Sure?")
        flow.step("drop", done.append, name)

    asked = deploy(drop).call("drop", name="db")
    if how == "deploy":
        deploy(drop, approval=Approval())
    else:
        policies.add("drop", by=mcp.user("root", "shop:admin"))
    pending = asked.accept()
    mcp.wait()
    assert done == []
    mcp.approve(pending)
    assert done == ["db"]


@pytest.mark.hosted  # A runner's atomic step may have committed.
@pytest.mark.parametrize(("cut", "is_asked"), [("first", True), ("second", False)])
def test_a_new_gate_binds_a_run_whose_only_work_was_rolled_back(mcp, deploy, done, cut, is_asked):
    def drop(flow: Workflow):
        flow.atomic_step("first", done.append, "first")
        flow.atomic_step("second", done.append, "second")

    mcp.crash(before=cut)
    take = executor.tool_to_take
    with mock.patch.object(executor, "tool_to_take", lambda r: None if r.started else take(r)):
        task = deploy(drop, task=True).call("drop")
        wait_until(Run.objects.filter(started=True, status="queued").exists, "the crash")
        deploy(drop, task=True, approval=Approval())
    mcp.move_clock(minutes=1)
    if is_asked:
        assert done == []
        mcp.approve(task)
    assert done == ["first", "second"]


def test_a_gate_that_no_process_has_any_more_is_still_asked(mcp, deploy, plain, done):
    asked = deploy(plain, confirm=True, approval=Approval()).call("drop", name="db")
    deploy(plain, confirm=True)
    with override_settings(MCP_HOLD=timedelta(seconds=0.3)):
        asked.accept()
    mcp.move_clock(minutes=6)
    assert done == []
    mcp.approve(asked)
    assert done == ["db"]


@pytest.mark.parametrize("key", [{"idempotency_key": "name"}, {"dedupe": timedelta(hours=1)}])
def test_a_retry_joins_across_a_deploy_that_adds_a_key(deploy, plain, key):
    first = deploy(plain, approval=Approval()).call("drop", name="db")
    assert deploy(plain, approval=Approval(), **key).call("drop", name="db").run_id == first.run_id


def test_two_calls_that_each_spell_out_the_default_of_their_day_are_two_calls(deploy):
    def before(name: str, dry: bool = True): ...

    def after(name: str, dry: bool = False): ...

    first = deploy(before, approval=Approval()).call("drop", name="db", dry=True)
    second = deploy(after, approval=Approval()).call("drop", name="db", dry=False)
    assert first.run_id != second.run_id


def test_a_workflow_can_catch_the_rejection_of_an_approval_that_was_asked_again(mcp, deploy, done):
    def before(flow: Workflow, name: str):
        flow.step("hold", done.append, "held")
        try:
            flow.approval("ok", "Drop it?")
        except Rejected:
            flow.step("release", done.append, "released")

    def after(flow: Workflow, name: str, notify: bool = False):
        before(flow, name)

    pending = deploy(before).call("drop", name="db")
    deploy(after)
    mcp.approve(pending)
    mcp.reject(pending)
    assert done == ["held", "released"]


def test_an_approver_is_shown_an_argument_that_the_worker_adds(mcp, deploy, plain, with_backups):
    with no_worker():
        task = deploy(plain, task=True, approval=Approval()).call("drop", name="db")
        deploy(with_backups, task=True, approval=Approval())
    mcp.move_clock(seconds=2)
    assert mcp.approval(task).run.arguments == {"name": "db", "backups": True}


def test_an_approval_is_asked_again_when_the_tool_has_gained_an_argument(
    mcp, deploy, plain, with_backups, done
):
    task = deploy(plain, approval=Approval()).call("drop", name="db")
    deploy(with_backups, approval=Approval())
    mcp.approve(task)
    assert "backups=true" in mcp.approval(task).message and done == []
    mcp.approve(task)
    assert done == [("db", True)]


def test_so_is_one_in_the_middle_of_a_workflow(mcp, deploy, done):
    def before(flow: Workflow, name: str):
        flow.step("stop", done.append, "stopped")
        flow.approval("sign-off", f"Drop {name}?")

    def after(flow: Workflow, name: str, backups: bool = True):
        before(flow, name)
        flow.step("drop", done.append, backups)

    task = deploy(before).call("drop", name="db")
    deploy(after)
    mcp.approve(task)
    assert "Drop db?" in mcp.approval(task).message and done == ["stopped"]
    mcp.approve(task)
    assert done == ["stopped", True]


def test_a_run_is_left_to_a_live_worker_that_matches_it(mcp, deploy, plain, with_backups, done):
    task = deploy(plain, approval=Approval()).call("drop", name="db")
    keep_alive_elsewhere()
    deploy(with_backups, approval=Approval())
    mcp.approve(task)
    assert (mcp.run(task).status, mcp.run(task).note, done) == ("queued", "", [])


@pytest.mark.parametrize("newer_first", [False, True])
def test_an_empty_option_may_come_or_go(mcp, deploy, plain, done, newer_first):
    def with_note(name: str, note: str | None = None) -> None:
        done.append(name)

    first, second = (with_note, plain) if newer_first else (plain, with_note)
    task = deploy(first, approval=Approval()).call("drop", name="db")
    deploy(second, approval=Approval())
    mcp.approve(task)
    assert done == ["db"]


def test_an_old_worker_does_not_fail_a_run_whose_arguments_it_cannot_take(
    mcp, deploy, plain, with_backups, done
):
    def narrow(name: Literal["cache"], backups: bool = True): ...

    task = deploy(with_backups, approval=Approval()).call("drop", name="db")
    client = deploy(plain, approval=Approval())
    mcp.approve(task)
    assert stranded(mcp, client, task)
    assert stranded(mcp, deploy(narrow, approval=Approval()), task) and done == []
    deploy(with_backups, approval=Approval())
    assert client.result(task).text == "Done." and done == [("db", True)]


def test_a_rejection_ends_a_run_in_any_process(mcp, deploy, plain, with_backups):
    task = deploy(with_backups, approval=Approval()).call("drop", name="db")
    client = deploy(plain, approval=Approval())
    mcp.reject(task)
    assert "Rejected" in client.result(task).text and Run.objects.get().finished


SHOP = """
from pydantic import BaseModel
from mcpplatform import ToolError, Toolset, Workflow

shop = Toolset("shop", prefix="")

class Shortage(BaseModel):
    units: int

class OutOfStock(ToolError):
    pass

def reserve():
    error = OutOfStock("None left.")
    error.shortage = Shortage(units=2)
    raise error

@shop.tool
def order(flow: Workflow) -> int:
    try:
        flow.step("reserve", reserve)
    except OutOfStock as error:
        flow.confirm("wait", "Wait for more?")
        return error.shortage.units
"""


def test_an_exception_is_still_caught_after_a_deploy_to_another_folder(mcp, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for release in "ab":
        (tmp_path / release).mkdir()
        (tmp_path / release / "shop-tools.py").write_text(SHOP)
    known = set(sys.modules)
    asked = mcp.serve(tmp_path / "a" / "shop-tools.py").client().call("order")
    for name in sys.modules.keys() - known:
        if name.startswith("mcp_tools_"):
            del sys.modules[name]
    mcp.serve(tmp_path / "b" / "shop-tools.py")
    assert asked.accept().value == 2
