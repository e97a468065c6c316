"""Sticky execution: a workflow that waits often and briefly goes on in place, with no replay.

A replay takes time in proportion to the journal, so a thousand waits would take quadratic time.
The wait is stored and the lease given up as always. The thread then stays for a moment, and claims
the run again if the wait ends. Any other process may still take the run first.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from mcpplatform.apps.approvals import policy_cache
from mcpplatform.apps.catalog import registry
from mcpplatform.apps.database import clock, connections
from mcpplatform.apps.engine.active_runs import active
from mcpplatform.apps.engine.execution import Execution, Released
from mcpplatform.apps.engine.sessions import NOBODY
from mcpplatform.apps.events import bus
from mcpplatform.apps.runs import expiry, leases, selectors, transitions
from mcpplatform.apps.runs.models import Entry, Run
from mcpplatform.apps.runs.states import Awaiting, RunStatus

P = ParamSpec("P")
R = TypeVar("R")

# Most workflows wait a few times and for long. They never hold a thread while they wait.
AFTER_REPLAYS = 20
LONGEST_STAY = timedelta(seconds=5)
MAX_THREADS = 8  # In a process.
TICK = 0.25

_places = threading.BoundedSemaphore(MAX_THREADS)
_staying: dict[str, threading.Event] = {}


def resumable(
    wait: Callable[Concatenate[Execution, P], R],
) -> Callable[Concatenate[Execution, P], R]:
    @wraps(wait)
    def waiting(execution: Execution, /, *args: P.args, **kwargs: P.kwargs) -> R:
        is_frequent = execution.lease.epoch > AFTER_REPLAYS and execution.channel is NOBODY
        if not is_frequent or execution.journal.replaying or execution.busy_with:
            return wait(execution, *args, **kwargs)
        position = execution.journal.position
        with _listening(execution) as news:
            while True:
                try:
                    return wait(execution, *args, **kwargs)
                except Released:
                    if not (news and _stay(execution, news, position)):
                        raise

    return waiting


def hand_over(run: Run) -> bool:
    """Whether a thread of this process is staying for the run, and has now been told."""
    if news := _staying.get(run.id):
        news.set()
    return news is not None


@contextmanager
def _listening(execution: Execution) -> Iterator[threading.Event | None]:
    """From before the wait is stored, since it may end at once. None if there is no room."""
    if not _places.acquire(blocking=False):
        yield None
        return
    news = _staying[execution.id] = threading.Event()

    def on_event(_: object) -> None:
        news.set()

    bus.subscribe(topic := transitions.topic(execution.id), on_event)
    try:
        yield news
    finally:
        bus.unsubscribe(topic, on_event)
        _staying.pop(execution.id, None)
        _places.release()
        if not execution.lease.wanted:  # Its wake-up may have been handed to this thread.
            transitions.wake(execution.run)


def _stay(execution: Execution, news: threading.Event, position: int) -> bool:
    """Returns whether the run is this thread's again, with its journal back at `position`."""
    left, lease = execution.run, execution.lease
    lease.give_up()
    if left.awaiting == Awaiting.TIMER and left.due_at and left.due_at > clock.now() + LONGEST_STAY:
        return False
    with suppress(*connections.DATABASE_AWAY), execution.doing_own_work():
        run = _end_of_wait(execution, news)
        if run and _may_go_on(execution, run) and leases.claim_again(lease, run):
            newer = Entry.objects.filter(run=run, position__gte=position)
            execution.go_on_from(position, list(newer))
            return True
    return False


def _end_of_wait(execution: Execution, news: threading.Event) -> Run | None:
    """The run, if it is queued in time and nobody else has had it."""
    deadline = time.monotonic() + LONGEST_STAY.total_seconds()
    while time.monotonic() < deadline and not active.draining.is_set():
        news.clear()
        run = selectors.load(execution.id)
        if run is None or run.epoch != execution.lease.epoch:
            return None
        if run.status != RunStatus.WAITING:
            return run if run.status == RunStatus.QUEUED else None
        left = (run.due_at - clock.now()).total_seconds() if run.due_at else TICK
        if left <= 0:
            expiry.act_if_due(run.id)
        connections.drop_if_surplus()
        news.wait(min(max(left, TICK / 100), TICK))
    return None


def _may_go_on(execution: Execution, run: Run) -> bool:
    """Not if a replay would do more than this: undo, run new code, or meet a new policy."""
    tool = execution.tool
    if run.ending or registry.current().at_version(run.method, run.name, run.version) is not tool:
        return False
    policy_cache.load_if_stale()
    return run.started or not policy_cache.guards(tool)
