"""What clients were told, and what the database says, against what really happened."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.soak.callers import IN_DOUBT, Job
from tests.support.site import Site


@dataclass
class Verdict:
    statuses: Counter[str] = field(default_factory=Counter)
    effects: int = 0
    repeated_safely: int = 0
    duplicated: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)


def judge(site: Site, jobs: Sequence[Job]) -> Verdict:
    verdict = Verdict()
    effects = _effects(site, verdict)
    verdict.effects = effects.total()
    verdict.duplicated = [f"{mark} happened {n} times" for mark, n in effects.items() if n > 1]
    runs = defaultdict(list)
    for arguments, *run in site.sql("SELECT arguments, status, id, note, result FROM mcp_runs_run"):
        runs[json.loads(arguments)["tag"]].append(run)
        verdict.statuses[run[0]] += 1
    for job in jobs:
        statuses = [run[0] for run in runs[job.tag]]
        story = f"{job.tag} ({job.tool}) was told {job.told!r}, and has the runs {runs[job.tag]}"
        if job.told is None or not statuses or {*statuses} & {"queued", "running", "waiting"}:
            verdict.lost.append(story)
        elif not _is_consistent(job, statuses, effects):
            verdict.wrong.append(story)
    return verdict


def _effects(site: Site, verdict: Verdict) -> Counter[str]:
    """The far side of an idempotent step takes one effect for each key that it sees."""
    effects = Counter(dict(site.sql("SELECT tag, times FROM booked")))
    seen = set()
    for entry in site.ledger.entries():
        if "key" in entry and (entry["tag"], entry["key"]) in seen:
            verdict.repeated_safely += 1
        else:
            effects[entry["tag"]] += 1
            seen.add((entry["tag"], entry.get("key")))
    return effects


def _is_consistent(job: Job, statuses: list[str], effects: Counter[str]) -> bool:
    missing = {step for step in job.steps if not effects[f"{job.tag}/{step}"]}
    if statuses == ["completed"]:
        # A step that finishes late settles a doubt of which the client has already heard.
        return not missing and job.told in (job.tag, IN_DOUBT)
    doubtable = "once" in job.steps and missing <= {"once"}
    return statuses == ["in_doubt"] and job.told == IN_DOUBT and doubtable
