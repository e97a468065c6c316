"""Approving and rejecting. The run's row lock makes one decision of any number of clicks."""

from typing import Any

from django.contrib.auth.models import User

from apps.access import audit, people
from apps.access.errors import InvalidChange, NotAllowed
from apps.approvals.models import ApprovalRequest
from apps.protocol.wire import JsonObject
from apps.runs import oversight, sweeping, transitions
from apps.runs.models import Entry, Run
from apps.runs.states import State, Status
from apps.runtime import clock
from apps.runtime.storage import Stored

MAX_REASON = 2000

Outcome = ApprovalRequest.Status


def obstacle(approval: ApprovalRequest, user: User) -> str | None:
    """Why `user` may not decide this, or None if they may."""
    if approval.run.user_id == user.pk:
        return "You asked for this, so someone else must decide."
    if not people.decides_for(user, approval.team):
        return f"Only an approver of the team {approval.team} can decide this."
    return None


def history(approval: ApprovalRequest, viewer: User) -> list[JsonObject]:
    """What the run had already done when it asked."""
    lines = oversight.journal(approval.run, viewer)
    return [line for line in lines if line["position"] < approval.position]


def approve(approval: ApprovalRequest, *, by: User, reason: str = "") -> ApprovalRequest:
    return _decide(approval, Outcome.APPROVED, by, reason)


def reject(approval: ApprovalRequest, *, by: User, reason: str = "") -> ApprovalRequest:
    return _decide(approval, Outcome.REJECTED, by, reason)


def close_with_wait(run: Run, state: State, **_: Any) -> None:
    outcome = Outcome.EXPIRED if state == State.EXPIRED else Outcome.WITHDRAWN
    for approval in ApprovalRequest.objects.filter(run=run, status=Outcome.PENDING):
        approval.status, approval.decided_at = outcome, clock.now()
        approval.save(update_fields=["status", "decided_at"])
        _record(approval, run, by=None)


def _decide(approval: ApprovalRequest, outcome: str, by: User, reason: str) -> ApprovalRequest:
    if problem := obstacle(approval, by):
        raise NotAllowed(problem)
    if len(reason) > MAX_REASON:
        raise InvalidChange(f"A reason can have at most {MAX_REASON} characters.")
    with transitions.locked(approval.run_id) as run:
        sweeping.end_wait_if_due(run)
        approval.refresh_from_db()
        if is_open := approval.status == Outcome.PENDING:
            approval.status, approval.reason = outcome, reason
            approval.decided_by, approval.decided_at = by, clock.now()
            approval.save()
            _resume(run, approval, by)
    if not is_open:
        raise InvalidChange(f"This request is already {approval.status}.")
    return approval


def _resume(run: Run, approval: ApprovalRequest, by: User) -> None:
    entry = Entry.objects.get(run=run, position=approval.position)
    state = State.DONE if approval.status == Outcome.APPROVED else State.REJECTED
    entry.end(state, Stored({"by": by.username, "reason": approval.reason}, ""))
    entry.save()
    _record(approval, run, by=by)
    transitions.move(run, Status.QUEUED)


def _record(approval: ApprovalRequest, run: Run, *, by: User | None) -> None:
    detail = {"approval": approval.id} | ({"reason": approval.reason} if approval.reason else {})
    audit.record(f"approval.{approval.status}", run.id, by=by, team=approval.team, **detail)
