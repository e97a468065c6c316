"""Waiting for approvers: at a tool's gate, under a policy, or in the middle of a workflow."""

import logging
from collections.abc import Callable
from dataclasses import replace
from types import MappingProxyType

from apps.approvals import decisions, in_force, outbox
from apps.approvals.models import ApprovalRequest
from apps.authoring import Approval, Decision
from apps.authoring.options import MAX_QUORUM, is_quorum
from apps.catalog.rules import is_slug
from apps.engine import waits
from apps.engine.execution import Execution
from apps.engine.stops import Misuse
from apps.protocol.errors import quote
from apps.runs.models import Entry
from apps.runs.states import Awaiting, Kind, State
from apps.runtime import canonical, clock
from apps.runtime.scrubbing import scrub

GATE = "approval"

logger = logging.getLogger("mcpplatform.runs")


def pass_gate(execution: Execution, approval: Approval, message: str) -> None:
    wait(execution, GATE, replace(approval, message=message), gate=True)


def pass_policies(execution: Execution, message: Callable[[], str]) -> None:
    """The policies that bind a run are those in force when its body is about to begin.

    Each is a journal entry from when it is asked, so removing it releases nothing. Once the
    journal goes beyond them, the body has begun, and replay looks at no policy again.
    """
    journal, met = execution.journal, set()
    while (entry := journal.upcoming) and _is_policy(entry):
        wait(execution, entry.name, Approval(entry.request["team"]), gate=True)
        met.add(entry.name)
    if journal.replaying:
        return
    if in_force.is_stale():
        with execution.busy("policies"):
            in_force.load_if_stale()
    for policy in in_force.binding(execution.operation, execution.values):
        if policy.id not in met:
            terms = Approval(policy.team, None, message(), policy.expires, policy.quorum)
            wait(execution, policy.id, terms, gate=True, policy_id=policy.id)


def wait(
    execution: Execution,
    name: str,
    terms: Approval,
    *,
    gate: bool = False,
    policy_id: str | None = None,
) -> Decision | None:
    """A gate's text follows from the run's arguments, so it is not an input to compare."""
    terms = replace(terms, team=terms.team or execution.operation.toolset.team)
    with execution.busy(name):
        waits.require_tool(execution, "an approval")
        if not is_quorum(terms.quorum):
            raise Misuse(f"quorum must be a whole number from 1 to {MAX_QUORUM}.")
        if not is_slug(terms.team):
            raise Misuse(f"{quote(terms.team)} cannot be the name of an approving team.")
        inputs = canonical.digest([terms.team, "" if gate else terms.message])
        entry, is_new = execution.journal.meet(Kind.APPROVAL, name, inputs)
        if is_new:
            execution.before_new_work()
            if _is_needed(execution, terms):
                _request(execution, entry, terms, policy_id)
            if seen := execution.store.revisions({}):  # It was waived for that state only.
                entry.request = {"seen": seen}
            entry.end(State.DONE)
            execution.lease.write([entry])
        if entry.state == State.DONE:
            waits.hold_to_what_was_seen(execution, entry)
            return Decision(**entry.value) if entry.value else None
    raise waits.refusal(entry)


def _is_policy(entry: Entry) -> bool:
    return entry.kind == Kind.APPROVAL and "policy" in (entry.request or {})


def _is_needed(execution: Execution, terms: Approval) -> bool:
    try:
        return terms.when is None or bool(terms.when(MappingProxyType(execution.values)))
    except Exception as error:
        name = execution.run.name
        logger.warning("when= of %s raised %s, so it needs approval.", name, type(error))
        return True


def _request(execution: Execution, entry: Entry, terms: Approval, policy_id: str | None) -> None:
    run, message = execution.run, str(terms.message)
    workspaces = execution.store.snapshot(execution.handles)
    seen = execution.store.revisions(workspaces)
    entry.request = {"message": message, "team": terms.team, "seen": seen}
    if policy_id:
        entry.request["policy"] = policy_id
    request = ApprovalRequest(
        run_id=run.id,
        position=entry.position,
        requester_id=run.user_id,
        tool=run.name,
        team=str(terms.team),
        quorum=terms.quorum,
        policy_id=policy_id,
        message=message,
        workspaces=workspaces,
        expires_at=clock.now() + terms.expires,
    )

    def store() -> None:
        request.save(force_insert=True)
        outbox.note_request(request, scrub(message, execution.hidden))

    note = decisions.waiting_note(request)
    execution.suspend(
        Awaiting.APPROVAL, request.expires_at, [entry], store, detached=True, note=note
    )
