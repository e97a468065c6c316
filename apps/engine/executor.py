"""Moving a run: claim it, execute it until it ends or must wait, and let go of it."""

import asyncio
import logging
import time
from contextlib import nullcontext
from contextvars import ContextVar
from copy import copy
from datetime import timedelta
from typing import Any

from django.db import connection

from mcpplatform.apps.access import callers
from mcpplatform.apps.approvals import confirmations, decisions
from mcpplatform.apps.approvals.models import Confirmation
from mcpplatform.apps.catalog import registry
from mcpplatform.apps.concurrency import event_loop
from mcpplatform.apps.database import clock, connections
from mcpplatform.apps.engine import (
    children,
    compatibility,
    events,
    gates,
    outcomes,
    parallel,
    steps,
    sticky,
    undo,
    waits,
)
from mcpplatform.apps.engine.active_runs import active
from mcpplatform.apps.engine.execution import Abandoned, Cancelled, Execution, Released, authorize
from mcpplatform.apps.engine.outcomes import Outcome
from mcpplatform.apps.engine.sessions import NOBODY, Channel
from mcpplatform.apps.limits import memory
from mcpplatform.apps.runs import (
    cancellation,
    doubt,
    effects,
    endings,
    leases,
    selectors,
    transitions,
    usage,
)
from mcpplatform.apps.runs.leases import Lease, LeaseLost
from mcpplatform.apps.runs.models import Entry, Run
from mcpplatform.apps.runs.states import Awaiting, EntryState, Kind, RunStatus
from mcpplatform.apps.runs.stored_results import RESULT_OF
from mcpplatform.apps.telemetry import logs, tracing
from mcpplatform.apps.traffic.signals import EXECUTION
from mcpplatform.authoring import Decision, Declined, Expired
from mcpplatform.authoring.errors import Halted, Misuse, Stop
from mcpplatform.backend import Arguments, Backend, ToolSpec, Unavailable, Value
from mcpplatform.protocol import wire
from mcpplatform.protocol.errors import INTERNAL_ERROR
from mcpplatform.protocol.wire import JsonObject
from mcpplatform.serialization import exceptions, results
from mcpplatform.sessions import Step, StepKind

# The execution whose workflow is running in this context, inside a step or not.
current_workflow: ContextVar[Execution | None] = ContextVar("current_workflow", default=None)

MEMORY_RETRY = timedelta(seconds=2)
_ANY_END = (Stop, LeaseLost, Exception, SystemExit, asyncio.CancelledError, BaseExceptionGroup)

logger = logging.getLogger("mcpplatform.runs")


class RunExecution(Execution):
    """An `Execution` with its steps and waits.

    A new kind of step or wait is a function of `steps` or `waits`, named here.
    """

    step = steps.perform
    parallel = parallel.perform
    on_failure = undo.register
    undo = undo.perform
    call = sticky.resumable(children.call)
    ask = sticky.resumable(waits.ask)  # type: ignore[arg-type]
    relay = waits.relay  # type: ignore[assignment]
    visit = waits.visit
    approval = sticky.resumable(waits.approval)
    sleep = sticky.resumable(waits.sleep)
    detach = waits.detach

    @property
    def approvers(self) -> tuple[str, ...]:
        approvals = (entry for entry in self.journal.entries if entry.kind == Kind.APPROVAL)
        given = (Decision(**entry.value) for entry in approvals if entry.state == EntryState.DONE)
        return tuple(dict.fromkeys(name for decision in given for name in decision.approvers))

    event_url = events.address
    event = sticky.resumable(events.wait)


def tool_to_take(run: Run) -> Backend | None:
    """The backend of the queued `run`, or None if it must be left to another process."""
    tool = registry.current().at_version(run.method, run.name, run.version)
    if tool is None or (tool.is_remote and tool.spec.team != run.team):
        return None
    tool = compatibility.best_for(run, tool)
    return tool if compatibility.may_take(run, tool) else None


def advance(run: Run, channel: Channel = NOBODY) -> Run:
    """Claim a queued run and execute it.

    Does nothing unless `run` is queued. Returns the run as this process last knew it.
    """
    tool = tool_to_take(run) if run.status == RunStatus.QUEUED else None
    return take(run, tool, channel) if tool else run


def take(run: Run, tool: Backend, channel: Channel = NOBODY) -> Run:
    """`advance`, for a caller that has the run's `tool_to_take` already."""
    lease = None if sticky.hand_over(run) or active.draining.is_set() else leases.claim(run)
    return execute(lease, tool, channel) if lease else run


def execute(
    lease: Lease, tool: Backend, channel: Channel, arguments: Arguments | None = None
) -> Run:
    """Execute a run that is already claimed. `arguments` spares a new run reading them back."""
    run, began = lease.run.open(), time.monotonic()
    about = {"run_id": run.id, "team": run.team, "tool": tool.spec.name}
    logs.about.set(about | ({"trace_id": run.trace["traceparent"][3:35]} if run.trace else {}))
    event_loop.toolset_threads.set(event_loop.of_toolset(run.toolset))
    active.add(lease)
    try:
        with tracing.span(f"run {tool.spec.name}", {"mcpplatform.run": run.id}, run.trace) as span:
            if not run.ending:
                execution = _resume(lease, tool, channel)
                if ending := _conclude(execution, arguments):
                    _finish(execution, *ending)
            if run.ending and run.status == RunStatus.RUNNING:
                _undo(_resume(lease, tool, channel))
            if run.status in (RunStatus.FAILED, RunStatus.IN_DOUBT):
                tracing.fail(span, str(run.status))
    except LeaseLost:
        for step in lease.unsaved:
            if step.kind == Kind.STEP:
                doubt.finish_late(step)
        active.reach("lease lost", lease)
        return selectors.load(run.id) or run
    except Abandoned as stop:
        error = stop.__cause__ or stop
        raise error from error.__cause__  # The driver's error says whether it is an outage.
    finally:
        active.remove(lease)
        usage.count(run, EXECUTION, seconds=time.monotonic() - began)
    return run


def _resume(lease: Lease, tool: Backend, channel: Channel) -> Execution:
    run, stop = lease.run, None
    is_new = lease.epoch == 1 and not run.ending
    entries = [] if is_new else list(Entry.objects.filter(run=run))
    try:
        caller = authorize(run)
    except Halted as halt:
        caller = callers.former(run.user, run.credential, run.client_id)
        last = entries[-1] if entries else None
        # That step may have been its last. Any further one would check access again.
        if not (
            run.ending or (last and last.kind in effects.STEPS and last.state == EntryState.DONE)
        ):
            stop = halt
    active.add(lease, execution := RunExecution(lease, tool, caller, channel, entries))
    execution.stop = stop
    return execution


def _conclude(
    execution: Execution, arguments: Arguments | None
) -> tuple[RunStatus, Outcome] | None:
    """How the run ends, or None if it has been put to wait."""
    spec, weight = execution.spec, 0
    try:
        if execution.stop:
            raise execution.stop
        if execution.channel is NOBODY:
            weight = _reserve_memory(execution)
        execution.begin(arguments or _restored(execution))
        if execution.run.fingerprint != spec.fingerprint:
            with execution.using_database():
                compatibility.adopt(execution)
        with execution.at_gates():
            gates.pass_all(execution)
        if spec.is_workflow:
            result = invoke_workflow(execution)
        else:
            body = Step(_kind_of_body(spec), effects.BODY, lambda: Value(_invoke(execution)))
            value, failure = steps.perform(execution, body, is_body=True)
            if value is None:
                raise exceptions.rebuild(failure or {}, "")
            result = value.shown
        execution.journal.require_all_met()
        if execution.stop:
            raise execution.stop
    except _ANY_END as error:
        return _ending(execution, execution.stop or error)
    finally:
        if weight:
            memory.background_runs.remove(weight)
    if execution.saw_cancel:
        return _ending(execution, Cancelled())
    return RunStatus.COMPLETED, Outcome(result)


def _reserve_memory(execution: Execution) -> int:
    """The weight that the run now counts for. If there is no room for it, the run waits."""
    weight = memory.weigh(wire.encode(execution.run.arguments))
    if weight < memory.HEAVY:
        return 0
    if not memory.background_runs.add(weight):
        with execution.using_database():
            note = "It has large arguments, and waits for other such calls to end."
            execution.suspend(Awaiting.RETRY, clock.now() + MEMORY_RETRY, note=note)
    return weight


def _invoke(execution: Execution) -> JsonObject:
    result = execution.tool.invoke(execution.arguments, execution)
    return results.bounded(result, writes=execution.spec.writes)


def _restored(execution: Execution) -> Arguments:
    with execution.using_database():
        try:
            return compatibility.restore(execution.run, execution.tool)
        except (Halted, Unavailable) as stop:
            problem = stop
    gates.raise_any_refusal(execution)  # That tells the caller more.
    raise problem


def _kind_of_body(spec: ToolSpec) -> StepKind:
    if spec.atomic:
        return "atomic_step"
    return "idempotent_step" if spec.idempotent or spec.read_only else "step"


def invoke_workflow(execution: Execution) -> JsonObject:
    token = current_workflow.set(execution)
    try:
        with connection.execute_wrapper(execution.refuse_stray_writes):
            return _invoke(execution)
    finally:
        current_workflow.reset(token)


def _ending(execution: Execution, error: BaseException) -> tuple[RunStatus, Outcome] | None:
    run = execution.run
    try:
        if isinstance(error, asyncio.CancelledError) and execution.should_stop:
            execution.check_caller()
        elif isinstance(error, Unavailable):
            execution.wait_for_backend(error)
    except Stop as stop:
        error = stop
    if _has_let_go(error):
        return None
    if isinstance(error, Cancelled) or execution.saw_cancel:
        return RunStatus.CANCELLED, outcomes.of_message(
            cancellation.MESSAGE, run.method, INTERNAL_ERROR
        )
    if isinstance(error, Misuse):
        logger.error("%s of %r: %s", run.id, run.name, run.mask(str(error)))
        return RunStatus.FAILED, outcomes.of_message(str(error), run.method, INTERNAL_ERROR)
    if isinstance(error, Halted):
        return RunStatus.FAILED, outcomes.of_message(str(error), run.method)
    outcome = outcomes.of_error(
        error, execution.spec, run.name, run_id=run.id, hidden=execution.hidden
    )
    confirmation, position = execution.declined or (None, None)
    # A child's parent goes on without it, so it must not be set going again.
    if isinstance(error, Declined) and position == execution.journal.position and not run.parent_id:
        outcome = outcome._replace(confirmation=confirmation)
    return RunStatus.EXPIRED if isinstance(error, Expired) else RunStatus.FAILED, outcome


def _has_let_go(error: BaseException) -> bool:
    """Whether the run has been put to wait. Raises if this process has lost it."""
    if isinstance(error, LeaseLost | Abandoned) or connections.is_outage(error):
        raise error
    return isinstance(error, Released)


def _undo(execution: Execution) -> None:
    """End a run whose ending is stored: first the tool that it called, then its undo steps."""
    entries = execution.journal.entries
    try:
        try:
            if call := endings.open_call(entries):
                children.withdraw(execution, call)
                return _undo(_resume(execution.lease, execution.tool, execution.channel))
            if execution.spec.is_workflow:
                with execution.using_database():
                    execution.begin(compatibility.restore(execution.run, execution.tool))
                invoke_workflow(execution)
        except Unavailable as away:
            execution.wait_for_backend(away)
    except _ANY_END as error:
        # `stop` may be only the end of the replay, with the runner lost after that.
        if _has_let_go(error) or _has_let_go(execution.stop or error):
            return None
    execution.lease.unsaved, changes = undo.conclude(entries, undo.NOT_REACHED)
    return _finish(execution, *undo.stored_ending(execution.run), **changes)


def _finish(execution: Execution, status: RunStatus, outcome: Outcome, **changes: Any) -> None:
    run, entries, lease = execution.run, execution.journal.entries, execution.lease
    changes["took_effect"] = run.took_effect
    is_failing = status != RunStatus.COMPLETED and not execution.is_undoing
    if is_failing and endings.has_open_undo_or_call(entries):
        ending = endings.postponed(status, outcome.result, outcome.error, outcome.fault)
        lease.write(lease.unsaved, **changes, **ending)
        lease.unsaved = []
        return
    if status != RunStatus.COMPLETED and (run.took_effect or execution.is_undoing):
        changes["broke_off"] = any(map(effects.broke_off, entries))
        if execution.spec.names_steps:
            outcome = outcomes.extended(outcome, effects.describe(entries))
    # A workflow's exported journal is replayed even when it has completed.
    is_authors = execution.spec.is_workflow and execution.spec.names_steps
    result = outcome.result if status == RunStatus.COMPLETED and not is_authors else None
    superseded = _without_copy(entries, result) if result else []
    if any(entry.kind == Kind.APPROVAL and entry.value for entry in entries):
        lease.save_steps()  # It outlasts an outage, which the next query would not.
        outcome = outcomes.with_notes(outcome, decisions.notes_for_caller(run))
    if confirmation := outcome.confirmation:
        confirmation.status = Confirmation.Status.DISMISSED
        outcome = outcomes.extended(outcome, confirmations.dismissed_note(confirmation))
        changes["due_at"] = confirmation.expires_at  # Until then, it can be set going again.
    changes |= {"result": outcome.result, "error": outcome.error, "fault": outcome.fault}
    with transitions.locked(run.id) if confirmation else nullcontext():
        lease.release(status, [*lease.unsaved, *superseded], **changes)
        if confirmation:
            confirmation.save()


def _without_copy(entries: list[Entry], result: JsonObject) -> list[Entry]:
    """The last step as it is to be stored, if its value is the large result of a completed run.

    That is a plain tool's body, or the request to an upstream.
    """
    last = next((entry for entry in reversed(entries) if entry.kind in effects.STEPS), None)
    if not (last and isinstance(last.value, dict) and "content" in last.value):
        return []
    parts = ("content", "structuredContent")
    if not results.is_large(result) or any(last.value.get(p) != result.get(p) for p in parts):
        return []
    last = copy(last)  # If the lease is lost, the step itself must still have its value.
    last.value, last.sealed = {RESULT_OF: last.run_id}, ""
    return [last]
