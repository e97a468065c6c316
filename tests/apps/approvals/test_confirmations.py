"""Confirming in the console, for a person whose client cannot ask."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from mcpplatform import Toolset, Workflow
from mcpplatform.apps.approvals import confirmations
from mcpplatform.apps.approvals.models import Confirmation
from mcpplatform.apps.runs.models import Run
from mcpplatform.testing.client import Request
from tests.apps.approvals.bank import actions, add_policy

YES = {"action": "accept", "content": {"confirm": True}}


@pytest.fixture
def mute(office):
    """The requester's client without elicitation. They have a password."""
    office.people["requester"].password = "a$stored$hash"
    office.people["requester"].save()
    return office.mcp.client("requester", supports=[])


def link(reply):
    assert reply.pending
    return re.search(r"http://[\d.:]+(/admin/confirmations/\w+/)", reply.text)[1]


def test_a_call_confirmed_in_several_tabs_runs_once_in_the_background(office, mute):
    call = mute.call("erase", name="<b>all</b>")
    assert link(mute.call("erase", name="<b>all</b>")) == link(call)
    tabs = [office.console("requester") for _ in range(4)]
    assert "Erase &lt;b&gt;all&lt;/b&gt;?" in tabs[0].get(link(call)).text
    assert office.done == []
    with ThreadPoolExecutor(4) as pool:
        clicks = pool.map(lambda tab: tab.post(f"{link(call)}confirm/").status_code, tabs)
    assert sorted(clicks) == [302, 409, 409, 409]
    office.mcp.wait()
    assert office.done == ["<b>all</b>"]
    assert mute.result(call).value == "erased"
    assert actions(office, call.run_id)[-1] == ("confirmation.confirmed", "requester")


def test_declining_expiry_and_cancelling_each_end_the_call_with_nothing_done(office, mute):
    declined, cancelled, expired = (mute.call("erase", name=name) for name in "abc")
    browser = office.console("requester")
    browser.post(f"{link(declined)}decline/")
    browser.post(f"/admin/runs/{cancelled.run_id}/cancel/")
    office.mcp.move_clock(minutes=61)
    for call, word in ((declined, "declined"), (cancelled, "cancelled"), (expired, "expired")):
        assert browser.post(f"{link(call)}confirm/").status_code == 409
        assert word in mute.result(call).text
    assert office.done == []


def test_nobody_else_and_no_key_can_confirm(office, mute):
    call = mute.call("erase", name="a")
    for name in set(office.people) - {"requester"}:
        browser = office.console(name)
        assert browser.get(link(call)).status_code == 404
        assert browser.post(f"{link(call)}confirm/").status_code == 404
        assert link(call) not in browser.get("/admin/confirmations/").text
    for scope in ("mcp", "operate"):
        http = office.api("requester", scope).http
        assert http.post(f"{link(call)}confirm/").status_code == 403
    agent = office.mcp.client("requester", supports=["elicitation", "tasks"])
    answer = {"inputResponses": {"confirm": YES}}
    agent.send(Request("tasks/update", {"taskId": call.run_id, **answer}))
    task = agent.send(agent.request("erase", name="a").with_params(**answer))
    office.mcp.wait()
    assert (link(task), office.done) == (link(call), [])


def test_a_workflow_is_confirmed_round_by_round_after_its_policy(office, mute):
    add_policy(office, "tidy")
    office.mcp.approve(mute.call("tidy"))
    browser = office.console("requester")
    for question in ("Really?", "The logs too?\n\nAnd the mail?"):
        call = mute.call("tidy")
        assert question in browser.get(link(call)).text
        browser.post(f"{link(call)}confirm/")
        office.mcp.wait()
    assert (mute.result(call).value, office.done) == ("tidied", ["count"])


def test_a_confirmation_covers_the_workspace_as_it_was_shown(office, mute):
    cart = mute.call("open_cart", item="teapot").value
    call = mute.call("erase", name="a", cart=cart)
    browser = office.console("requester")
    page = browser.get(link(call)).text
    assert "teapot" in page and "voucher-secret" not in page
    mute.call("add_to", cart=cart)
    browser.post(f"{link(call)}confirm/")
    assert mute.result(call).is_error and office.done == []


def test_without_a_login_or_for_a_form_the_call_is_refused_and_nothing_runs(office, mute):
    no_login = office.mcp.client("teammate", supports=[])
    refused = [no_login.call("erase", name="a"), no_login.call("tidy"), mute.call("mixed")]
    assert [each.error["code"] for each in refused] == [-32021] * 3
    assert office.done == [] and not Run.objects.exists()


@pytest.mark.parametrize("version", ["2026-07-28", "2025-06-18"])
def test_a_user_without_a_login_is_told_how_to_get_one_and_can_then_confirm(office, version):
    client = office.mcp.client("teammate", supports=[], version=version)

    def refusal(tool, **arguments):
        reply = client.call(tool, **arguments)
        return reply.error["message"] if reply.error else reply.text

    for told in refusal("erase", name="a"), refusal("tidy"):
        assert "teammate has no console sign-in" in told
        assert "mcpplatform user add teammate --password-stdin" in told
    assert "sign-in" not in refusal("mixed")  # The console would not show its form.
    office.people["teammate"].password = "a$stored$hash"
    office.people["teammate"].save()
    assert link(client.call("erase", name="a"))


@pytest.mark.parametrize(
    ("version", "supports"), [("2026-07-28", []), ("2026-07-28", ["tasks"]), ("2025-06-18", [])]
)
def test_a_confirmation_found_mid_run_also_tells_how_to_get_a_login(office, version, supports):
    tools = Toolset("late", team="sales", prefix="")

    @tools.tool(task=bool(supports))
    def prune(flow: Workflow) -> None:
        if flow.step("count", lambda: 3):
            flow.confirm("sure", "Really?")

    office.mcp.serve(tools)
    client = office.mcp.client("teammate", supports=supports, version=version)
    reply = client.call("prune")
    if supports:
        office.mcp.wait()
        reply = client.send(Request("tasks/get", {"taskId": reply.run_id}))
    run = Run.objects.get()
    assert run.awaiting == "input"
    assert "mcpplatform user add teammate --password-stdin" in reply.text
    assert f"steps are done, and it waits as run {run.id}" in reply.text
    office.people["teammate"].password = "a$stored$hash"
    office.people["teammate"].save()
    client.send(Request("tasks/get", {"taskId": run.id})) if supports else client.call("prune")
    office.mcp.wait()
    confirmation = Confirmation.objects.get(run=run, message="Really?")
    confirmations.answer(confirmation, "confirmed", by=office.people["teammate"])
    office.mcp.wait()
    assert Run.objects.get().status == "completed"


def test_a_client_that_can_ask_still_does(office, mute):
    assert office.agent.call("erase", name="a").accept().value == "erased"
