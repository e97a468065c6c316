"""A step: its recorded outcome if it has one, or else one attempt at it.

An attempt commits the intent, does the work, and commits what came of it.
"""

import asyncio
import copy
import math
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from datetime import datetime, timedelta
from typing import Any, NamedTuple, NoReturn

from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from mcpplatform.apps.database import clock, connections, encryption
from mcpplatform.apps.database.encryption import Stored
from mcpplatform.apps.engine.active_runs import active
from mcpplatform.apps.engine.execution import Abandoned, Execution, Released
from mcpplatform.apps.runs import doubt, effects, faults, leases, transitions, usage
from mcpplatform.apps.runs.leases import LeaseLost
from mcpplatform.apps.runs.models import Entry
from mcpplatform.apps.runs.states import Awaiting, EntryState, Kind, RunStatus
from mcpplatform.apps.telemetry import tracing
from mcpplatform.apps.traffic.signals import Health
from mcpplatform.apps.workspaces.store import Overtaken
from mcpplatform.authoring import LlmError, ProtocolError, StepTimeout, ToolError
from mcpplatform.authoring.errors import CallCrashed, Halted, Misuse, Stop
from mcpplatform.backend import Unavailable
from mcpplatform.serialization import exceptions, values
from mcpplatform.serialization.redaction import only_secrets, redact
from mcpplatform.sessions import Step, StepOutcome

FIRST_BACK_OFF = timedelta(milliseconds=500)
LONGEST_BACK_OFF = timedelta(minutes=10)
# A step that takes its process down every time must not do so for ever.
MAX_CRASHES = 10
# Seconds. An atomic step blocks every other write to SQLite, and they give up after 30.
SQLITE_LOCK_TIMEOUT = 20.0

FROM_AUTHORS_CODE = (Exception, SystemExit, asyncio.CancelledError)


class Doubt(NamedTuple):
    cause: str
    fault: str


def perform(execution: Execution, step: Step, *, is_body: bool = False) -> StepOutcome:
    """Replay a step or do it. A plain tool's body is committed later, with the run's end."""
    journal = execution.journal
    name = f"{step.name}{journal.position}" if step.is_numbered else step.name
    with execution.busy(name):
        entry, is_new = journal.next_entry(step.kind, name, step.inputs)
        if entry.state not in effects.ENDED:
            entry.request = step.schema
            attempt(execution, step, entry, is_new=is_new, is_body=is_body)
        if step.kind not in ("workspace", "llm"):
            execution.store.just_agreed.clear()
        execution.store.just_agreed.discard(step.closes)
        return outcome_of(execution, entry)


def attempt(
    execution: Execution, step: Step, entry: Entry, *, is_new: bool, is_body: bool = False
) -> None:
    """Try a step once. It leaves the entry done or failed, or raises a `Stop`."""
    execution.before_new_work()
    if not is_new:
        prepare_to_repeat(execution, step, entry)
    with _span(step, entry) as span:
        Attempt(execution, step, entry, is_body).make()
        if entry.state == EntryState.FAILED:
            tracing.fail(span, "failed")


def outcome_of(execution: Execution, entry: Entry) -> StepOutcome:
    if entry.state == EntryState.FAILED:
        return StepOutcome(None, entry.value)
    value = entry.stored.open()
    execution.hide(values.secrets_of(value))
    return StepOutcome(value)


def prepare_to_repeat(execution: Execution, step: Step, entry: Entry) -> None:
    if step.kind == "step" and entry.state != EntryState.AGAIN:
        raise Misuse(f"Step {entry.name!r} has started once, and will not be repeated on a guess.")
    limit = MAX_CRASHES + execution.spec.retries
    if entry.state == EntryState.STARTED and entry.attempt >= limit:
        raise Halted(f"Step {entry.name!r} was interrupted {entry.attempt} times, and is given up.")
    entry.attempt += 1


def work(execution: Execution, step: Step, entry: Entry) -> Stored:
    active.reach("before step", execution.lease, entry.name)
    try:
        return encryption.store(step.work())
    finally:
        active.reach("after step", execution.lease, entry.name)


def traced_work(execution: Execution, step: Step, entry: Entry) -> Stored:
    with _span(step, entry):
        return work(execution, step, entry)


def promises_nothing_happened(error: BaseException) -> bool:
    return isinstance(error, ToolError) and not isinstance(error, Overtaken)


def was_interrupted(execution: Execution, step: Step) -> bool:
    """Whether a read was told to stop.

    What a read returns after it was told to stop is not its real answer.
    """
    return execution.spec.read_only and step.kind != "step" and execution.should_stop


def judge(
    execution: Execution, step: Step, entry: Entry, error: BaseException, *, may_doubt: bool
) -> Doubt | datetime | None:
    """What follows an unexpected error: a doubt, the time of another attempt, or a failed entry."""
    explains_itself = isinstance(
        error, ProtocolError | StepTimeout | LlmError | Overtaken | CallCrashed
    )
    fault = "" if explains_itself else _report(execution, error)
    if step.kind == "step" and may_doubt:
        cause = "it timed out" if isinstance(error, StepTimeout) else str(error)
        return Doubt(f"internal error {fault}" if fault else redact(cause, execution.hidden), fault)
    fail(execution, entry, error, fault)
    entry.value["unexpected"] = not isinstance(error, ProtocolError)
    is_lasting = isinstance(error, ProtocolError | Overtaken)
    if step.kind != "idempotent_step" or is_lasting or entry.attempt > execution.spec.retries:
        return None
    entry.state = EntryState.AGAIN
    return clock.now() + min(FIRST_BACK_OFF * 2 ** min(entry.attempt - 1, 20), LONGEST_BACK_OFF)


def fail(execution: Execution, entry: Entry, error: BaseException, fault: str = "") -> None:
    failure = exceptions.describe(error, fault, only_secrets(execution.hidden))
    entry.end(EntryState.FAILED, Stored(failure, ""))


def put_in_doubt(execution: Execution, entries: Sequence[Entry], why: Doubt) -> NoReturn:
    run = execution.run
    with transitions.locked(run.id):
        changes = doubt.changes(run, entries, why.cause)
        execution.lease.release(RunStatus.IN_DOUBT, fault=why.fault, **changes)
        doubt.record(run, entries, why.cause)
    raise Released


def timeout_of(execution: Execution, entry: Entry, seconds: float) -> StepTimeout:
    usage.count(execution.run, Health.TIMEOUT)
    return StepTimeout(f"{entry.name!r} of {execution.run.name} timed out after {seconds:g} s.")


def _span(step: Step, entry: Entry) -> AbstractContextManager[Any]:
    about = {"mcpplatform.step.kind": step.kind, "mcpplatform.attempt": entry.attempt}
    return tracing.span(f"step {entry.name}", about)


def _report(execution: Execution, error: BaseException) -> str:
    run = execution.run
    return faults.report(error, run.name, team=run.team, run_id=run.id, hidden=execution.hidden)


class Attempt:
    def __init__(self, execution: Execution, step: Step, entry: Entry, is_body: bool) -> None:
        self._execution, self._lease, self._run = execution, execution.lease, execution.run
        self._step, self._entry, self._is_body = step, entry, is_body
        self._saves_later = is_body or step.is_saved_later
        self._writes = not execution.spec.read_only and not step.only_looks
        self._may_act = self._writes and step.kind in ("step", "idempotent_step")
        self._had_effect = self._run.took_effect
        # Then a crash does not roll it back for certain. Only the next attempt can tell.
        is_atomic = self._writes and step.kind == "atomic_step"
        self._commits_elsewhere = is_atomic and execution.tool.is_remote
        self._may_have_committed = self._commits_elsewhere and entry.attempt > 1
        # Taken once, by whichever comes first: the step's end or its timeout.
        self._verdict = threading.Lock()
        self._has_verdict = self._has_begun = self._has_committed = False
        self._transaction = ExitStack()
        self._timeout_recorded = threading.Event() if execution.spec.timeout else None
        self._database: BaseDatabaseWrapper | None = None  # Once its transaction is open.
        self._locks_all_until = math.inf

    def make(self) -> None:
        step, entry = self._step, self._entry
        entry.begin()
        intent = {} if step.only_looks else {"started": True}
        if self._commits_elsewhere:
            entry.value = {effects.MAY_HAVE_COMMITTED: True}
        if self._commits_elsewhere or (self._may_act and step.kind == "idempotent_step"):
            intent["took_effect"] = True  # If it is cut short, no doubt is recorded to say so.
        if self._lease.unsaved:
            intent.setdefault("took_effect", self._run.took_effect)
        self._lease.write([*self._lease.unsaved, entry], **intent)
        self._lease.unsaved = []
        connections.drop_if_dead()
        connections.drop_if_surplus()
        timer = self._start_timer()
        try:
            if step.kind in ("atomic_step", "workspace"):
                return self._make_in_transaction()
            with self._execution.store.in_step():
                return self._make_directly()
        except Unavailable as away:
            return self._on_unavailable(away)
        finally:
            if timer:
                timer.cancel()

    def _make_directly(self) -> None:
        try:
            stored = work(self._execution, self._step, self._entry)
        except FROM_AUTHORS_CODE as error:
            return self._on_error(error, in_time=self._is_in_time())
        except Misuse:
            # Stopped part-way, so a repeat of the call must join this run and not start afresh.
            self._run.took_effect |= self._may_act
            self._lease.unsaved = [self._entry]
            raise
        if in_time := self._is_in_time():
            self._discard_if_interrupted()
        self._entry.end(EntryState.DONE, stored)
        return self._record(in_time, took_effect=self._writes)

    def _make_in_transaction(self) -> None:
        execution = self._execution
        try:
            with self._transaction:
                execution.transaction = self
                # A remote step may hang, so it takes no lock here until it writes to a workspace.
                if not execution.tool.is_remote:
                    self.begin()
                stored = work(self._execution, self._step, self._entry)
                if not self._is_in_time():
                    raise LeaseLost(self._entry.run_id)
                self.begin()
                self._entry.end(EntryState.DONE, stored)
                effect = self._writes and self._step.kind == "atomic_step"
                self._lease.write([self._entry], **({"took_effect": True} if effect else {}))
        except FROM_AUTHORS_CODE as error:
            if self._has_committed:  # One of the author's on_commit hooks failed; the step stands.
                _report(execution, error)
            elif connections.is_outage(error) and not execution.timed_out:
                # It may even have committed. Only the journal can say, on the next replay.
                raise Abandoned from error
            else:
                self._on_error(error, in_time=self._is_in_time())
        finally:
            execution.transaction = None
            if execution.timed_out:  # Its connection was taken from under it.
                connections.drop()

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._transaction.enter_context(transaction.atomic())
            self._database = transaction.get_connection()
            if self._database.vendor == "sqlite" and not self._execution.spec.timeout:
                self._timeout_recorded = threading.Event()
                self._locks_all_until = time.monotonic() + SQLITE_LOCK_TIMEOUT
            leases.mark_transaction(self._run)
            transaction.on_commit(lambda: setattr(self, "_has_committed", True))

    def end_if_overdue(self) -> None:
        if time.monotonic() > self._locks_all_until:
            self._locks_all_until = math.inf
            threading.Thread(target=self._time_out, args=[SQLITE_LOCK_TIMEOUT], daemon=True).start()

    def allow_commit(self) -> None:
        """Let the step commit. From here on the step cannot time out."""
        if not self._is_in_time():
            raise LeaseLost(self._entry.run_id)
        self._lease.write()
        self._may_have_committed = True

    def _is_in_time(self) -> bool:
        self._has_verdict = self._has_verdict or self._verdict.acquire(blocking=False)
        return self._has_verdict

    def _on_unavailable(self, away: Unavailable) -> None:
        entry = self._entry
        if not self._is_in_time():
            raise LeaseLost(entry.run_id)
        if not away.may_have_run:
            entry.state, entry.attempt = EntryState.AGAIN, entry.attempt - 1
            if self._may_act or (self._commits_elsewhere and not self._may_have_committed):
                self._run.took_effect, entry.value = self._had_effect, None
        elif entry.kind == Kind.STEP:
            put_in_doubt(self._execution, [entry], Doubt(str(away).rstrip("."), ""))
        self._execution.wait_for_backend(away, [entry])

    def _on_error(self, error: BaseException, *, in_time: bool) -> None:
        if promises_nothing_happened(error):
            fail(self._execution, self._entry, error)
            if in_time and self._entry.attempt == 1:
                self._run.took_effect = self._had_effect
            self._record(in_time)
        elif not in_time:
            raise LeaseLost(self._entry.run_id)
        else:
            self._discard_if_interrupted()
            self._after_unexpected(self._entry, error)
            self._record(True, took_effect=self._may_act)

    def _after_unexpected(self, entry: Entry, error: BaseException) -> None:
        """Put the run in doubt, or have it try again, or else mark `entry` failed."""
        execution = self._execution
        is_whole_call = self._is_body or isinstance(error, CallCrashed)
        may_doubt = entry.kind == Kind.STEP and (self._run.guarded or not is_whole_call)
        verdict = judge(execution, self._step, entry, error, may_doubt=may_doubt)
        if isinstance(verdict, Doubt):
            put_in_doubt(execution, [entry], verdict)
        if self._may_have_committed:
            entry.value[effects.MAY_HAVE_COMMITTED] = True
        elif self._commits_elsewhere:
            self._run.took_effect = self._had_effect
        if verdict:
            note = f"Attempt {entry.attempt} at '{entry.name}' failed; it will be tried again."
            execution.suspend(Awaiting.RETRY, verdict, [entry], note=note)

    def _record(self, in_time: bool, *, took_effect: bool = False) -> None:
        execution = self._execution
        execution.run.took_effect |= took_effect
        self._lease.unsaved = [self._entry]
        if not in_time:
            assert self._timeout_recorded
            self._timeout_recorded.wait()
            raise LeaseLost(self._entry.run_id)
        # A child's end is a transaction, which unlike this write is not kept through an outage.
        if not self._saves_later or self._run.parent_id:
            self._lease.save_steps()

    def _discard_if_interrupted(self) -> None:
        if was_interrupted(self._execution, self._step):
            self._execution.check_caller()

    def _start_timer(self) -> threading.Timer | None:
        if (seconds := self._execution.spec.timeout) is None:
            return None
        timer = threading.Timer(seconds, self._time_out, [seconds])
        timer.daemon = True
        timer.start()
        return timer

    def _time_out(self, seconds: float) -> None:
        """End the step as timed out. A thread cannot be stopped, so it loses the run instead."""
        if not self._verdict.acquire(blocking=False):
            return
        execution, entry = self._execution, copy.copy(self._entry)
        try:
            execution.time_out()
            if self._database:  # Its locks would block others for as long as it hangs.
                connections.roll_back_from_outside(self._database)
                leases.end_transactions(self._run)
            self._after_unexpected(entry, timeout_of(execution, entry, seconds))
            effect = self._may_act or self._run.took_effect
            self._lease.release(RunStatus.QUEUED, [entry], took_effect=effect)
        except (Stop, LeaseLost):
            pass
        finally:
            execution.lease.give_up()
            assert self._timeout_recorded
            self._timeout_recorded.set()
            connections.drop()
