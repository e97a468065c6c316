"""Steps side by side. Each is a journal entry of its own, after one entry for the whole group.

Only the steps' work leaves the run's thread. That thread commits, in one write, the outcomes that
have come in and the intents of the steps that take their places.
"""

import contextvars
import copy
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from queue import Empty, SimpleQueue

from mcpplatform.apps.concurrency.thread_pool import ThreadPool
from mcpplatform.apps.database import clock, connections
from mcpplatform.apps.database.budget import share_for_helpers
from mcpplatform.apps.database.encryption import Stored
from mcpplatform.apps.engine import steps as single
from mcpplatform.apps.engine.execution import Abandoned, Execution, Released
from mcpplatform.apps.runs import doubt, effects
from mcpplatform.apps.runs.leases import LeaseLost
from mcpplatform.apps.runs.models import Entry
from mcpplatform.apps.runs.states import Awaiting, EntryState, Kind
from mcpplatform.authoring.errors import Stop
from mcpplatform.authoring.steps import MAX_CONCURRENCY
from mcpplatform.backend import Unavailable
from mcpplatform.serialization import canonical
from mcpplatform.serialization.redaction import redact
from mcpplatform.sessions import Parallel, Step, StepOutcome

# For all the runs of a toolset in one process.
THREADS = 2 * MAX_CONCURRENCY
# A step that is tried again within this time keeps its place. For a longer one the run waits.
LONGEST_PAUSE_IN_PLACE = timedelta(seconds=10)
TICK = 0.05
MAX_ITEM_SHOWN = 200


def perform(execution: Execution, group: Parallel) -> list[StepOutcome]:
    journal, steps = execution.journal, group.steps
    with execution.busy(group.name):
        inputs = canonical.digest([len(steps), group.keep_going])
        header, is_new = journal.next_entry(Kind.PARALLEL, group.name, inputs)
        journal.require_unused(step.name for step in steps)
        entries = []
        for step in steps:
            if not journal.upcoming or journal.upcoming.part_of != header.position:
                break
            entries.append(journal.next_entry(step.kind, step.name, step.inputs)[0])
        if header.state not in effects.ENDED:
            # With only its header left to end, nothing may keep it from a following `on_failure`.
            if is_new or sum(entry.state in effects.ENDED for entry in entries) < len(steps):
                execution.before_new_work()
            header.request = {"count": len(steps), "schemas": group.schemas}
            _Group(execution, header, steps, entries, group.keep_going).run(group.concurrency)
        execution.store.just_agreed.clear()
        execution.items_passed += len(steps)
        return [single.outcome_of(execution, entry) for entry in entries]


@cache
def _threads(toolset: str) -> ThreadPool:
    return ThreadPool(f"{toolset} (parallel)", THREADS, share_for_helpers(toolset))


@dataclass(eq=False)
class _Attempt:
    step: Step
    entry: Entry
    not_before: datetime | None = None
    began: float = math.inf
    thread_id: int = 0
    # Taken once, by whichever comes first: its end or its timeout.
    verdict: threading.Lock = field(default_factory=threading.Lock)


class _Group:
    def __init__(
        self,
        execution: Execution,
        header: Entry,
        steps: Sequence[Step],
        entries: list[Entry],
        keep_going: bool,
    ) -> None:
        """`entries` has those of the steps that have begun, and gains the others as they do."""
        self._execution, self._header, self._keep_going = execution, header, keep_going
        self._steps, self._entries = steps, entries
        self._again = [
            _Attempt(step, entry)
            for step, entry in zip(steps, entries, strict=False)
            if entry.state not in effects.ENDED
        ]
        self._ended = len(entries) - len(self._again)
        self._has_failure = any(entry.state == EntryState.FAILED for entry in entries)
        self._running: set[_Attempt] = set()
        self._results: SimpleQueue[tuple[_Attempt, Stored | BaseException]] = SimpleQueue()
        header.state = EntryState.STARTED
        self._unsaved = {header.position: header}
        self._has_acted = execution.run.took_effect
        # While there is one of these, nothing more starts.
        self._doubts: list[tuple[Entry, single.Doubt]] = []
        self._stop: BaseException | None = None
        self._resume_at: datetime | None = None

    def run(self, concurrency: int) -> None:
        """Run steps side by side until the group ends. It never leaves a step in flight."""
        execution = self._execution
        try:
            with execution.in_parallel(self._finish_running), execution.store.in_step():
                try:
                    while self._start_more(concurrency):
                        self._collect()
                except (Released, Abandoned):
                    raise
                except Stop:
                    self._finish_running()
                    raise
                self._finish_running()
        except (LeaseLost, *connections.DATABASE_AWAY):
            while self._running:
                self._collect()
            execution.lease.unsaved = [
                e for e in self._unsaved.values() if e.state in effects.ENDED
            ]
            raise
        self._end()

    def _start_more(self, concurrency: int) -> bool:
        """Commit what has ended and start what may. Returns whether there is more to wait for."""
        execution = self._execution
        if self._stop or execution.stop or self._doubts or self._resume_at:
            return False
        left = len(self._steps) - len(self._entries)
        is_over = self._has_failure and not self._keep_going
        new = 0 if is_over else min(left, concurrency - len(self._running) - len(self._again))
        if not (new > 0 or self._again or self._running):
            return False
        starting = []
        if new > 0 or self._again:
            execution.before_new_work()
            execution.store.just_agreed.clear()
            starting = [*self._due_again(), *(self._next() for _ in range(new))]
        for attempt in starting:
            attempt.entry.begin()
            self._unsaved[attempt.entry.position] = attempt.entry
        self._save(starting)
        for attempt in starting:
            self._running.add(attempt)
            context = contextvars.copy_context()
            _threads(execution.spec.toolset).submit(context.run, self._work, attempt)
        return True

    def _due_again(self) -> list[_Attempt]:
        now = clock.now()
        due = [each for each in self._again if (each.not_before or now) <= now]
        for attempt in due:
            single.prepare_to_repeat(self._execution, attempt.step, attempt.entry)
            self._again.remove(attempt)
        return due

    def _next(self) -> _Attempt:
        step = self._steps[index := len(self._entries)]
        entry, _ = self._execution.journal.next_entry(step.kind, step.name, step.inputs)
        entry.part_of, entry.request = self._header.position, {"index": index}
        entry.request["item"] = redact(step.item, self._execution.hidden)[:MAX_ITEM_SHOWN]
        self._entries.append(entry)
        return _Attempt(step, entry)

    def _save(self, starting: Sequence[_Attempt] = ()) -> None:
        if not self._unsaved:
            return
        execution = self._execution
        # If one of these is cut short, no doubt is recorded to say that it may have acted.
        open_entries = [each.entry for each in (*self._running, *self._again, *starting)]
        may_act = any(e.kind == Kind.IDEMPOTENT_STEP and e.attempt for e in open_entries)
        took_effect = (self._has_acted or may_act) and not execution.spec.read_only
        execution.lease.write(list(self._unsaved.values()), started=True, took_effect=took_effect)
        self._unsaved.clear()
        connections.drop_if_surplus()
        count, passed = len(self._steps), execution.items_passed
        message = f"{self._header.name}: {self._ended:,} of {count:,}"
        execution.progress(passed + self._ended, passed + count, message)

    def _work(self, attempt: _Attempt) -> None:
        """On a thread of the pool."""
        attempt.thread_id, entry = threading.get_ident(), copy.copy(attempt.entry)
        attempt.began = time.monotonic()
        result: Stored | BaseException
        try:
            result = single.traced_work(self._execution, attempt.step, entry)
        except BaseException as error:
            result = error
        if attempt.verdict.acquire(blocking=False):
            self._results.put((attempt, result))
        elif isinstance(result, Stored) and entry.kind == Kind.STEP:
            entry.end(EntryState.DONE, result)
            doubt.finish_late(entry)

    def _collect(self) -> None:
        """Wait for a step to end, and take all that have."""
        timeout = self._execution.spec.timeout or 0
        try:
            self._take(*self._results.get(timeout=TICK if timeout or self._again else None))
            while True:
                self._take(*self._results.get_nowait())
        except Empty:
            pass
        overdue = time.monotonic() - timeout
        for attempt in list(self._running) if timeout else ():
            if attempt.began < overdue and attempt.verdict.acquire(False):
                _threads(self._execution.spec.toolset).replace(attempt.thread_id)
                self._take(attempt, single.timeout_of(self._execution, attempt.entry, timeout))

    def _take(self, attempt: _Attempt, result: Stored | BaseException) -> None:
        execution, step, entry = self._execution, attempt.step, attempt.entry
        self._running.remove(attempt)
        self._unsaved[entry.position] = entry
        if isinstance(result, Unavailable):
            self._stop = self._stop or result
            if not result.may_have_run:
                entry.state, entry.attempt = EntryState.AGAIN, entry.attempt - 1
            elif step.kind == "step":
                self._follow(attempt, single.Doubt(str(result).rstrip("."), ""))
        elif not isinstance(result, (Stored, *single.FROM_AUTHORS_CODE)):
            self._stop = self._stop or result
        elif single.was_interrupted(execution, step):
            self._again.append(_Attempt(step, entry))
        elif isinstance(result, Stored):
            entry.end(EntryState.DONE, result)
        elif single.promises_nothing_happened(result):
            single.fail(execution, entry, result)
        else:
            self._follow(attempt, single.judge(execution, step, entry, result, may_doubt=True))
        self._ended += entry.state in effects.ENDED
        self._has_failure |= entry.state == EntryState.FAILED
        may_have_acted = effects.broke_off(entry) and entry.attempt > 0
        is_doubted = bool(self._doubts) and self._doubts[-1][0] is entry
        self._has_acted |= entry.state == EntryState.DONE or (may_have_acted and not is_doubted)

    def _follow(self, attempt: _Attempt, verdict: single.Doubt | datetime | None) -> None:
        if isinstance(verdict, single.Doubt):
            attempt.entry.value = {"cause": verdict.cause}
            self._doubts.append((attempt.entry, verdict))
        elif verdict and verdict <= clock.now() + LONGEST_PAUSE_IN_PLACE:
            self._again.append(_Attempt(attempt.step, attempt.entry, verdict))
        elif verdict:
            self._resume_at = max(verdict, self._resume_at or verdict)

    def _finish_running(self) -> None:
        """See the steps in flight out. Any doubt then comes before all other ways to leave."""
        self._save()
        while self._running:
            self._collect()
            self._save()
        if isinstance(self._stop, LeaseLost):
            raise self._stop
        if self._doubts:
            in_order = sorted(self._doubts, key=lambda each: each[0].position)
            entries, doubts = zip(*in_order, strict=True)
            single.put_in_doubt(self._execution, entries, doubts[0])

    def _end(self) -> None:
        execution, header = self._execution, self._header
        if isinstance(self._stop, Unavailable):
            execution.wait_for_backend(self._stop)
        if stop := self._stop or execution.stop:
            raise stop
        if self._resume_at:
            note = f"Some steps of '{header.name}' have failed, and will be tried again."
            execution.suspend(Awaiting.RETRY, self._resume_at, note=note)
        header.end(EntryState.FAILED if self._has_failure else EntryState.DONE)
        execution.lease.write([header])
