"""The state of a run while this process holds its lease."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Protocol

from mcpplatform.apps.access import callers, scopes
from mcpplatform.apps.approvals.models import Confirmation
from mcpplatform.apps.catalog import switches
from mcpplatform.apps.concurrency import thread_pool
from mcpplatform.apps.database import clock, connections, encryption
from mcpplatform.apps.engine.active_runs import active
from mcpplatform.apps.engine.journal import EndOfReplay, Journal
from mcpplatform.apps.engine.sessions import Channel, PlatformSession
from mcpplatform.apps.events import bus
from mcpplatform.apps.runs import admission, argument_columns, crashes, transitions
from mcpplatform.apps.runs.leases import Lease, LeaseLost
from mcpplatform.apps.runs.models import Entry, Run
from mcpplatform.apps.runs.states import Awaiting, EntryState, Kind, RunStatus
from mcpplatform.apps.workspaces.store import Store, sensitive_texts
from mcpplatform.authoring import Caller, Client, ToolError
from mcpplatform.authoring.errors import Halted, Stop
from mcpplatform.backend import (
    Arguments,
    Backend,
    Draft,
    Unavailable,
    Value,
    WorkspaceKind,
    WorkspaceRef,
)
from mcpplatform.protocol.requests import LogLevel
from mcpplatform.protocol.wire import Json
from mcpplatform.serialization import values
from mcpplatform.serialization.redaction import redact
from mcpplatform.serialization.sensitive import SensitiveValues
from mcpplatform.sessions import RunSession

# A missing secret key is the operator's slip, so the run looks again rather than fail.
MISSING_KEY_RETRY = timedelta(minutes=1)
# Switching a tool back on wakes its runs. This is for one that was just then going to sleep.
SWITCHED_OFF_RETRY = timedelta(minutes=1)
FIRST_PAUSE = timedelta(milliseconds=500)
QUICK_TRIES, LONGEST_PAUSE = 3, timedelta(hours=1)
MAX_NOTE = 500


class Released(Stop):
    """Raised once the run's new state is stored and its lease is given up."""


class Abandoned(Stop):
    """Raised when the database is away. The lease lapses, and the sweeper recovers the run."""


class Cancelled(Stop):
    pass


class StepTransaction(Protocol):
    def begin(self) -> None:
        """Open it, unless it is open."""

    def allow_commit(self) -> None: ...

    def end_if_overdue(self) -> None: ...


class Execution(PlatformSession, RunSession):
    """One run that this process is executing. `executor` adds the steps and waits."""

    arguments: Arguments

    def __init__(
        self, lease: Lease, tool: Backend, caller: Caller, channel: Channel, entries: list[Entry]
    ) -> None:
        self.lease, self.run = lease, lease.run
        self.tool, self.spec, self.name = tool, tool.spec, self.run.name
        self.caller, self.client, self.channel = caller, Client(**self.run.client), channel
        self.is_undoing = self._only_replays = self.run.ending is not None
        self.journal = Journal(self.run.id, entries, self.run.ending and self.run.ending["at"])
        self.store = Store(caller, self.spec.toolset, self.spec.team, self.run.id)
        self.store.sensitive_texts = lambda: lease.run.hidden_texts
        self.transaction: StepTransaction | None = None  # Of the atomic step in progress.
        self.saw_cancel = False
        self.thread_id = threading.get_ident()
        self.items_passed = 0  # Of steps side by side, so that progress only ever grows.
        self._finish_running: Callable[[], None] | None = None  # While such steps are in flight.
        self.addresses: dict[str, str] | None = None  # Of its events, by name and encrypted.
        # What the client has just declined, for the console to offer, and the journal's position.
        self.declined: tuple[Confirmation, int] | None = None
        self._at_gate = False
        self._progress: tuple[float, float | None, str | None] | None = None  # Not stored yet.

    @property
    def id(self) -> str:
        return self.run.id

    @property
    def sensitive_values(self) -> SensitiveValues | None:
        return self.run.sensitive_values if self.run.sensitive else None

    @property
    def upcoming(self) -> str | None:
        return entry.kind if (entry := self.journal.upcoming) else None

    @property
    def is_orphaned(self) -> bool:
        """Whether its caller has left, and it should not go on. Half-done work always does."""
        heeded = self.spec.read_only or (self.channel.pauses_run and not self.run.started)
        return self.channel.gone and heeded and not self.run.detached

    @property
    def should_stop(self) -> bool:
        is_unwanted = self.run.cancel_requested or (self.is_orphaned and self.spec.read_only)
        return self.timed_out or (is_unwanted and not self.is_undoing)

    @property
    def cancelled(self) -> bool:
        self.saw_cancel |= self.run.cancel_requested and not self.is_undoing
        return self.should_stop

    def progress(self, progress: float, total: float | None, message: str | None) -> None:
        if not self.journal.replaying:
            self._progress = progress, total, message
            super().progress(progress, total, message)

    def log(self, data: Json, level: LogLevel) -> None:
        if not self.journal.replaying:
            super().log(data, level)

    def fingerprint(self, secret: Json) -> str:
        with self.using_database():
            return super().fingerprint(secret)

    def read_workspace(self, ref: WorkspaceRef) -> Value:
        return self.store.read(ref, for_gate=self._at_gate)

    def create_workspace(
        self, kind: WorkspaceKind, state: Value, team: str | None, handle: str = ""
    ) -> str:
        return self._writable_store().create(kind, state, team, handle)

    def edit_workspace(self, ref: WorkspaceRef) -> AbstractContextManager[Draft]:
        if self._finish_running:
            raise RuntimeError("Steps side by side cannot edit a workspace.")
        return self._writable_store().edit(ref)

    def close_workspace(self, ref: WorkspaceRef) -> None:
        self._writable_store().close(ref)

    def _writable_store(self) -> Store:
        if self._at_gate:
            raise RuntimeError("A gate can read a workspace, but not change it.")
        if self.spec.read_only:
            raise self._cannot_write()
        if self.transaction:
            self.transaction.begin()
        return self.store

    def save_steps(self) -> None:
        if self.lease.unsaved:
            with self.doing_own_work(), self.using_database():
                self.lease.save_steps()

    def allow_commit(self) -> None:
        if not self.transaction:
            raise self.refuse("Only an atomic step can commit.")
        self.transaction.allow_commit()

    def wait_for_backend(self, away: Unavailable, entries: Sequence[Entry] = ()) -> None:
        """Suspend the run until its backend is back, with backoff if the run may be the cause."""
        awaiting, pause = Awaiting.BACKEND, transitions.BACKEND_RETRY
        fruitless = self.lease.epoch - len(self.journal.entries)  # Claims that got nowhere.
        if away.was_sent and fruitless > QUICK_TRIES:
            awaiting = Awaiting.RETRY
            pause = min(timedelta(seconds=2 ** min(fruitless - QUICK_TRIES, 20)), LONGEST_PAUSE)
        elif not self.tool.is_remote:  # No connection stays open whose return would wake the run.
            pause = min(FIRST_PAUSE * 2 ** min(max(fruitless, 0), 20), pause)
        note = f"{away} The call goes on when it is back."[-MAX_NOTE:]
        if away.is_crash and self.run.crashes + 1 >= crashes.MAX_CRASHES:
            parked = crashes.parked(self.run, "its runner")
            self.suspend(
                Awaiting.PERSON, None, entries, partial(crashes.record, self.run), **parked
            )
        self.suspend(
            awaiting,
            clock.now() + pause,
            entries,
            note=note,
            took_effect=self.run.took_effect,
            crashes=self.run.crashes + away.is_crash,
        )

    def begin(self, arguments: Arguments) -> None:
        self.arguments = arguments
        if self.run.sensitive or any(entry.originals for entry in self.journal.entries):
            with self.using_database():
                for entry in self.journal.entries:
                    entry.open(self.run)
        if self.run.parent_id and self.run.sealed:  # Its parent's secrets may be plain text to it.
            stored = Value(self.run.arguments_for_approvers, self.run.load_arguments()[1])
            self.hide(values.secrets_of(stored))
        self.store.passed = arguments.workspaces
        for ref in self.store.passed if self.journal.is_empty else ():
            if (workspace := self.store.open(ref)).sensitive:  # Its messages may repeat them.
                columns = argument_columns.masked_further(self.run, (), sensitive_texts(workspace))
                # Or a caller could hide an argument by first putting it in the workspace.
                columns["arguments"] = self.run.arguments
                with self.using_database():
                    self.lease.write(**columns)

    def offer_in_console(self, confirmation: Confirmation) -> None:
        self.declined = confirmation, self.journal.position

    @contextmanager
    def at_gates(self) -> Iterator[None]:
        self._at_gate = True
        yield
        self._at_gate = False
        self.store.consulted.clear()

    @contextmanager
    def in_parallel(self, finish_running: Callable[[], None]) -> Iterator[None]:
        """Mark steps as running side by side. `finish_running` is called before any release."""
        self._finish_running = finish_running
        try:
            yield
        finally:
            self._finish_running = None

    def _finish_running_steps(self) -> None:
        finish_running, self._finish_running = self._finish_running, None
        if finish_running:
            finish_running()
        self.lease.save_steps()

    def end_replay(self) -> None:
        """Allow undo steps from here on. Whatever stopped the replay no longer counts."""
        if not self._only_replays:
            raise self.refuse("Undo steps run only once, when the run has failed.")
        if isinstance(self.stop, Released | Abandoned | LeaseLost):
            raise self.stop
        self.stop, self._only_replays = None, False

    @contextmanager
    def doing_own_work(self) -> Iterator[None]:
        """Mark the engine's own work on a workflow's thread, so that it is no stray effect."""
        before, self.busy_with = self.busy_with, self.busy_with or "a wait"
        try:
            yield
        finally:
            self.busy_with = before

    def go_on_from(self, position: int, stored: list[Entry]) -> None:
        """Resume at `position`, once the same thread has claimed the run again after a wait."""
        self.journal.rewind(position, [entry.open(self.run) for entry in stored])
        self.stop = None

    @contextmanager
    def busy(self, name: str) -> Iterator[None]:
        """Mark a step or wait as in progress. Every one of them runs inside this."""
        self.require_turn(name, in_transaction=connections.in_transaction())
        self.busy_with = name
        try:
            with self.using_database():
                yield
        finally:
            self.busy_with = None

    @contextmanager
    def using_database(self) -> Iterator[None]:
        """Remember whatever stops the run, so that it holds even if the author swallows it."""
        try:
            try:
                yield
            except encryption.Undecryptable as error:
                self.suspend(Awaiting.RETRY, clock.now() + MISSING_KEY_RETRY, note=str(error))
        except (Stop, LeaseLost) as stop:
            self.stop = stop
            raise
        except connections.DATABASE_AWAY as error:
            self.stop = Abandoned()
            raise self.stop from error

    def before_new_work(self) -> None:
        """Raise whatever keeps the run from taking another step or starting another wait."""
        if self._only_replays:
            raise EndOfReplay
        self.check_caller()
        if active.draining.is_set():
            self.release(RunStatus.QUEUED)
        # What was done with access is undone without it.
        if not self.is_undoing and scopes.is_reading_key(authorize(self.run)) and self.spec.writes:
            raise Halted(f"The call was stopped. {scopes.READING_KEY}")  # Since a deploy.
        if self.spec.is_tool and (notice := switches.notice(self.name) or self.spec.notice):
            note = f"{notice} The run goes on when it is back on."
            self.suspend(Awaiting.RETRY, clock.now() + SWITCHED_OFF_RETRY, note=note)
        try:
            if not self.is_undoing:
                self.store.check_just_agreed()
        except ToolError as error:
            raise Halted(str(error)) from None

    def check_caller(self) -> None:
        """Stop if the caller has cancelled the run or left it."""
        if self.is_undoing:
            return
        # With no key and no request state, nobody could come back for it.
        is_unreachable = not (self.run.guarded or self.run.round or self.spec.joins)
        if self.run.cancel_requested or (self.is_orphaned and is_unreachable):
            raise Cancelled
        if self.is_orphaned:
            self.suspend(Awaiting.CALLER, clock.now() + admission.retry_window(self.run))

    def release(self, status: RunStatus, **changes: Any) -> None:
        self._finish_running_steps()
        self.lease.release(status, **changes)
        raise Released

    def suspend(
        self,
        awaiting: Awaiting,
        until: datetime | Callable[[Run], datetime] | None,
        entries: Sequence[Entry] = (),
        also: Callable[[], object] | None = None,
        **changes: Any,
    ) -> None:
        """Store the wait and let go of the claim in one transaction, so no wake-up is lost."""
        self._finish_running_steps()
        with transitions.locked(self.run.id) as stored:
            if stored.cancel_requested:
                raise Cancelled
            self.run.detached = stored.detached
            if awaiting == Awaiting.CALLER and stored.detached:
                self.lease.release(RunStatus.QUEUED)
            else:
                due_at = until(self.run) if callable(until) else until
                self.lease.release(
                    RunStatus.WAITING, entries, awaiting=awaiting, due_at=due_at, **changes
                )
                try:
                    if also:
                        also()
                except Exception:
                    self.run.status = RunStatus.RUNNING  # The release is rolled back with it.
                    raise
        raise Released

    def time_out(self) -> None:
        """Interrupt the call, and replace its thread in the pool, since it cannot be stopped."""
        self.timed_out = True
        self.interrupt()
        thread_pool.replace(self.thread_id)

    @property
    def at_most_once_in_flight(self) -> list[str]:
        """The steps in flight that would be in doubt if the process ended now."""
        return [
            f"{entry.name!r} of {self.name} ({self.id})"
            for entry in self.journal.entries.copy()
            if entry.kind in (Kind.STEP, Kind.UNDO) and entry.state == EntryState.STARTED
        ]

    def store_progress(self) -> None:
        """Make the latest progress the run's note, and tell whoever waits in other processes."""
        latest, self._progress = self._progress, None
        if latest is None:
            return
        done, total, message = latest
        count = f"{done:.15g} of {total:.15g}" if total else f"{done:.15g}"
        note = (redact(message, self.hidden) if message else count)[:MAX_NOTE]
        held = Run.objects.filter(pk=self.id, epoch=self.lease.epoch, status=RunStatus.RUNNING)
        known = total if total and 0 < total < math.inf else None
        reported = [self.lease.epoch, done, known] if math.isfinite(done) else None
        if held.update(note=note, reported=reported, updated_at=clock.now()):
            progress = [done, total, message and note] if math.isfinite(done) else None
            bus.publish(transitions.topic(self.id), progress)


def authorize(run: Run) -> Caller:
    caller = callers.for_run(run.user_id, run.credential)
    if caller is None or not caller.may_use(run.toolset, run.team):
        raise Halted("The call was stopped: its key or its access was revoked.")
    # A token's address is no part of its consent, so only the run remembers it.
    return caller if run.only_toolsets is None else caller.limited_to(run.only_toolsets)
