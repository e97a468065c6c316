"""A short soak, and its verdict, which is only worth having if it notices what went wrong."""

import asyncio
import json
import re
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import httpx
import pytest

from benchmarks.soak import faults
from benchmarks.soak.approver import REASON, Approver, Decision
from benchmarks.soak.callers import IN_DOUBT, TOOLS
from benchmarks.soak.verdict import FLAGGED, judge, until_settled
from tests.support.deployment import CHECKOUT, clean_environment
from tests.support.ledger import Ledger

pytestmark = pytest.mark.once

FINDINGS = ("duplicated", "unapproved", "lost", "wrong")
NOW = time.time()
BEFORE, AFTER = NOW - 86_400, NOW + 86_400
SEEN = {"tag": "job"}


def findings(folder, *, tool="once", status="completed", told="job", sent=None, decided=()):
    runs = [(json.dumps(SEEN), each) for each in (status or "").split()]
    site = SimpleNamespace(ledger=Ledger(folder), sql=lambda q: [] if "booked" in q else runs)
    job = SimpleNamespace(tag="job", tool=tool, told=told, keyless=True, first_sent=sent or {})
    verdict = judge(site, [job], {"job": list(decided)})
    return [name for name in FINDINGS if getattr(verdict, name)]


@pytest.mark.parametrize(
    ("status", "told", "effects", "found"),
    [
        ("completed", "job", 1, []),
        ("in_doubt", IN_DOUBT, 0, []),
        ("completed", "job", 2, ["duplicated"]),
        ("completed", "job", 0, ["lost"]),
        ("failed", "an error", 0, ["lost"]),
        ("in_doubt", "job", 0, ["lost"]),
        ("queued", None, 0, ["lost"]),
        (None, "job", 1, ["lost"]),
        ("failed", "an error", 1, ["wrong"]),
        ("completed", IN_DOUBT, 0, ["wrong"]),
    ],
)
def test_the_verdict_names_what_went_wrong(tmp_path, status, told, effects, found):
    for _ in range(effects):
        Ledger(tmp_path).add("job/once")
    assert findings(tmp_path, status=status, told=told) == found


@pytest.mark.parametrize(
    ("sent", "ran_in", "used", "decided", "found"),
    [
        ({"1": BEFORE}, "1", SEEN, [], []),
        ({"2": BEFORE}, "1", SEEN, [Decision(True, SEEN, BEFORE)], []),
        ({"2": BEFORE}, "1", SEEN, [], ["unapproved"]),
        ({"2": BEFORE, "1": AFTER}, "1", SEEN, [], ["unapproved"]),
        ({"1": BEFORE}, "2", SEEN, [], ["unapproved"]),
        ({"2": BEFORE}, "2", SEEN, [Decision(True, SEEN, AFTER)], ["unapproved"]),
        ({"1": BEFORE}, "1", SEEN, [Decision(False, SEEN, BEFORE)], ["unapproved"]),
        ({"1": BEFORE}, "2", SEEN | {"more": 1}, [Decision(True, SEEN, BEFORE)], ["unapproved"]),
    ],
)
def test_an_effect_needs_an_earlier_approval_of_its_arguments_once_version_2_has_the_call(
    tmp_path, sent, ran_in, used, decided, found
):
    Ledger(tmp_path).add("job/once", version=ran_in, arguments=used)
    assert findings(tmp_path, tool="newly_gated", sent=sent, decided=decided) == found


@pytest.mark.parametrize(("told", "found"), [(f"Rejected: {REASON}", []), ("job", ["wrong"])])
def test_a_rejected_call_is_not_lost_but_its_caller_must_be_told(tmp_path, told, found):
    decided = [Decision(False, SEEN, BEFORE)]
    assert findings(tmp_path, tool="newly_gated", told=told, decided=decided) == found


MAPPED, UNDONE = TOOLS["mapping"].steps, ("atomic", "undo/atomic", "undo/idempotent")


@pytest.mark.parametrize(
    ("tool", "marks", "status", "told", "found"),
    [
        ("mapping", MAPPED, "completed", "job", []),
        ("mapping", MAPPED[:-1], "in_doubt", IN_DOUBT, []),
        ("mapping", MAPPED[:-1], "completed", "job", ["lost"]),
        ("mapping", [*MAPPED, "1/once"], "completed", "job", ["duplicated"]),
        ("undone", [*UNDONE, "undo/once"], "failed", "job", []),
        ("undone", UNDONE, "failed", f"job {FLAGGED}", []),
        ("undone", UNDONE, "failed", "job", ["lost"]),
        ("undone", [*UNDONE, "undo/once", "undo/once"], "failed", "job", ["duplicated"]),
        ("undoable", ["atomic"], "completed", "job", []),
        ("undoable", UNDONE, "completed", "job", ["wrong"]),
        ("calling", [], "in_doubt in_doubt", IN_DOUBT, []),
        ("calling", [], "in_doubt in_doubt in_doubt", IN_DOUBT, ["wrong"]),
        ("calling", [], "failed waiting", "an error", ["lost"]),
    ],
)
def test_the_verdict_counts_items_undo_steps_and_children(
    tmp_path, tool, marks, status, told, found
):
    for mark in marks:
        Ledger(tmp_path).add(f"job/{mark}")
    assert findings(tmp_path, tool=tool, status=status, told=told) == found


def test_a_run_that_took_the_rival_event_is_noticed(tmp_path):
    Ledger(tmp_path).add("job/idempotent", key="k")
    Ledger(tmp_path).add("job-rival/once")
    assert findings(tmp_path, tool="webhook", told="job-rival") == ["lost"]


def test_the_verdict_waits_for_as_long_as_there_is_progress_and_no_longer():
    slow = iter([*((False, count) for count in range(20)), (True, 20)])
    asyncio.run(until_settled(partial(next, slow), stall=0.005))
    assert next(slow, None) is None
    stuck = iter([(False, 1), (False, 2)] * 50)
    asyncio.run(until_settled(partial(next, stuck), stall=0.005))
    assert next(stuck, None) is not None


def test_the_approver_goes_oldest_first_and_past_requests_that_it_cannot_decide(monkeypatch):
    tried = []

    def serve(request):
        if request.method == "POST":
            tried.append(int(request.url.path.split("/")[-3]))
            if len(tried) == 6:
                raise asyncio.CancelledError
            return httpx.Response(503)
        assert request.url.params["order"] == "oldest"
        start = int(request.url.params.get("cursor", 0))
        rows = [{"id": n, "arguments": {"tag": f"job-{n}"}} for n in (start, start + 1)]
        more = str(request.url.copy_set_param("cursor", start + 2))
        return httpx.Response(200, json={"results": rows, "next": more})

    client = partial(httpx.AsyncClient, transport=httpx.MockTransport(serve))
    monkeypatch.setattr(httpx, "AsyncClient", client)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(Approver([1], "key", seed=1).run())
    assert tried == list(range(6))


@pytest.mark.usefixtures("postgres", "redis")
def test_keyless_retries_halfway_through_a_deploy_act_once_and_with_permission():
    command = [sys.executable, "-m", "benchmarks.soak", "--runs", "160", "--faults", "0"]
    done = subprocess.run(
        command, cwd=CHECKOUT, env=clean_environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for exercised in (
        "requests timed out",
        "calls had no key",
        "calls were to the runner",
        "calls approved",
        "orders answered",
        "runs undone",
    ):
        assert re.search(rf" [1-9]\d* {exercised}", done.stdout), done.stdout


def test_a_seed_fixes_the_faults_and_a_short_plan_has_every_kind():
    plan = faults.plan(len(faults.FAULTS), seed=7)
    assert plan == faults.plan(len(faults.FAULTS), seed=7)
    assert {fault.name for fault in plan} == set(faults.FAULTS)
