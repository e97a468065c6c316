"""This version migrates the database of every release, and finishes what was left in it.

A failure here after a change of a model or of a stored format calls for a migration. The file of a
version that has been released is never written again.
"""

import json

import pytest

from tests.support.seeding import shell
from tests.support.site import RUN, YES, accept, text
from tests.support.wire import messages
from tests.upgrade.kit import KEYED, PAID, RELEASES, UNCONFIRMED, Shop

# Past the timer and the lease, and within the life of a requestState.
DOWNTIME = 400


@pytest.fixture(scope="module", params=sorted(path.name for path in RELEASES.glob("*.jsonl")))
def shop(request, new_database_url):
    head, *rows = map(json.loads, (RELEASES / request.param).read_text().splitlines())
    with Shop(new_database_url()) as shop:
        stored = json.dumps({"migrations": head["migrations"], "rows": rows})
        shell(shop, "from tests.upgrade import rows; rows.restore()", input=stored)
        shop.migrate()
        shop.ledger.open("reindex")
        shop.held = head["held"]
        shop.open(head["keys"], RESUME_AT=str(head["at"] + DOWNTIME))
        with shop.ann:
            yield shop
        assert "Traceback" not in shop.logs()


def test_a_finished_run_answers_its_key_and_does_not_pay_again(shop):
    again = shop.ann.call("shop_pay", PAID, _meta=KEYED)
    assert text(again) == "Paid 10.00 with first-card."
    assert again["result"]["_meta"][RUN] == shop.held["finished"]
    assert shop.ledger.count("paid 10.00") == 0


def test_a_confirmation_asked_before_pays_once_with_its_secret(shop):
    answer = {"requestState": shop.held["request_state"], "inputResponses": {"confirm": YES}}
    for _ in range(2):
        paid = shop.ann.call("shop_pay", UNCONFIRMED, **answer)
        assert text(paid) == "Paid 20.00 with second-card."
    assert shop.ledger.count("paid 20.00") == 1


def test_a_workspace_keeps_its_state_and_its_secret(shop):
    added = shop.ann.result("shop_add", cart=shop.held["cart"], item="milk")
    assert added["structuredContent"]["result"] == ["voucher-code", "tea", "milk"]


def test_a_workflow_takes_its_answer_and_repeats_no_step(shop):
    run = shop.held["asking"]
    shop.ann.update(run, delivery=accept(address="Lima"))
    shop.approve(run, "fay")
    shop.approve(run, "gus")
    assert text(shop.ann.until(run)) == "9.90 to Lima under quote-token."
    assert (shop.ledger.count("quoted"), shop.ledger.count("shipped to Lima")) == (0, 1)


def test_an_earlier_vote_counts_towards_the_quorum(shop):
    shop.approve(shop.held["half_approved"], "gus")
    assert text(shop.ann.until(shop.held["half_approved"])) == "9.90 to Oslo under quote-token."
    assert (shop.ledger.count("quoted"), shop.ledger.count("shipped to Oslo")) == (0, 1)


def test_a_run_in_doubt_stays_so_until_it_is_settled(shop):
    run = shop.held["in_doubt"]
    assert shop.ann.get(run)["statusMessage"].startswith("In doubt")
    shop.post("fay", f"/api/v1/runs/{run}/settle/", {"verdict": "happened", "result": "Wired."})
    assert text(shop.ann.until(run)) == "Wired."
    assert shop.ledger.count("wired") == 0


def test_an_old_clients_session_goes_on(shop):
    listed = shop.old_request("tools/list", {}, **{"Mcp-Session-Id": shop.held["session"]})
    assert "shop_pay" in [tool["name"] for tool in messages(listed)[-1]["result"]["tools"]]


def test_a_timer_that_came_due_meanwhile_fires(shop):
    assert text(shop.ann.until(shop.held["sleeping"])) == "Reminded."
    assert shop.ledger.count("reminded") == 1


def test_a_run_whose_process_was_killed_is_taken_up(shop):
    assert text(shop.ann.until(shop.held["running"])) == "Reindexed."
