"""The Tasks extension: a view of runs, with no state of its own."""

from datetime import timedelta

from django.conf import settings

from mcpplatform.apps.approvals import confirmations
from mcpplatform.apps.catalog import registry
from mcpplatform.apps.concurrency import thread_pool
from mcpplatform.apps.database import clock
from mcpplatform.apps.endpoint.exchange import Exchange
from mcpplatform.apps.runs import cancellation, links, questions, selectors
from mcpplatform.apps.runs.models import Entry, Run
from mcpplatform.apps.runs.states import RunStatus
from mcpplatform.authoring import Caller
from mcpplatform.protocol.client import Client
from mcpplatform.protocol.errors import INTERNAL_ERROR, ProtocolError, malformed, permitted, quote
from mcpplatform.protocol.requests import Request
from mcpplatform.protocol.versions import CALL_TOOL
from mcpplatform.protocol.wire import JsonObject

FASTEST_POLL = timedelta(milliseconds=100)
SLOWEST_POLL = timedelta(seconds=5)
# Polling at a tenth of the time already spent makes a result at most a tenth late.
POLL_SHARE = 0.1
_MILLISECOND = timedelta(milliseconds=1)


async def get(exchange: Exchange, caller: Caller, request: Request) -> JsonObject:
    run = await thread_pool.query(load, caller, _task_id(request))
    if run.questions:  # Its user may have been given a sign-in since.
        run = await thread_pool.query(confirmations.move_to_console, run)
    exchange.deliver(run)
    return detail(run, request.client)


async def update(_exchange: Exchange, caller: Caller, request: Request) -> JsonObject:
    task_id, responses = _task_id(request), request.params.input_responses
    if responses is None:
        raise malformed("tasks/update needs params.inputResponses.")
    await thread_pool.query(_answer, caller, task_id, responses)
    return {}


async def cancel(exchange: Exchange, caller: Caller, request: Request) -> JsonObject:
    run = await thread_pool.query(_cancel, caller, _task_id(request))
    if not run.took_effect:  # The reply is empty, so it tells of nothing that was done.
        exchange.deliver(run)
    return {}


def _task_id(request: Request) -> str:
    request.client.require(["tasks"])
    return request.params.task_id or ""


def find(caller: Caller, task_id: str) -> Run | None:
    """The caller's task with this id.

    Only a run that has left its request behind has been handed out as a task.
    """
    run = selectors.find(caller, task_id)
    return run if run and run.detached and run.method == CALL_TOOL else None


def _answer(caller: Caller, task_id: str, responses: JsonObject) -> None:
    receipt = questions.record(load(caller, task_id).id, responses, as_task=True)
    if receipt.problems:
        details = "; ".join(f"{name}: {problem}" for name, problem in receipt.problems.items())
        raise ProtocolError(f"These answers were not accepted, and are still awaited. {details}.")


def _cancel(caller: Caller, task_id: str) -> Run:
    return cancellation.cancel(load(caller, task_id).id, by=caller.username)


def load(caller: Caller, task_id: str) -> Run:
    run = find(caller, task_id)
    if run is None:
        raise ProtocolError(f"There is no task {quote(task_id)}, or it has expired.")
    return run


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
    task = summary(run.open())
    if task["status"] == "completed":
        tool = registry.current().find(run.method, run.name, None)
        task["result"] = {
            **(tool.refit(run.result) if tool else run.result),
            "resultType": "complete",
        }
    elif task["status"] == "failed":
        error = run.error or _fault_as_error(run)
        task["error"] = {**error, "code": permitted(error["code"])}
        task["statusMessage"] = task["error"]["message"]
    elif task["status"] == "cancelled":
        task["statusMessage"] = run.result["content"][0]["text"]  # It says what stays done.
    elif task["status"] == "input_required":
        # What the call that began the task declared still counts.
        asked = _asked(run)
        needs = map(questions.capability, asked)
        undeclared = (need for need in needs if not Client(**run.client).supports(need))
        client.require(undeclared, confirmations.remedy(run))
        task["inputRequests"] = {questions.task_key(q): questions.as_request(q) for q in asked}
    return task


def _status(run: Run) -> str:
    if run.status == RunStatus.CANCELLED:
        return "cancelled"
    if run.finished:
        return "failed" if run.error or run.fault else "completed"
    return "input_required" if _asked(run) else "working"


def _asked(run: Run) -> list[Entry]:
    return links.for_client(run, Client(**run.client)) if run.questions else []


def _fault_as_error(run: Run) -> JsonObject:
    message = run.result["content"][0]["text"]
    return ProtocolError(message, code=INTERNAL_ERROR, data={"reference": run.fault}).to_wire()
