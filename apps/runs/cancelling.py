from typing import Any

from apps.access import audit
from apps.events import bus
from apps.runs import transitions
from apps.runs.models import Run
from apps.runs.states import State, Status

TOPIC = "cancel"


def cancel(run_id: str, *, by: str) -> Run:
    """A step in progress is asked to stop, never made to. A doubt must be settled instead."""
    with transitions.locked(run_id) as run:
        if not run.can_cancel:
            return run
        audit.record("run.cancelled", run.id, by=by, team=run.team)
        if run.status == Status.RUNNING:
            run.cancel_requested = True
            run.save(update_fields=["cancel_requested"])
            bus.publish(TOPIC, run.id)
        else:
            transitions.close_waits(run, State.WITHDRAWN)
            transitions.move(run, Status.CANCELLED, **ending(run))
        return run


def ending(run: Run) -> dict[str, Any]:
    done = " Steps that had finished stay done." if run.took_effect else ""
    return transitions.failure(run, f"The call was cancelled.{done}")
