"""A runner restarts, dies, and ships new versions, while the platform goes on."""

from datetime import timedelta
from unittest import mock

import pytest
from django.test import override_settings

from mcpplatform.apps.access.models import AuditEvent
from mcpplatform.apps.approvals import policies
from mcpplatform.apps.database import clock, encryption
from mcpplatform.apps.engine import steps
from mcpplatform.apps.runners import backend, services
from mcpplatform.apps.runners.models import Replica
from mcpplatform.apps.runs import cancellation
from mcpplatform.apps.runs.models import Run
from mcpplatform.testing import Request
from tests.support.services import wait_until

TOOLS = """
shop = Toolset("shop")

@shop.tool({options})
def pay(tag: str, hang: bool = False) -> str:
    note(tag)
    if hang:
        wait_for("go")
    return "{release}"

@shop.tool(version="{release}")
def order(flow: Workflow, hang: bool = False) -> str:
    flow.step("first", note, "first")
    flow.idempotent_step("wait", wait_for, "go") if hang else flow.confirm("sure", "Sure?")
    flow.step("second", note, "second")
    return "{release}"
"""


def tools(options="", release="1"):
    return TOOLS.format(options=options, release=release)


def names(agent):
    return {tool["name"] for tool in agent.send(Request("tools/list", {})).result["tools"]}


def deploys():
    events = AuditEvent.objects.filter(action="runner.deployed").order_by("id")
    return [each.detail for each in events]


def outcome(agent, reply):
    wait_until(lambda: not agent.result(reply).pending, "the run")
    return agent.result(reply)


def test_a_new_version_is_served_and_its_removed_gate_is_logged(runner, agent):
    first = runner.start(tools("approval=Approval()"))
    assert agent.call("shop_pay", tag="a").pending
    assert first.stop() == 0
    runner.start(tools(release="2"))
    assert agent.call("shop_pay", tag="b").value == "2"
    assert deploys()[0] == {"added": ["shop_order", "shop_pay"]}
    assert deploys()[1]["gates_removed"] == ["shop_pay: approval by payments, quorum 1"]
    assert 'shop_order: version from "1" to "2"' in deploys()[1]["changed"]


def test_an_approved_run_waits_for_a_runner_that_is_away(mcp, runner, agent, monkeypatch):
    monkeypatch.setattr(backend, "REQUEST_WAIT", 0.2)
    process = runner.start(tools("approval=Approval()"))
    pending = agent.call("shop_pay", tag="a")
    process.kill()
    runner.wait_for_replicas(0)
    mcp.approve(pending)
    mcp.move_clock(days=2)
    assert runner.row.waiting_runs().count() == 1 and runner.row.health == "down"
    assert "shop_pay" in names(agent)
    assert "started nothing" in agent.call("shop_pay", tag="b").text
    with override_settings(MCP_HOLD=timedelta(seconds=0.3)):
        assert agent.call("shop_pay", tag="a").run_id == pending.run_id
    runner.start(tools("approval=Approval()"))
    assert outcome(agent, pending).value == "1" and runner.effects == ["a"]


@pytest.mark.parametrize("tool", ["shop_pay", "shop_order"], ids=["unchanged", "changed"])
def test_a_call_that_arrives_during_a_deploy_goes_to_the_new_release(runner, agent, tool):
    runner.start(tools()).stop()
    runner.release("go")
    arguments = {"tag": "a"} if tool == "shop_pay" else {"hang": True}
    flight = agent.start(agent.request(tool, **arguments))
    runner.start(tools(release="2"))
    assert flight.result().value == "2"


def test_a_call_is_never_sent_to_a_replica_that_promises_less(mcp, runner, agent, balancer):
    """The platform would repeat it after a crash, which the old code cannot bear."""
    runner.start(tools(), port=balancer[0])
    new = runner.start(tools("idempotent=True", release="2"), port=balancer[1])
    flight = agent.start(agent.request("shop_pay", tag="a", hang=True))
    wait_until(lambda: runner.effects, "the effect")
    new.kill()
    runner.release("go")
    runner.wait_for_replicas(1)
    mcp.move_clock(minutes=6)
    flight.cancel()
    assert runner.effects == ["a"]


@pytest.mark.parametrize(("options", "effects"), [("", ["a"]), ("idempotent=True", ["a", "a"])])
def test_only_an_at_most_once_step_that_is_cut_short_goes_in_doubt(runner, agent, options, effects):
    process = runner.start(tools(options))
    flight = agent.start(agent.request("shop_pay", tag="a", hang=True))
    wait_until(lambda: runner.effects, "the effect")
    process.kill()
    runner.release("go")
    runner.start(tools(options))
    assert flight.result().in_doubt == (not options)
    assert runner.effects == effects


def test_sigterm_lets_a_step_finish_and_the_workflow_goes_on_elsewhere(runner, agent):
    process = runner.start(tools())
    with override_settings(MCP_HOLD=timedelta(seconds=0.5)):
        calls = agent.call("shop_order", hang=True), agent.call("shop_pay", tag="a", hang=True)
    wait_until(lambda: len(runner.effects) == 2, "both steps")
    process.terminate()
    runner.wait_for_replicas(0)
    runner.release("go")
    wait_until(lambda: not process.running, "its exit")
    assert process.stop() == 0 and "second" not in runner.effects
    runner.start(tools())
    assert [outcome(agent, each).value for each in calls] == ["1", "1"]
    assert sorted(runner.effects) == ["a", "first", "second"]


@pytest.mark.parametrize("gated", ["old", "new"])
def test_old_beside_new_skips_no_gate_of_either(mcp, runner, agent, balancer, gated):
    options = {gated: "approval=Approval()"}
    old = runner.start(tools(options.get("old", "")), port=balancer[0])
    asked = agent.call("shop_order")
    runner.start(tools(options.get("new", ""), release="2"), port=balancer[1])
    pending = agent.call("shop_pay", tag="a")
    assert pending.pending and runner.effects == ["first"]
    mcp.approve(pending)
    assert agent.result(pending).value == "2"
    assert asked.accept().value == "1"  # The old replica finishes its own version's run.
    old.stop()
    runner.wait_for_replicas(1)
    assert agent.call("shop_pay", tag="b").pending == (gated == "new")


@pytest.mark.parametrize(
    ("options", "how"),
    [("", "deploy"), ("idempotent=True,", "deploy"), ("", "policy")],
)
def test_a_new_gate_binds_a_run_whose_first_step_was_never_sent(mcp, runner, agent, options, how):
    old, work = runner.start(tools(options)), steps.work

    def after_the_runner_has_left(*args):
        old.stop()
        runner.wait_for_replicas(0)
        return work(*args)

    with (
        mock.patch.object(steps, "work", after_the_runner_has_left),
        override_settings(MCP_HOLD=timedelta(seconds=0.3)),
    ):
        pending = agent.call("shop_pay", tag="a")
        wait_until(runner.row.waiting_runs().exists, "the run to wait for its runner")
    if how == "policy":
        policies.add("shop_pay", by=mcp.user("root", "payments:admin"))
    runner.start(tools(options + "approval=Approval()" * (how == "deploy"), release="2"))
    wait_until(lambda: runner.effects or Run.objects.get().awaiting == "approval", "the run")
    assert runner.effects == []
    mcp.approve(pending)
    assert outcome(agent, pending).value == "2" and runner.effects == ["a"]


def test_a_replica_of_earlier_code_that_comes_up_last_strands_no_run(mcp, runner, agent, balancer):
    code = """
        shop = Toolset("shop")

        @shop.tool(approval=Approval())
        def pay(tag: str{more}) -> str:
            note(tag)
            return "{release}"
    """
    runner.start(code.format(more=", backups: bool = True", release=2), port=balancer[0])
    pending = agent.call("shop_pay", tag="a")
    runner.start(code.format(more="", release=1), port=balancer[1])
    mcp.approve(pending)
    assert agent.result(pending).value == "2" and runner.effects == ["a"]
    mcp.approve(later := agent.call("shop_pay", tag="b"))
    assert agent.result(later).value == "1"


def test_a_run_that_keeps_killing_its_runner_backs_off(mcp, runner, agent):
    code = """
        shop = Toolset("shop")

        @shop.tool
        def order(flow: Workflow):
            flow.step("first", note, "first")
            os._exit(1)
    """
    process = runner.start(code)
    with override_settings(MCP_HOLD=timedelta(seconds=0.3)):
        pending = agent.call("shop_order")
    wait_until(lambda: mcp.run(pending).awaiting == "backend" and not process.running, "the crash")
    Run.objects.filter(pk=pending.run_id).update(epoch=15)
    runner.start(code, wait=False)
    wait_until(lambda: mcp.run(pending).awaiting == "retry", "the next crash")
    assert mcp.run(pending).due_at > clock.now() + timedelta(minutes=30)
    assert runner.effects == ["first"]


def test_each_replica_that_a_workflow_kills_counts_against_it(mcp, runner, agent, balancer):
    code = """
        shop = Toolset("shop")

        @shop.tool
        def order(flow: Workflow):
            os._exit(1)
    """
    replicas = [runner.start(code, port=port) for port in balancer]
    wait_until(lambda: Replica.objects.count() == 2, "both replicas")
    with override_settings(MCP_HOLD=timedelta(seconds=0.3)):
        pending = agent.call("shop_order")
    wait_until(lambda: mcp.run(pending).crashes == 2, "two crashes")
    wait_until(lambda: not any(each.running for each in replicas), "both replicas to end")


def test_a_commit_whose_receipt_is_unread_is_never_reported_as_undone(mcp, runner, agent):
    runner.start("""
        from mcpplatform.runner.host import Host

        def commit_and_die(host, session, step, work, before_commit):
            work(), before_commit(), os._exit(1)

        Host.atomic_problem, Host.atomically = lambda *_: None, commit_and_die
        shop = Toolset("shop")
        shop.tool(lambda: note("paid"), name="pay", atomic=True)
    """)
    with override_settings(MCP_HOLD=timedelta(seconds=0.3)):
        pending = agent.call("shop_pay")
    wait_until(lambda: mcp.run(pending).awaiting == "backend", "the crash")
    cancellation.cancel(pending.run_id, by="")
    assert "may have taken effect" in agent.result(pending).text


@pytest.mark.parametrize("version", ["2026-07-28", "2025-06-18"])
def test_an_answer_counts_while_the_runner_is_away(mcp, runner, version):
    agent = mcp.client(teams=["payments"], version=version)
    process = runner.start(tools("confirm=True"))
    yes, no = agent.call("shop_pay", tag="yes"), agent.call("shop_pay", tag="no")
    process.stop()
    assert "declined" in no.decline().text
    with override_settings(MCP_HOLD=timedelta(seconds=1)):
        accepted = yes.accept()
    assert accepted.pending and "goes on when it is back" in accepted.text
    runner.start(tools("confirm=True"))
    assert outcome(agent, accepted).value == "1" and runner.effects == ["yes"]


def test_retiring_a_secret_lets_a_draining_replica_finish_its_step(runner, agent, balancer):
    old = runner.start(tools(), port=balancer[0])
    with override_settings(MCP_HOLD=timedelta(seconds=0.3)):
        pending = agent.call("shop_pay", tag="a", hang=True)
    wait_until(lambda: runner.effects, "the effect")
    secret = services.rotate(runner.row, by=None)
    runner.start(tools(), port=balancer[1], secret=secret)
    old.terminate()
    wait_until(lambda: encryption.decrypt(runner.row.sealed) == [secret], "the old secret's end")
    runner.wait_for_replicas(1)
    for _ in range(2):  # By the second report, the platform has looked at its connections.
        seen_at = runner.row.replicas.get().seen_at
        wait_until(runner.row.replicas.filter(seen_at__gt=seen_at).exists, "a report")
    runner.release("go")
    wait_until(lambda: not old.running, "its exit")  # A second SIGTERM could end it as it exits.
    assert outcome(agent, pending).value == "1" and old.stop() == 0


@pytest.mark.parametrize("options", ["approval=Approval()", "idempotency_key='tag'"])
def test_a_repeat_does_not_wait_for_a_runner_that_is_away(runner, agent, monkeypatch, options):
    process = runner.start(tools(options))
    first = agent.call("shop_pay", tag="a", hang=False)
    process.kill()
    runner.wait_for_replicas(0)
    for hang in (False, "false"):
        repeat = agent.call("shop_pay", tag="a", hang=hang)
        assert (repeat.run_id, repeat.pending) == (first.run_id, first.pending)
    monkeypatch.setattr(backend, "REQUEST_WAIT", 0)
    assert "started nothing" in agent.call("shop_pay", tag="b", hang=False).text
