"""Every page, action and API route, against every kind of person."""

import pytest

# Whether each may see the requester's rows, decide on them, and read the toolset's tracebacks.
MATRIX = {
    "requester": (True, False, False),
    "teammate": (False, False, False),
    "approver": (True, True, True),
    "admin": (True, True, True),
    "finance": (False, False, False),
    "outsider": (False, False, False),
    "root": (True, True, True),
}
SETTLEMENT = {"verdict": "fail", "seen": "0.1"}


def expected(name, success):
    sees, decides, _ = MATRIX[name]
    return success if decides else 403 if sees else 404


def test_pages_lists_and_searches_show_a_row_only_to_those_it_concerns(office):
    call, approval = office.waiting()
    doubt = office.in_doubt()
    reference = office.reference(doubt)
    event = office.console("root").get(f"/admin/audit/?q={doubt.run_id}").context_data["cl"]
    rows = [
        (f"approvals/{approval}/", approval, 0),
        (f"runs/{call.run_id}/", call.run_id, 0),
        (f"runs/{doubt.run_id}/", reference, 0),
        (f"errors/{reference}/", reference, 2),
        (f"audit/{event.result_list[0].pk}/", doubt.run_id, 2),
    ]
    for name, rights in MATRIX.items():
        browser = office.console(name)
        for path, term, right in rows:
            url, section = f"/admin/{path}", f"/admin/{path.partition('/')[0]}/"
            assert browser.get(url).status_code == (200 if rights[right] else 404), (name, url)
            for listing in (section, f"{section}?q={term}&team=sales"):
                assert (url in browser.get(listing).text) == rights[right], (name, listing)
        home = browser.get("/admin/").text
        assert (approval in home, call.run_id in home, f"errors/{reference}" in home) == (
            rights[1],
            rights[0],
            rights[2],
        ), name


def test_the_api_shows_a_row_only_to_those_it_concerns(office):
    call, approval = office.waiting()
    for name, (sees, _, _) in MATRIX.items():
        api = office.api(name, "api")
        for path, row in (("approvals/", approval), ("runs/", call.run_id)):
            assert api.ids(path) == api.ids(path, team="sales") == ([row] if sees else []), name
            response = api.get(f"{path}{row}/")
            assert response.status_code == (200 if sees else 404), name
            assert sees or response.json() == api.get(f"{path}unknown/").json()


@pytest.mark.parametrize("way", ["console", "api"])
def test_only_another_approver_decides_or_settles_and_only_those_who_see_cancel(office, way):
    def post(name, path, **fields):
        if way == "api":
            return office.api(name).post(path, **fields).status_code
        return office.console(name).post(f"/admin/{path}", fields).status_code

    success = 200 if way == "api" else 302
    for number, name in enumerate(MATRIX):
        sees, decides, _ = MATRIX[name]
        for action, outcome in (("approve", "approved"), ("reject", "rejected")):
            call, approval = office.waiting(f"{action} {name}")
            assert post(name, f"approvals/{approval}/{action}/") == expected(name, success), name
            status = office.mcp.run(call).approvals.get().status
            assert status == (outcome if decides else "pending"), name

        doubt = office.in_doubt(failures=100 + number)
        assert post(name, f"runs/{doubt.run_id}/settle/", **SETTLEMENT) == expected(name, success)
        assert office.mcp.run(doubt).status == ("failed" if decides else "in_doubt"), name

        call, _ = office.waiting(f"cancel {name}")
        assert post(name, f"runs/{call.run_id}/cancel/") == (success if sees else 404), name
        assert office.mcp.run(call).status == ("cancelled" if sees else "waiting"), name


def test_a_superuser_never_decides_or_settles_their_own_run(office):
    office.mcp.user("root", "sales:admin")
    agent = office.mcp.client("root")
    call, approval = office.waiting(agent=agent)
    doubt = office.in_doubt(agent=agent)
    paths = [f"approvals/{approval}/approve/", f"approvals/{approval}/reject/"]
    for path in [*paths, f"runs/{doubt.run_id}/settle/"]:
        assert office.console("root").post(f"/admin/{path}", SETTLEMENT).status_code == 403
        assert office.api("root").post(path, **SETTLEMENT).status_code == 403
    assert "someone else must decide" in office.page("root", f"approvals/{approval}/")
    assert (office.mcp.run(call).status, office.mcp.run(doubt).status) == ("waiting", "in_doubt")


def test_an_approver_of_another_team_gets_the_approval_but_not_the_run(office):
    call, approval = office.checking_out()
    assert office.api("finance").get(f"runs/{call.run_id}/").status_code == 404
    assert office.api("approver").post(f"approvals/{approval}/approve/").status_code == 404
    assert office.api("finance").post(f"approvals/{approval}/approve/").status_code == 200
    assert office.agent.result(call).value == "checked out"


def test_anonymous_visitors_and_keys_without_the_scope_get_nothing(office):
    call, approval = office.waiting()
    reads = ["approvals/", f"approvals/{approval}/", "runs/", f"runs/{call.run_id}/"]
    writes = [f"approvals/{approval}/{action}/" for action in ("approve", "reject")]
    writes += [f"runs/{call.run_id}/{action}/" for action in ("cancel", "settle")]
    visitor, nobody = office.console(), office.api(None)
    agent, reader = office.api("approver", "mcp"), office.api("approver", "api")
    for path in ["", "errors/", "audit/", *reads, *writes]:
        for send in (visitor.get, visitor.post, office.api("root").http.get):
            assert send(f"/admin/{path}")["Location"].startswith("/admin/login/")
    for path in reads:
        assert [api.get(path).status_code for api in (nobody, agent, reader)] == [401, 403, 200]
        assert office.console("root").get(f"/api/v1/{path}").status_code == 401
    for path in writes:
        assert [api.post(path).status_code for api in (nobody, agent, reader)] == [401, 403, 403]
    assert office.mcp.run(call).status == "waiting"


def test_only_a_post_with_its_csrf_token_changes_anything(office):
    call, approval = office.waiting()
    browser = office.console("approver", enforce_csrf_checks=True)
    browser.get(f"/admin/approvals/{approval}/")
    for path in (f"approvals/{approval}/approve/", f"runs/{call.run_id}/cancel/"):
        assert browser.get(f"/admin/{path}").status_code == 405
        assert browser.post(f"/admin/{path}").status_code == 403
    assert office.mcp.run(call).status == "waiting"
    token = {"csrfmiddlewaretoken": browser.cookies["csrftoken"].value}
    assert browser.post(f"/admin/approvals/{approval}/approve/", token).status_code == 302


def test_not_even_a_superuser_edits_rows_or_filters_on_hidden_columns(office):
    call, _ = office.waiting()
    browser = office.console("root")
    for path in ("audit/1/delete/", "audit/add/", f"runs/{call.run_id}/change/", "autocomplete/"):
        assert browser.get(f"/admin/{path}").status_code == 404
    assert browser.post("/admin/audit/", {"action": "delete_selected"}).status_code == 405
    for query in ("sealed__startswith=g", "user__password__startswith=p"):
        assert browser.get(f"/admin/runs/?{query}").status_code == 400
