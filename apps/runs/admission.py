"""Starting a run, or finding the one that this call repeats. Unique constraints decide."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from django.conf import settings
from django.db import IntegrityError, transaction
from django.db.models import Count, F

from apps.access import audit
from apps.authoring import ToolError
from apps.limits.quotas import Quota
from apps.protocol.errors import quote, too_many, unavailable
from apps.runs import lookup, transitions, usage
from apps.runs.models import IdempotencyKey, Run
from apps.runs.states import KeySource
from apps.runtime import clock, commits, statements
from apps.runtime.batching import Batcher
from apps.runtime.connections import DATABASE_AWAY
from apps.runtime.statements import Exists, Statement
from apps.traffic.signals import Health

# A model that never got the answer is likely to ask again, even much later.
UNDELIVERED_WINDOW = timedelta(hours=24)
# One that did get it may still repeat itself within the same turn.
REPEAT_WINDOW = timedelta(seconds=60)
# Bounds what a client that repeats itself without end can add to the audit log.
MAX_AUDITED_DUPLICATES = 100
_MAX_TRIES = 5
_UNLESS_TAKEN = "ON CONFLICT DO NOTHING"
FULL_PAUSE = 30.0


def _count_open(user_ids: Sequence[int]) -> list[int]:
    unfinished = Run.objects.filter(user_id__in=user_ids, finished_at=None)
    counts = dict(unfinished.values_list("user_id").annotate(count=Count("*")))
    return [counts.get(user_id, 0) for user_id in user_ids]


_open_runs = Quota(Batcher("quotas", _count_open).ask, lambda: settings.MCP_MAX_RUNS_A_CALLER)


class KeyConflict(ToolError):
    def __init__(self, key: IdempotencyKey) -> None:
        super().__init__(
            f"The idempotency key {quote(key.text)} was already used with other arguments, so "
            "this call was not run. Repeat the first arguments, or use a new key."
        )


def admit(run: Run, keys: Sequence[IdempotencyKey]) -> IdempotencyKey | None:
    """Store `run` and return None, or return the key by which an earlier run has this call."""
    has_room = _open_runs.take(run.user_id)
    for _ in range(_MAX_TRIES):
        if has_room and _insert(run, keys):
            return None
        slots = IdempotencyKey.objects.filter(slot__in=[key.slot for key in keys])
        taken = list(slots.select_related("run").order_by("run_id"))
        holders = [key for key in taken if _holds(key)]
        for key in taken:
            if key not in holders:
                IdempotencyKey.objects.filter(slot=key.slot, run=key.run).delete()
        if holders:
            return _join(run, keys, holders)
        if not has_room:
            raise too_many(f"{_open_runs.cap():,} unfinished runs for each caller", FULL_PAUSE)
    raise unavailable("Too many identical calls arrived at once.")


def count_duplicate(run: Run, how: str) -> None:
    Run.objects.filter(pk=run.pk).update(duplicates=F("duplicates") + 1)
    usage.count(run, Health.DUPLICATE_PREVENTED)
    if run.duplicates < MAX_AUDITED_DUPLICATES:
        audit.record("run.repeated", run.id, by=run.user.username, team=run.team, how=str(how))


def _insert(run: Run, keys: Sequence[IdempotencyKey]) -> bool:
    try:
        return commits.commit(_insertion(run, keys))
    except IntegrityError:
        if keys:
            return False
        raise
    except DATABASE_AWAY:
        with suppress(*DATABASE_AWAY):
            if lookup.load(run.id):  # Only the acknowledgement was lost.
                return True
        raise


def _insertion(run: Run, keys: Sequence[IdempotencyKey]) -> list[Statement]:
    if not keys:
        return [statements.insert(run)]
    first, *others = keys
    won = Exists(IdempotencyKey, {"slot": first.slot, "run_id": run.id})
    # The last row decides the verdict, so it is the run: a rival in the group has the same keys.
    rest = [statements.insert(row, only_if=won) for row in (*others, run)]
    return [statements.insert(first, on_conflict=_UNLESS_TAKEN), *rest]


def _holds(key: IdempotencyKey) -> bool:
    run, now = key.run, clock.now()
    if run.finished_at is None:
        return True
    if key.source == KeySource.DEDUPE:
        assert key.expires_at
        # A run can outlast its window, waiting for an approver, say. Its caller must still find it.
        unseen = run.delivered_at is None and run.finished_at > key.expires_at
        overrun = run.finished_at - run.created_at if unseen else timedelta()
        return run.took_effect and now < key.expires_at + overrun
    if key.source != KeySource.OPEN_RUN:
        return run.started
    if run.delivered_at is None:
        return (run.started or run.detached) and now < run.finished_at + UNDELIVERED_WINDOW
    if key.expires_at and not run.round:  # Nobody agreed to it, so the next is a call of its own.
        return False
    return run.took_effect and now < run.delivered_at + REPEAT_WINDOW


def _join(
    repeat: Run, keys: Sequence[IdempotencyKey], holders: list[IdempotencyKey]
) -> IdempotencyKey:
    for key in holders:
        if key.run.digest != repeat.digest:
            IdempotencyKey.objects.filter(slot=key.slot).update(conflicts=F("conflicts") + 1)
            raise KeyConflict(key)
    first = holders[0]
    with transaction.atomic():
        transitions.limit_lock()
        count_duplicate(first.run, first.source)
        IdempotencyKey.objects.filter(slot=first.slot).update(replays=F("replays") + 1)
        # A retry that brings only this call's other key must find the same run.
        for key in keys:
            if key not in holders:
                key.run = first.run
                commits.commit([statements.insert(key, on_conflict=_UNLESS_TAKEN)])
    return first
