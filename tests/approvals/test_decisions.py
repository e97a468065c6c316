import threading
from concurrent.futures import ThreadPoolExecutor


def test_approvers_deciding_at_once_give_one_decision(office):
    clicks = [(name, action) for name in ("approver", "admin") for action in ("approve", "reject")]
    clients = [(office.api(name), action) for name, action in clicks * 2]
    for round_ in range(3):
        call, approval = office.waiting(f"payee {round_}")
        together = threading.Barrier(len(clients))

        def click(client, approval=approval, together=together):
            together.wait()
            return client[0].post(f"approvals/{approval}/{client[1]}/")

        with ThreadPoolExecutor(len(clients)) as pool:
            first, *rest = sorted(pool.map(click, clients), key=lambda each: each.status_code)
        assert [first.status_code, *{each.status_code for each in rest}] == [200, 409]
        approved = first.json()["status"] == "approved"
        assert office.agent.result(call).is_error != approved
        assert office.done.count(f"payee {round_}") == approved
        assert office.page("approver", f"runs/{call.run_id}/").count("<strong>approval.") == 1


def test_a_rejection_reaches_the_caller_with_its_reason(office):
    call, approval = office.waiting()
    office.console("approver").post(
        f"/admin/approvals/{approval}/reject/", {"reason": "No invoice"}
    )
    result = office.agent.result(call)
    assert (result.is_error, result.pending) == (True, False)
    assert "Rejected by approver of sales: No invoice" in result.text
    assert office.done == []


def test_an_expiry_reaches_the_caller_and_cannot_be_approved_afterwards(office):
    call, approval = office.waiting()
    office.mcp.move_clock(minutes=61)
    late = office.api("approver").post(f"approvals/{approval}/approve/")
    assert (late.status_code, late.json()["detail"]) == (409, "This request is already expired.")
    assert "expired unanswered" in office.agent.result(call).text
    assert office.done == []


def test_cancelling_a_run_withdraws_its_approval_in_the_approvers_log(office):
    call, approval = office.checking_out()
    office.api("requester").post(f"runs/{call.run_id}/cancel/")
    assert office.api("finance").ids("approvals/", status="withdrawn") == [approval]
    assert office.api("finance").post(f"approvals/{approval}/approve/").status_code == 409
    assert "approval.withdrawn" in office.page("finance", "audit/")


def test_an_approver_who_has_left_the_team_no_longer_decides(office):
    from apps.access import people

    _, approval = office.waiting()
    browser = office.console("approver")
    people.leave(office.people["approver"], "sales")
    assert browser.post(f"/admin/approvals/{approval}/approve/").status_code == 404
