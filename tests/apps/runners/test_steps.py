"""A step's outcome may share the next commit, and is never left unsaved for long."""

from django.db import OperationalError

from mcpplatform.apps.database import group_commit
from mcpplatform.apps.runs.models import Entry
from tests.apps.runners.test_deploys import outcome
from tests.support.services import wait_until

ORDER = """
    shop = Toolset("shop")

    @shop.tool
    def order(flow: Workflow) -> str:
        flow.step("pay", note, "pay")
        while not Path("mended").exists():
            {between}
        flow.step("ship", note, "ship")
        return "shipped"
"""


def test_a_step_is_saved_while_its_workflow_takes_its_time_before_the_next(runner, agent):
    runner.start(ORDER.format(between="time.sleep(0.01)"))
    flight = agent.start(agent.request("shop_order"))
    wait_until(Entry.objects.filter(name="pay", state="done").exists, "the step to be saved")
    runner.release("mended")
    assert flight.result().value == "shipped" and runner.effects == ["pay", "ship"]


def test_a_runner_that_dies_right_after_a_step_neither_repeats_it_nor_doubts_it(runner, agent):
    process = runner.start(code := ORDER.format(between="os._exit(1)"))
    flight = agent.start(agent.request("shop_order"))
    wait_until(lambda: not process.running, "the crash")
    runner.release("mended")
    runner.start(code)
    reply = flight.result()
    assert (outcome(agent, reply) if reply.pending else reply).value == "shipped"
    assert runner.effects == ["pay", "ship"]


def test_a_step_whose_group_commit_fails_is_saved_alone(runner, agent, monkeypatch):
    runner.start("""
        shop = Toolset("shop")

        @shop.tool
        def order(flow: Workflow) -> None:
            flow.step("pay", note, "pay")
            flow.on_failure("refund", note, "refund")
            raise ToolError("Sold out.")
    """)
    execute, refused = group_commit._execute, []

    def refuse_once(writes, *, is_group=False):
        rows = [statement.values for write in writes for statement in write]
        if is_group and not refused and any("pay" in row and "done" in row for row in rows):
            refused.append(rows)
            raise OperationalError("database is locked")
        return execute(writes, is_group=is_group)

    monkeypatch.setattr(group_commit, "_execute", refuse_once)
    assert "Sold out." in agent.call("shop_order").text
    assert refused and runner.effects == ["pay", "refund"]
