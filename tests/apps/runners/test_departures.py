"""A runner leaves at the worst moment."""

from mcpplatform.apps.engine import executor
from mcpplatform.apps.runners import backend, services
from mcpplatform.apps.runners.models import Manifest
from mcpplatform.apps.runners.pool import Pool
from tests.apps.runners.test_deploys import outcome, tools
from tests.support.services import wait_until


def test_a_run_is_left_for_later_if_its_replicas_leave_while_one_is_chosen(
    mcp, runner, agent, balancer, monkeypatch
):
    code = """
        shop = Toolset("shop")

        @shop.tool(approval=Approval())
        def pay(tag: str{more}) -> None:
            note(tag)
    """
    runner.start(code.format(more=", backups: bool = True"), port=balancer[0])
    pending = agent.call("shop_pay", tag="a")
    runner.start(code.format(more=""), port=balancer[1])
    with monkeypatch.context() as leaving:
        leaving.setattr(backend, "RUN_WAIT", 0)
        leaving.setattr(Pool, "choose", lambda *_: None)  # The catalog still lists both.
        mcp.approve(pending)
        assert executor.tool_to_take(mcp.run(pending)) is None
    mcp.move_clock(minutes=1)
    assert not outcome(agent, pending).is_error and runner.effects == ["a"]


def test_undo_steps_wait_for_a_runner_that_is_lost_after_the_replay(mcp, runner, agent):
    code = """
        shop = Toolset("shop")

        @shop.tool
        def order(flow: Workflow):
            flow.step("book", note, "book")
            flow.on_failure("unbook", note, "unbook")
            if flow.session.is_undoing and not Path("mended").exists():
                try:
                    flow.step("beyond", note, "beyond")  # This ends the replay.
                finally:
                    os._exit(1)
            raise ToolError("Sold out.")
    """
    process = runner.start(code)
    flight = agent.start(agent.request("shop_order"))
    wait_until(lambda: not process.running, "the crash")
    runner.release("mended")
    runner.start(code)
    reply = flight.result()
    assert "Sold out." in (outcome(agent, reply) if reply.pending else reply).text
    assert runner.effects == ["book", "unbook"] and not mcp.run(reply).undo_failed


def test_a_replica_is_recorded_though_its_manifest_is_deleted_meanwhile(runner, monkeypatch):
    record, store, reported, deleted = services.record, services._manifest, [], []

    def only_listen(_runner_id, seen, *_):
        reported.extend(seen)
        return {}

    def store_and_lose_once(*about):
        manifest = store(*about)
        if not deleted:  # As another process does, to one that no replica uses.
            deleted.append(Manifest.objects.filter(pk=manifest.pk).delete())
        return manifest

    monkeypatch.setattr(services, "record", only_listen)
    runner.start(tools(), wait=False).wait_for(lambda: reported, "its report")
    monkeypatch.setattr(services, "_manifest", store_and_lose_once)
    assert record(runner.row.id, reported[:1], {}, "") == {}
    assert deleted and runner.row.serving == [runner.row.replicas.get().manifest.digest]
