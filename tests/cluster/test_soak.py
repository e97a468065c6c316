"""The soak is only worth its verdict if that notices what went wrong."""

import json
from types import SimpleNamespace

import pytest

from benchmarks.soak import faults
from benchmarks.soak.callers import IN_DOUBT
from benchmarks.soak.verdict import judge
from tests.support.ledger import Ledger

pytestmark = pytest.mark.once


@pytest.mark.parametrize(
    ("status", "told", "effects", "finding"),
    [
        ("completed", "job", 1, None),
        ("in_doubt", IN_DOUBT, 0, None),
        ("completed", "job", 2, "duplicated"),
        ("completed", "job", 0, "wrong"),
        ("failed", "an error", 0, "wrong"),
        ("queued", None, 0, "lost"),
        (None, "job", 1, "lost"),
    ],
)
def test_the_verdict_names_what_went_wrong(tmp_path, status, told, effects, finding):
    runs = [(json.dumps({"tag": "job"}), status)] if status else []
    site = SimpleNamespace(ledger=Ledger(tmp_path), sql=lambda q: [] if "booked" in q else runs)
    for _ in range(effects):
        site.ledger.add("job/once")
    verdict = judge(site, [SimpleNamespace(tag="job", tool="once", steps=["once"], told=told)])
    found = [name for name in ("duplicated", "lost", "wrong") if getattr(verdict, name)]
    assert found == ([finding] if finding else [])


def test_a_seed_fixes_the_faults_and_a_short_plan_has_every_kind():
    plan = faults.plan(len(faults.FAULTS), seed=7)
    assert plan == faults.plan(len(faults.FAULTS), seed=7)
    assert {fault.name for fault in plan} == set(faults.FAULTS)
