"""Whether a run's caller has had its outcome. Until then, an identical call joins the run.

It is recorded only after the reply has been written to an open connection. Recording it with the
result would be quicker, but a crash in between would then let the retry run again.
"""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from mcpplatform.apps.database import clock, group_commit, statements
from mcpplatform.apps.runs.models import Run
from mcpplatform.protocol.versions import CALL_TOOL

# The official Python client drops an event of over 1 MiB, and reports that the call failed.
MAX_EVENT_BYTES = 1_000_000


class Delivery(NamedTuple):
    run_id: str
    status: str
    at: float  # Just before the reply is written, so that any reaction to it comes later.


def of(run: Run) -> list[Delivery]:
    """What to record once a reply that tells how `run` stands has been written."""
    is_first = run.finished and run.delivered_at is None and run.method == CALL_TOOL
    return [Delivery(run.id, str(run.status), clock.timestamp())] if is_first else []


def in_event(deliveries: Sequence[Delivery], message: bytes | None) -> Sequence[Delivery]:
    """Those that still count if their `message` goes as an event on a stream."""
    return deliveries if len(message or b"") <= MAX_EVENT_BYTES else ()


def record(deliveries: Iterable[Delivery]) -> None:
    """Store these deliveries, without blocking."""
    for run_id, status, at in deliveries:
        delivered = {"delivered_at": datetime.fromtimestamp(at, UTC)}
        group_commit.commit_later(
            [statements.update(Run, delivered, {"id": run_id, "status": status})]
        )
