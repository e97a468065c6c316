"""The requester's own yes or no, given in the console because their client cannot ask."""

from typing import Any

from django.contrib.auth.models import User

from apps.access import audit, people
from apps.access.errors import InvalidChange, NotAllowed
from apps.approvals import links
from apps.approvals.models import Confirmation
from apps.protocol.client import Client
from apps.protocol.versions import CALL_TOOL
from apps.runs import responses, sweeping, transitions
from apps.runs.models import Entry, Run
from apps.runs.states import State, Status
from apps.runtime import clock

Outcome = Confirmation.Status

_RESPONSES = {
    Outcome.CONFIRMED: {"action": "accept", "content": {responses.CONFIRM_FIELD: True}},
    Outcome.DECLINED: {"action": "decline"},
}


def in_console(method: str, client: Client, user_id: int) -> bool:
    """Whether that is where this caller confirms. Only a tool can answer *pending*."""
    if method != CALL_TOOL or client.supports("elicitation"):
        return False
    return people.can_sign_in(User.objects.get(pk=user_id))


def waiting_note(confirmation: Confirmation) -> str:
    return (
        "It needs the user's confirmation, which this client cannot show. Ask the user to open "
        f"{links.to_page('confirmations', confirmation.id)} and confirm or decline there."
    )


def answer(confirmation: Confirmation, outcome: Confirmation.Status, *, by: User) -> None:
    if confirmation.requester_id != by.pk:
        raise NotAllowed("Only the person who asked can confirm or decline.")
    with transitions.locked(confirmation.run_id) as run:
        sweeping.end_wait_if_due(run)
        confirmation.refresh_from_db()
        if is_open := confirmation.status == Outcome.PENDING:
            for question in Entry.objects.filter(run=run, state=State.WAITING):
                question.end(*responses.read(question, _RESPONSES[outcome]))
                question.save()
            confirmation.status, confirmation.decided_at = outcome, clock.now()
            confirmation.save(update_fields=["status", "decided_at"])
            audit.record(f"confirmation.{outcome}", run.id, by=by, team=run.team)
            transitions.move(run, Status.QUEUED)
    if not is_open:
        raise InvalidChange(f"This is already {confirmation.status}.")


def close_with_wait(run: Run, state: State, **_: Any) -> None:
    outcome = Outcome.EXPIRED if state == State.EXPIRED else Outcome.WITHDRAWN
    pending = Confirmation.objects.filter(run=run, status=Outcome.PENDING)
    pending.update(status=outcome, decided_at=clock.now())
