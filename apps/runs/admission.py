"""Starting a run, or finding the one that this call repeats. Unique constraints decide."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, NamedTuple, NoReturn

from django.conf import settings
from django.db import IntegrityError, transaction
from django.db.models import Count, F

from mcpplatform.apps.access import audit
from mcpplatform.apps.database import encryption, group_commit, statements
from mcpplatform.apps.database.batcher import Batcher, Reader
from mcpplatform.apps.database.connections import DATABASE_AWAY
from mcpplatform.apps.database.fields import storable
from mcpplatform.apps.database.statements import Exists, Statement
from mcpplatform.apps.limits.quotas import Quota
from mcpplatform.apps.runs import originals, selectors, sensitive_keys, transitions, usage
from mcpplatform.apps.runs.models import Entry, IdempotencyKey, Run
from mcpplatform.apps.runs.states import EntryState, KeySource, RunStatus
from mcpplatform.apps.traffic.signals import Health
from mcpplatform.authoring import ToolError
from mcpplatform.backend import Digests, ToolSpec
from mcpplatform.protocol import wire
from mcpplatform.protocol.errors import quote, too_many, unavailable
from mcpplatform.serialization import canonical

# How long an identical call joins a finished run whose caller has not had the outcome. Where
# people were asked, the caller may come back much later.
UNDELIVERED_WINDOW = timedelta(minutes=15)
GUARDED_UNDELIVERED_WINDOW = timedelta(hours=24)
IN_DOUBT_WINDOW = timedelta(hours=24)
# A model that did get the outcome may still repeat itself within the same turn.
REPEAT_WINDOW = timedelta(seconds=60)
# Clients give up after 5 s, some without saying so. Their timer also counts connecting and reading
# the reply, which a busy host or one lost packet stretches to a second and more.
SLOW_CALL = timedelta(seconds=3)
# A delivery is recorded just after the reply, so the next call can arrive ahead of the record.
DELIVERY_LAG = 0.5
DELIVERY_POLL = 0.005
# Bounds what a client that repeats itself without end can add to the audit log.
MAX_AUDITED_DUPLICATES = 100
_MAX_TRIES = 5
_UNLESS_TAKEN = "ON CONFLICT DO NOTHING"
FULL_PAUSE = 30.0
MAX_KEY_SHOWN = 255
# In the audit log: an identical call has started afresh while this run was in doubt.
SUPERSEDED = "run.superseded"
_BY_ARGUMENTS = (KeySource.OPEN_RUN, KeySource.DEDUPE)


def _count_open(user_ids: Sequence[int]) -> list[int]:
    unfinished = Run.objects.filter(user_id__in=user_ids, finished_at=None)
    counts = dict(unfinished.values_list("user_id").annotate(count=Count("*")))
    return [counts.get(user_id, 0) for user_id in user_ids]


_keys = Reader(IdempotencyKey)
_open_runs = Quota(Batcher("quotas", _count_open).ask, lambda: settings.MCP_MAX_RUNS_A_CALLER)


def retry_window(run: Run) -> timedelta:
    """How long a caller who has not had the outcome of `run` is expected back."""
    return GUARDED_UNDELIVERED_WINDOW if _is_guarded(run) else UNDELIVERED_WINDOW


def assign_keys(
    run: Run,
    spec: ToolSpec,
    digests: Digests,
    authors_key: tuple[str, str] | None,
    clients_keys: Mapping[KeySource, str],
    is_under_policy: bool,
) -> list[IdempotencyKey]:
    """The run's keys. It also sets `run.guarded`.

    Each key is for one tool, and all but an author's are for one caller. The author's and the
    client's both hold, so neither can defeat the other.
    """
    if not spec.is_tool:
        return []
    keys: dict[str, IdempotencyKey] = {}

    def add(source: KeySource, space: str, spellings: list[list[object]], **fields: Any) -> None:
        for index, (*owner, identity) in enumerate(spellings):
            slot = hashlib.sha256(wire.encode([*owner, run.name, space, identity])).hexdigest()
            columns = {"listed": run.guarded and index == 0} | fields
            key = statements.new_row(
                IdempotencyKey, slot=slot, run_id=run.id, source=source, **columns
            )
            keys.setdefault(slot, key)

    caller: list[object] = [run.user_id, run.client_id]
    by_arguments = [[*caller, digest] for digest in dict.fromkeys(digests)]
    is_gated = not spec.repeatable and (spec.guarded or is_under_policy)
    run.guarded = bool(is_gated or authors_key or spec.dedupe or clients_keys)
    if authors_key:
        identity, text = authors_key
        # The caller's own too, so that the key holds across a change of `key_scope`.
        owners: list[Any] = [[None, ""], caller] if spec.key_scope == "tool" else [caller]
        spellings: list[list[object]] = [[*owner, identity] for owner in owners]
        add(KeySource.ARGUMENT, "argument", spellings, text=storable(text[:MAX_KEY_SHOWN]))
    if spec.dedupe:
        until = run.created_at + timedelta(seconds=spec.dedupe)
        add(KeySource.DEDUPE, "dedupe", by_arguments, expires_at=until)
    for source, text in clients_keys.items():
        add(source, "client", [[*caller, text]], text=storable(text))
    if keys and not clients_keys:
        # Only so that a retry is joined across a deploy that adds or removes the author's key.
        add(KeySource.OPEN_RUN, "open", by_arguments, expires_at=run.created_at, listed=False)
    elif not keys and (is_gated or spec.joins):
        add(KeySource.OPEN_RUN, "open", by_arguments)
    return sensitive_keys.protect(list(keys.values()), run, spec)


def admit(run: Run, keys: Sequence[IdempotencyKey], digests: Digests) -> IdempotencyKey | None:
    """Store `run` and return None, or return the key by which an earlier run has this call."""
    has_room = _open_runs.take(run.user_id)
    for _ in range(_MAX_TRIES):
        if has_room and _insert(run, keys):
            return None
        repeat = _Repeat(run, digests)
        taken = _taken(keys, repeat)
        if others := {key.slot for key in taken if repeat.contradicts(key)}:
            keys = [key for key in keys if key.slot not in others]
            continue
        holders = [key for key in taken if _holds(key, repeat, key.run.delivered_at)]
        for key in taken:
            if key not in holders:
                _release(key)
        if holders:
            return _join(repeat, keys, holders)
        if not has_room:
            raise too_many(f"{_open_runs.cap():,} unfinished runs for each caller", FULL_PAUSE)
    raise unavailable("Too many identical calls arrived at once.")


def join(run: Run, keys: Sequence[IdempotencyKey], digests: Digests) -> IdempotencyKey | None:
    """Like `admit`, but if no earlier run has this call, `run` is not stored."""
    repeat = _Repeat(run, digests)
    taken = [key for key in _taken(keys, repeat) if not repeat.contradicts(key)]
    holders = [key for key in taken if _holds(key, repeat, key.run.delivered_at)]
    return _join(repeat, keys, holders) if holders else None


class _Repeat(NamedTuple):
    """A call that has found one of its keys taken."""

    run: Run
    digests: Digests

    def has_caller_of(self, earlier: Run) -> bool:
        return (earlier.user_id, earlier.client_id) == (self.run.user_id, self.run.client_id)

    def contradicts(self, key: IdempotencyKey) -> bool:
        """Whether it spells out a default that the key's run, before a deploy, did not have."""
        if key.source not in _BY_ARGUMENTS or key.run.fingerprint == self.run.fingerprint:
            return False
        if self.digests.meant == self.digests.sent:
            return False
        (given, mine), theirs = self.run.load_arguments(), key.run.load_arguments()[1]
        return any(mine[n] != theirs[n] for n in given.keys() & mine.keys() & theirs.keys())

    def has_arguments_of(self, key: IdempotencyKey) -> bool:
        if key.source in _BY_ARGUMENTS or key.run.digest in self.digests:
            return True
        if key.run.sensitive and key.run.digest in map(originals.keyed, self.digests):
            return True
        with suppress(encryption.Undecryptable):
            return canonical.is_same(key.run.load_arguments()[1], self.run.load_arguments()[1])
        return False


def count_duplicate(run: Run, how: str) -> None:
    Run.objects.filter(pk=run.pk).update(duplicates=F("duplicates") + 1)
    usage.count(run, Health.DUPLICATE_PREVENTED)
    if run.duplicates < MAX_AUDITED_DUPLICATES:
        audit.record("run.repeated", run.id, by=run.user.username, team=run.team, how=str(how))


def _insert(run: Run, keys: Sequence[IdempotencyKey]) -> bool:
    try:
        return group_commit.commit(_insertion(run, keys))
    except IntegrityError:
        if keys:
            return False
        raise
    except DATABASE_AWAY:
        with suppress(*DATABASE_AWAY):
            if selectors.load(run.id):  # Only the acknowledgement was lost.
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


def _taken(keys: Sequence[IdempotencyKey], repeat: _Repeat) -> list[IdempotencyKey]:
    """The stored keys, read again for a moment if a delivery on its way would release one."""
    arrival, deadline = repeat.run.created_at, time.monotonic() + DELIVERY_LAG

    def hinges_on_delivery(key: IdempotencyKey) -> bool:
        ended_at = key.run.finished_at
        if ended_at is None or ended_at > arrival or key.run.delivered_at:
            return False
        return _holds(key, repeat, None) and not _holds(key, repeat, arrival)

    while True:
        taken = _load([key.slot for key in keys])
        if time.monotonic() > deadline or not any(map(hinges_on_delivery, taken)):
            return taken
        time.sleep(max(DELIVERY_POLL, (time.monotonic() - deadline + DELIVERY_LAG) / 2))


def _load(slots: list[str]) -> list[IdempotencyKey]:
    """With their runs, oldest first. Repeats come in crowds, so they share their queries."""
    found = [key for key in _keys.get_many(slots) if key] if slots else []
    runs = selectors.load_many([key.run_id for key in found]) if found else {}
    found = [key for key in found if key.run_id in runs]  # Or it has just been purged.
    for key in found:
        key.run = runs[key.run_id]
    return sorted(found, key=lambda key: (key.run_id, not key.listed))


def _holds(key: IdempotencyKey, repeat: _Repeat, delivered_at: datetime | None) -> bool:
    """Whether the key's run still stands for this call. The one place that has these rules."""
    run, now = key.run, repeat.run.created_at  # However long the call has waited since it arrived.
    if run.finished_at is None:
        if run.status == RunStatus.IN_DOUBT and not _is_guarded(run):
            return now < run.updated_at + IN_DOUBT_WINDOW
        return True
    if key.source == KeySource.DEDUPE:
        assert key.expires_at
        # A run can outlast its window, waiting for an approver, say. Its caller must still find it.
        is_unseen = delivered_at is None and run.finished_at > key.expires_at
        overrun = run.finished_at - run.created_at if is_unseen else timedelta()
        if run.took_effect and now < key.expires_at + overrun:
            return True
    elif key.source != KeySource.OPEN_RUN and (
        run.took_effect or run.status == RunStatus.COMPLETED
    ):
        return True
    if not (repeat.has_caller_of(run) and repeat.has_arguments_of(key)):
        return False
    if delivered_at is None or now < delivered_at:
        return (run.started or run.detached) and now < run.finished_at + retry_window(run)
    if _is_guarded(run) and not (run.took_effect or run.status == RunStatus.COMPLETED):
        return now < delivered_at + REPEAT_WINDOW and _was_rejected(run)
    if run.took_effect and run.due_at and now < run.due_at:  # Half done, and can still go on.
        return True
    if _is_guarded(run) and run.took_effect and not key.expires_at:
        return now < delivered_at + REPEAT_WINDOW
    if _is_guarded(run) and run.round and not run.took_effect:  # A person took the time.
        return False
    if run.broke_off or (run.started and run.finished_at - run.created_at >= SLOW_CALL):
        return now < delivered_at + REPEAT_WINDOW
    was_answered_late = run.started and delivered_at - run.created_at >= SLOW_CALL
    return was_answered_late and now < run.finished_at + REPEAT_WINDOW


def _is_guarded(run: Run) -> bool:
    return run.guarded or run.round > 0


def _was_rejected(run: Run) -> bool:
    """Whether an approver said no to it, or to a tool that it called. A retry gets that answer."""
    run_ids = [run.id] if run.status == RunStatus.FAILED else []
    while run_ids:
        if Entry.objects.filter(run__in=run_ids, state=EntryState.REJECTED).exists():
            return True
        run_ids = list(Run.objects.filter(parent__in=run_ids).values_list("id", flat=True))
    return False


def _release(key: IdempotencyKey) -> None:
    run = key.run
    rows = IdempotencyKey.objects.filter(run=run)
    if run.took_effect or run.status == RunStatus.COMPLETED:
        rows = rows.filter(source=key.source)
    if run.status not in (RunStatus.FAILED, RunStatus.IN_DOUBT):
        rows.delete()
        return
    with transitions.locked(run.id) as stored:  # A person may be setting it going again.
        if stored.status == run.status and rows.delete()[0] and not run.finished:
            audit.record(SUPERSEDED, run.id, by=None, team=run.team)


def _join(
    repeat: _Repeat, keys: Sequence[IdempotencyKey], holders: list[IdempotencyKey]
) -> IdempotencyKey:
    own = [key for key in holders if repeat.has_caller_of(key.run)]
    # Two callers may each have used an author's key at a time when it held for one caller only.
    had_it = any(key.source == KeySource.ARGUMENT for key in own)
    for key in own if had_it else holders:
        if key not in own:
            _refuse(key, "by another caller", "Tell the user: it may already have been done.")
        if not repeat.has_arguments_of(key):
            _refuse(key, "with other arguments", "Repeat the first arguments, or use a new key.")
    first = own[0]
    with transaction.atomic():
        transitions.limit_lock()
        count_duplicate(first.run, first.source)
        replayed = IdempotencyKey.objects.filter(slot=first.slot)
        replayed.update(replays=F("replays") + 1, listed=True)
        # A retry that brings only this call's other key must find the same run.
        for key in keys:
            if key not in holders:
                key.run = first.run
                group_commit.commit([statements.insert(key, on_conflict=_UNLESS_TAKEN)])
    return first


def _refuse(key: IdempotencyKey, how: str, advice: str) -> NoReturn:
    IdempotencyKey.objects.filter(slot=key.slot).update(conflicts=F("conflicts") + 1, listed=True)
    raise ToolError(
        f"The idempotency key {quote(key.text)} was already used {how}, so this call was not "
        f"run. {advice}"
    )
