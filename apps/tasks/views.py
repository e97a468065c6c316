"""A run as a task."""

from datetime import timedelta

from django.conf import settings

from apps.protocol.client import Client
from apps.protocol.errors import INTERNAL_ERROR, ProtocolError, permitted
from apps.protocol.wire import JsonObject
from apps.runs import answers, questions
from apps.runs.models import Run
from apps.runs.states import Awaiting, Status
from apps.runtime import clock

FASTEST_POLL = timedelta(milliseconds=100)
SLOWEST_POLL = timedelta(seconds=5)
# Polling at a tenth of the time already spent makes a result at most a tenth late.
POLL_SHARE = 0.1
_MILLISECOND = timedelta(milliseconds=1)


def summary(run: Run) -> JsonObject:
    age = (run.finished_at or clock.now()) - run.created_at
    task = {
        "taskId": run.id,
        "status": _status(run),
        "createdAt": run.created_at,
        "lastUpdatedAt": run.updated_at,
        # Retention starts when the run ends, so this grows for as long as the run is alive.
        "ttlMs": (age + settings.MCP_RETENTION) // _MILLISECOND,
        "pollIntervalMs": min(max(age * POLL_SHARE, FASTEST_POLL), SLOWEST_POLL) // _MILLISECOND,
    }
    return {**task, "statusMessage": run.note} if run.note else task


def detail(run: Run, client: Client) -> JsonObject:
    task = summary(run)
    if task["status"] == "completed":
        task["result"] = {**run.result, "resultType": "complete"}
    elif task["status"] == "failed":
        error = run.error or _fault_as_error(run)
        task["error"] = {**error, "code": permitted(error["code"])}
        task["statusMessage"] = task["error"]["message"]
    elif task["status"] == "input_required":
        # What the call that began the task declared still counts.
        needs = map(questions.capability, run.questions)
        client.require(need for need in needs if not Client(**run.client).supports(need))
        task["inputRequests"] = {
            answers.task_key(q): questions.as_request(q) for q in run.questions
        }
    return task


def _status(run: Run) -> str:
    if run.status == Status.CANCELLED:
        return "cancelled"
    if run.finished:
        return "failed" if run.error or run.fault else "completed"
    return "input_required" if run.awaiting == Awaiting.INPUT and run.questions else "working"


def _fault_as_error(run: Run) -> JsonObject:
    message = run.result["content"][0]["text"]
    return ProtocolError(message, code=INTERNAL_ERROR, data={"reference": run.fault}).to_wire()
