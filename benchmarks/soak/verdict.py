"""What really happened, from the ledger, against what was asked for, approved and told.

The platform's own records can add a finding, but never excuse one.
"""

import asyncio
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from benchmarks.soak.approver import REASON, Decision
from benchmarks.soak.callers import IN_DOUBT, TOOLS, Job
from tests.support.site import Site
from tests.support.wire import Json

UNFINISHED = {"queued", "running", "waiting"}
# A run whose child is in doubt waits for the same verdict.
STATUS = (
    "CASE awaiting WHEN 'verdict' THEN 'in_doubt' "
    "WHEN 'person' THEN CASE right(name, 6) WHEN 'poison' THEN 'parked' ELSE status END "
    "ELSE status END"
)
FLAGGED = "a person must check: 'undo/once'."
# Seconds without progress, after which what is left is stuck. It outlasts a lease and a back-off.
STALL = 120.0
LOOK_INTERVAL = 1.0


@dataclass
class Verdict:
    statuses: Counter[str] = field(default_factory=Counter)
    effects: int = 0
    approved: int = 0
    rejected: int = 0
    undone: int = 0
    flagged: int = 0
    repeated_safely: int = 0
    duplicated: list[str] = field(default_factory=list)
    unapproved: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)


def standing(site: Site, jobs: Sequence[Job]) -> tuple[bool, int]:
    """Whether all is over, and a count of progress. A run that only goes round adds none."""
    [(unfinished, ended, decided)] = site.sql(
        f"SELECT count(*) FILTER (WHERE {STATUS} IN ('queued', 'running', 'waiting')), "
        "count(finished_at), "
        "(SELECT count(DISTINCT run_id) FROM mcp_approvals_approvalrequest "
        "WHERE status <> 'pending') FROM mcp_runs_run"
    )
    told = sum(job.told is not None for job in jobs)
    # A caller that starts run after run must not pass for progress.
    return not unfinished and told == len(jobs), told + min(ended + decided, 2 * len(jobs))


async def until_settled(look: Callable[[], tuple[bool, int]], stall: float = STALL) -> None:
    """Wait for as long as there is progress, so that a run which waits its turn is not lost."""
    best, deadline = -1, inf
    while True:
        is_over, progress = await asyncio.to_thread(look)
        if is_over or (progress <= best and time.monotonic() > deadline):
            return
        if progress > best:
            best, deadline = progress, time.monotonic() + stall
        await asyncio.sleep(min(LOOK_INTERVAL, stall))


def judge(site: Site, jobs: Sequence[Job], decisions: Mapping[str, list[Decision]]) -> Verdict:
    verdict = Verdict()
    effects = _effects(site, verdict)
    verdict.effects = sum(map(len, effects.values()))
    runs = defaultdict(list)
    for arguments, *run in site.sql(
        f"SELECT arguments, {STATUS}, id, note, result FROM mcp_runs_run"
    ):
        runs[json.loads(arguments)["tag"]].append(run)
        verdict.statuses[run[0]] += 1
    for job in jobs:
        tool = TOOLS[job.tool]
        done = {step: effects[f"{job.tag}/{step}"] for step in (*tool.steps, *tool.undos)}
        decided = decisions.get(job.tag, [])
        rejected = any(not decision.approved for decision in decided)
        verdict.rejected += rejected
        verdict.approved += bool(decided) and not rejected
        statuses = [run[0] for run in runs[job.tag]]
        story = (
            f"{job.tag} ({job.tool}, {'no key' if job.keyless else 'key'}) was told {job.told!r}, "
            f"and has the runs {runs[job.tag]}"
        )
        repeated = [f"{step} {len(each)} times" for step, each in done.items() if len(each) > 1]
        verdict.duplicated += [f"{what}: {story}" for what in repeated]
        unapproved = [each for each in done.get("once", []) if not _is_allowed(each, job, decided)]
        verdict.unapproved += [f"{effect}: {story}" for effect in unapproved]
        due = {*tool.steps, *(tool.undos if tool.fails else ())}
        missing = set() if rejected else {step for step in due if not done[step]}
        is_undone = any(done[step] for step in tool.undos)
        is_flagged = FLAGGED in str(job.told)
        verdict.undone += is_undone
        verdict.flagged += is_flagged
        # An at-most-once step that was cut short is left to a person, and the caller must know.
        excused = _at_most_once(job) if job.told == IN_DOUBT else set()
        excused |= {"undo/once"} if is_flagged else set()
        if job.told is None or missing - excused or not statuses or UNFINISHED & {*statuses}:
            verdict.lost.append(story)
        elif is_undone and not tool.fails:
            verdict.wrong.append(f"undone for no cause: {story}")
        elif not (repeated or unapproved or _is_consistent(job, statuses, missing, rejected)):
            verdict.wrong.append(story)
    return verdict


def _effects(site: Site, verdict: Verdict) -> dict[str, list[Json]]:
    """By mark. The far side of an idempotent step takes one effect for each key that it sees."""
    effects: dict[str, list[Json]] = defaultdict(list)
    for mark, times in site.sql("SELECT tag, times FROM booked"):
        effects[mark] = [{"tag": mark}] * times
    for entry in site.ledger.entries():
        earlier = effects[entry["tag"]]
        if "key" in entry and any(each["key"] == entry["key"] for each in earlier):
            verdict.repeated_safely += 1
        else:
            earlier.append(entry)
    return effects


def _is_allowed(effect: Json, job: Job, decided: list[Decision]) -> bool:
    """Whether the effect had the approval that it needed, with every argument that it used."""
    gated = TOOLS[job.tool].approval_in
    if not gated:
        return True
    if decided:
        return any(
            approved and at <= effect["at"] and effect["arguments"].items() <= seen.items()
            for approved, seen, at in decided
        )
    # Only a version without the gate may both accept the call and run it.
    first_ungated = min((at for to, at in job.first_sent.items() if to not in gated), default=inf)
    return effect["version"] not in gated and first_ungated <= effect["at"]


def _is_consistent(job: Job, statuses: list[str], missing: set[str], rejected: bool) -> bool:
    tool = TOOLS[job.tool]
    if rejected:
        return len(statuses) == tool.runs and REASON in str(job.told)
    if tool.fails:
        return statuses == ["failed"] and str(job.told).startswith(job.tag)
    if statuses == ["completed"] * tool.runs:
        # A step that finishes late settles a doubt of which the client has already heard.
        return not missing and job.told in (job.tag, IN_DOUBT)
    is_in_doubt = statuses == ["in_doubt"] * tool.runs and job.told == IN_DOUBT
    return is_in_doubt and bool(_at_most_once(job))


def _at_most_once(job: Job) -> set[str]:
    return {step for step in TOOLS[job.tool].steps if step.endswith("once")}
