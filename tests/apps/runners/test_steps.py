"""A step's outcome may share the next commit, and is never left unsaved for long."""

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
