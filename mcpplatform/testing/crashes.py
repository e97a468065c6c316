"""Making it look, to the database, as if the process had died inside a step."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, TypeAlias
from unittest import mock

from apps.engine import steps
from apps.engine.attempts import Step
from apps.engine.execution import Execution
from apps.runs.leases import Lease, LeaseLost
from apps.runs.models import Run
from apps.runtime import clock

Moment: TypeAlias = Literal["before", "after"]


class Crash(LeaseLost):
    """The engine writes nothing more for a run that it has lost, which is what dying does."""


def lapse(lease: Lease) -> None:
    """End a lease now, rather than have a test wait for it."""
    lease.give_up()
    Run.objects.filter(pk=lease.run.id, epoch=lease.epoch, status="running").update(
        due_at=clock.now()
    )


@contextmanager
def striking(planned: list[tuple[str, Moment]]) -> Iterator[None]:
    """Each of the `planned` crashes happens once, and is then removed from the list."""
    perform = steps.perform

    def strike(step: Step, moment: Moment) -> None:
        try:
            planned.remove((step.name, moment))
        except ValueError:
            return
        raise Crash

    def doomed(execution: Execution, step: Step) -> Callable[[], Any]:
        def work() -> Any:
            strike(step, "before")
            try:
                value = step.work()
                return execution.wait_for(value) if inspect.isawaitable(value) else value
            finally:
                strike(step, "after")

        return work

    def perform_or_crash(execution: Execution, step: Step) -> Any:
        try:
            return perform(execution, replace(step, work=doomed(execution, step)))
        except Crash:
            lapse(execution.lease)
            raise

    with mock.patch.object(steps, "perform", perform_or_crash):
        yield
