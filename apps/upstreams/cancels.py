"""Passing on the cancel of a run that no process is executing."""

from typing import Any

from apps.events import bus
from apps.runs.models import Entry, Run
from apps.runs.states import Kind, State, Status
from apps.upstreams import serving


def pass_on(run: Run, **_: Any) -> None:
    """For `waits_closed`, which comes just before the run moves."""
    if (server := serving.server_of(run.version)) is None:
        return
    steps = Entry.objects.filter(run=run, kind__in=(Kind.STEP, Kind.IDEMPOTENT_STEP))
    latest = steps.filter(name__startswith="call", state=State.DONE).order_by("position").last()

    def abandon() -> None:
        if run.status == Status.CANCELLED and latest and isinstance(latest.value, dict):
            server.abandon(latest.value)

    bus.after_commit(abandon)
