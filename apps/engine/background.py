"""Executing queued runs in this process, on threads that no request is waiting for."""

import threading
from collections.abc import Collection
from contextlib import suppress

from apps.engine import advance
from apps.engine.execution import draining
from apps.runs import lookup
from apps.runs.models import Run
from apps.runs.states import Status
from apps.runtime import clock, connections
from apps.runtime.lanes import Lane

# Beyond this, runs wait in the database, where any process can take them.
MAX_BACKLOG = 2000


class Runner:
    def __init__(self, threads: int, queues: Collection[str] | None = None) -> None:
        """`threads` is for each toolset. With no `queues`, it serves all of them."""
        self._threads = threads
        self.queues = queues
        self._lanes: dict[str, Lane] = {}
        self._offered: set[str] = set()
        self._lock = threading.Lock()

    def offer(self, run: Run) -> None:
        self._offer(run.id, run.toolset)

    def offer_ids(self, run_ids: Collection[str]) -> None:
        queued = Run.objects.filter(pk__in=run_ids, status=Status.QUEUED).order_by("id")
        connections.drop_if_dead()
        # The sweeper will find them when the database is back.
        with suppress(*connections.DATABASE_AWAY):
            for run_id, toolset in queued.values_list("id", "toolset"):
                self._offer(run_id, toolset)

    def collect_overdue(self) -> None:
        """Take up the runs whose doorbell was lost, or rang in a process that is busy or gone."""
        overdue = Run.objects.filter(status=Status.QUEUED, due_at__lte=clock.now())
        if self.queues is not None:
            overdue = overdue.filter(queue__in=self.queues)
        # By tool, so that runs which this process cannot take hide none that it can.
        for kind in overdue.values("toolset", "method", "name", "version").distinct():
            lane = self._lane(kind["toolset"])
            able = advance.operation_for(kind["method"], kind["name"], kind["version"])
            if able and lane.unfinished < MAX_BACKLOG // 2:
                oldest = overdue.filter(**kind).order_by("due_at")[: MAX_BACKLOG // 2]
                for run_id in oldest.values_list("id", flat=True):
                    self._offer(run_id, kind["toolset"])

    def _offer(self, run_id: str, toolset: str) -> None:
        lane = self._lane(toolset)
        with self._lock:
            if draining.is_set() or run_id in self._offered or lane.unfinished >= MAX_BACKLOG:
                return
            self._offered.add(run_id)
        lane.submit(self._take, run_id)

    def _take(self, run_id: str) -> None:
        with self._lock:
            self._offered.discard(run_id)
        if not draining.is_set() and (run := lookup.load(run_id)):
            advance.advance(run)

    def _lane(self, toolset: str) -> Lane:
        with self._lock:
            if toolset not in self._lanes:
                self._lanes[toolset] = Lane(f"{toolset} (background)", self._threads)
            return self._lanes[toolset]
