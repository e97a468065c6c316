"""The right to execute a run. Every write names the epoch, which fences out a former holder."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

from django.db import connections, transaction

from mcpplatform.apps.database import clock, group_commit, statements
from mcpplatform.apps.database.connections import DATABASE_AWAY, drop_if_dead, in_transaction
from mcpplatform.apps.database.statements import Exists, Statement
from mcpplatform.apps.runs import argument_index, transitions
from mcpplatform.apps.runs.models import Entry, Run
from mcpplatform.apps.runs.states import RunStatus

HEARTBEAT = timedelta(seconds=5)
# Outlasts two missed beats, so that a short database stall starts no second worker.
LEASE = 3 * HEARTBEAT
# A step's outcome exists only in this process's memory, so recording it is worth a long wait.
WRITE_TIMEOUT = timedelta(minutes=30)
WRITE_PAUSE = 0.5
# Seconds by which a run's `updated_at` may lag behind its journal.
STAMP_INTERVAL = 0.5

_FLAGS = ("started", "took_effect")
_REPLACE = statements.replacing(Entry, "run_id", "position")

logger = logging.getLogger("mcpplatform.runs")


class LeaseLost(BaseException):
    """The run has moved on without this process."""


class Lease:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.epoch = run.epoch
        self.renewed_at = time.monotonic()
        self.wanted = True
        # A step that has ended and is not committed yet. If the lease is lost, it counts as late.
        self.unsaved: list[Entry] = []
        # The flags that it has set on the run, and until when that is all there is to say.
        self._flags: dict[str, Any] = {}
        self._stamp_at = 0.0

    def give_up(self) -> None:
        """Stop renewing it. If its release could not be stored, it will lapse."""
        self.wanted = False

    def write(self, entries: Sequence[Entry] = (), **changes: Any) -> None:
        """Commit journal entries and changes to the run, or neither if the lease is lost."""
        mine = {"id": self.run.id, "epoch": self.epoch, "status": RunStatus.RUNNING}
        held = Exists(Run, mine)
        # A step has ended or a wait has begun. Merely being put off, as for memory, is neither.
        if self.run.crashes and any(e.finished_at or "status" in changes for e in entries):
            changes.setdefault("crashes", 0)
        if is_sensitive := self.run.sensitive:
            entries = [entry.masked(self.run) for entry in entries]
        latest = {entry.position: entry for entry in entries}.values()
        rows = [statements.insert(entry, only_if=held, on_conflict=_REPLACE) for entry in latest]
        moment = time.monotonic()
        # Most steps change nothing in the run, whose row is the costlier one to write.
        is_same = rows and moment < self._stamp_at and changes.items() <= self._flags.items()

        def batch() -> list[Statement]:
            if "arguments" in changes:
                argument_index.forget([self.run.id])
            # Stamped for each try, since the time for which repeats join counts from the end.
            changes["updated_at"] = clock.now()
            if changes.get("finished_at"):
                changes["finished_at"] = changes["updated_at"]
            stored = self.run.masked_outcome(changes) if is_sensitive else changes
            return [*rows, statements.update(Run, stored, mine)]

        if not _commit_through_outage(rows.copy if is_same else batch):
            raise LeaseLost(self.run.id)
        if is_same:
            return
        self.run.assign(changes)
        if "status" in changes or in_transaction():  # Which may yet be rolled back.
            self._flags = {}
            self._stamp_at = 0.0
        else:
            self._flags |= {name: changes[name] for name in _FLAGS if name in changes}
            self._stamp_at = moment + STAMP_INTERVAL

    def save_steps(self) -> None:
        """Commit the steps that have ended, if any is still unsaved."""
        if self.unsaved:
            self.write(self.unsaved, took_effect=self.run.took_effect)
            self.unsaved = []

    def release(self, status: RunStatus, entries: Sequence[Entry] = (), **changes: Any) -> None:
        # A child's parent follows it in the same commit.
        with transitions.locked(self.run.id) if self.run.parent_id else nullcontext():
            self.write(entries, **transitions.changes_for(self.run, status, **changes))
            transitions.announce(self.run)


def mark_transaction(run: Run) -> None:
    """Name an atomic step's transaction, so that `end_transactions` can find it."""
    if (database := connections["default"]).vendor == "postgresql":
        with database.cursor() as cursor:
            cursor.execute("SELECT set_config('application_name', %s, true)", [run.id])


def end_transactions(run: Run) -> None:
    """End a former holder's transactions. They cannot commit, but their locks would block."""
    if (database := connections["default"]).vendor == "postgresql":
        with database.cursor() as cursor:
            cursor.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE application_name = %s AND usename = current_user "
                "AND datname = current_database()",
                [run.id],
            )


def claim(run: Run) -> Lease | None:
    """Take a queued run, unless someone else has claimed or cancelled it since it was read."""
    if run.status != RunStatus.QUEUED:
        return None
    changes = transitions.changes_for(
        run, RunStatus.RUNNING, epoch=run.epoch + 1, due_at=clock.now() + LEASE
    )
    unchanged = {"id": run.id, "epoch": run.epoch, "status": RunStatus.QUEUED}
    if not group_commit.commit([statements.update(Run, changes, unchanged)]):
        return None
    run.assign(changes)
    return Lease(run)


def claim_again(lease: Lease, run: Run) -> bool:
    """Make a lease that was released hold its run again. `run` is the row as it is now."""
    if claim(run) is None:
        return False
    lease.run.assign({name: getattr(run, name) for name in statements.fields_of(Run)})
    lease.epoch, lease.renewed_at, lease.wanted = run.epoch, time.monotonic(), True
    return True


def renew(leases: Iterable[Lease]) -> list[Lease]:
    """Returns those that are lost. A locked row is skipped: its holder is plainly alive."""
    by_id = {lease.run.id: lease for lease in leases}
    if not by_id:
        return []
    with transaction.atomic():
        transitions.limit_lock()
        running = Run.objects.filter(pk__in=by_id, status=RunStatus.RUNNING)
        rows = running.select_for_update(skip_locked=True, no_key=True).values_list("id", "epoch")
        mine = [run_id for run_id, epoch in rows if by_id[run_id].epoch == epoch]
        Run.objects.filter(pk__in=mine).update(due_at=clock.now() + LEASE)
    for run_id in mine:
        by_id.pop(run_id).renewed_at = time.monotonic()
    epochs = Run.objects.filter(pk__in=by_id).values_list("id", "epoch")
    return [by_id[run_id] for run_id, epoch in epochs if epoch > by_id[run_id].epoch]


def _commit_through_outage(batch: Callable[[], list[Statement]]) -> bool:
    if in_transaction():
        transitions.limit_lock()
        return group_commit.commit(batch())
    deadline = time.monotonic() + WRITE_TIMEOUT.total_seconds()
    while True:
        try:
            return group_commit.commit(batch())
        except DATABASE_AWAY as error:
            if time.monotonic() > deadline:
                raise
            logger.debug("Waiting for the database to record a step: %r", error)
        time.sleep(WRITE_PAUSE)
        drop_if_dead()
