"""Lets a requester confirm or decline in the console, when their client cannot ask them."""

import shlex
from collections.abc import Iterable
from typing import Any

from django.contrib.auth.models import User

from mcpplatform.apps.access import service_accounts
from mcpplatform.apps.access.errors import InvalidChange, NotAllowed
from mcpplatform.apps.approvals.models import Confirmation
from mcpplatform.apps.database import clock
from mcpplatform.apps.runs import evidence, expiry, links, questions, selectors, transitions
from mcpplatform.apps.runs.models import Entry, Run
from mcpplatform.apps.runs.states import Awaiting, EntryState, Kind, RunStatus
from mcpplatform.protocol import replies
from mcpplatform.protocol.client import Client
from mcpplatform.protocol.versions import CALL_TOOL

Outcome = Confirmation.Status

_RESPONSES = {
    Outcome.CONFIRMED: {"action": "accept", "content": {replies.CONFIRM_FIELD: True}},
    Outcome.DECLINED: {"action": "decline"},
}


def in_console(method: str, client: Client, user_id: int) -> bool:
    """Whether this caller confirms in the console."""
    return not client.supports("elicitation") and can_use_console(method, user_id)


def can_use_console(method: str, user_id: int) -> bool:
    """Whether the caller could confirm there. Only a tool's call can wait for that."""
    return method == CALL_TOOL and service_accounts.can_confirm(user_id)


def no_sign_in_note(username: str) -> str:
    return (
        f"The user could confirm in the console instead, but {username} has no console sign-in. "
        "An administrator can give them a password under People in the console, or with "
        f"`mcpplatform user add {shlex.quote(username)} --password-stdin`. "
        "A service account needs an owner who can sign in."
    )


def remedy(run: Run) -> str:
    """What to add when a client is refused because it cannot show the run's open questions."""
    notes = [no_sign_in_note(run.lacks_sign_in)] if run.lacks_sign_in else []
    if run.took_effect:
        notes.append(f"Some of the call's steps are done, and it waits as run {run.id}.")
    if notes:
        notes.append("Once that is put right, send the very same request again.")
    return " ".join(notes)


def move_to_console(run: Run) -> Run:
    """Queue a run whose user has got a sign-in since it asked, so that its replay asks there.

    `run` has its questions loaded, and so has the result.
    """
    if not run.questions or run.lacks_sign_in or run.questions[0].is_gate:
        return run
    if not selectors.belongs_in_console(run):
        return run
    with transitions.locked(run.id) as latest:
        if latest.awaiting == Awaiting.INPUT and latest.round == run.round:
            transitions.move(latest, RunStatus.QUEUED)
        return selectors.with_questions(latest)


def dismissed_note(confirmation: Confirmation) -> str:
    return (
        "Tell the user, and do not call it again. If their client never showed them the question, "
        f"they can confirm it at {links.to_page('confirmations', confirmation.id)} and "
        f"then {replies.poll(confirmation.run_id)} gives the outcome."
    )


def waiting_note(confirmation: Confirmation) -> str:
    owner = service_accounts.owner_of(confirmation.requester_id)
    who = f"{owner.username}, who owns this account," if owner else "the user"
    return (
        f"It needs the user's confirmation, which this client cannot show. Ask {who} to open "
        f"{links.to_page('confirmations', confirmation.id)} and confirm or decline there."
    )


def answer(confirmation: Confirmation, outcome: Confirmation.Status, *, by: User) -> None:
    if confirmation.requester_id not in service_accounts.answered_for_by(by):
        raise NotAllowed("Only the person who asked, or the owner, can confirm or decline.")
    with transitions.locked(confirmation.run_id) as run:
        expiry.end_wait_if_due(run)
        confirmation.refresh_from_db()
        if is_open := confirmation.status in (Outcome.PENDING, Outcome.DISMISSED):
            if confirmation.status == Outcome.PENDING:
                asked = Entry.objects.filter(run=run, kind=Kind.CONFIRM, state=EntryState.WAITING)
                _resume(run, asked, outcome)
            elif outcome == Outcome.CONFIRMED:
                _reopen(run, confirmation)
            else:
                Run.objects.filter(pk=run.pk).update(due_at=None)
            confirmation.status, confirmation.decided_at = outcome, clock.now()
            confirmation.save(update_fields=["status", "decided_at"])
            evidence.record(f"confirmation.{outcome}", run, by=by)
    if not is_open:
        raise InvalidChange(f"This is already {confirmation.status}.")


def obstacle(confirmation: Confirmation) -> str | None:
    """Why a question that the client declined can no longer be confirmed."""
    run = confirmation.run
    if confirmation.expires_at <= clock.now():
        return "It is too late to confirm this. Have the call made again."
    # A newer call has taken its keys, and going on with both would do the same thing twice.
    if run.guarded and not run.keys.exists():
        return "The call has been made again since. Use the link that the newer one gave."
    return None


def _reopen(run: Run, confirmation: Confirmation) -> None:
    if problem := obstacle(confirmation):
        raise InvalidChange(problem)
    asked = list(
        Entry.objects.filter(run=run, position__gte=confirmation.position, kind=Kind.CONFIRM)
    )
    shown = {handle: each["revision"] for handle, each in confirmation.workspaces.items()}
    for question in asked:
        question.request["seen"] = question.request.get("seen", {}) | shown
    unfinished = dict.fromkeys(["result", "error", "finished_at", "delivered_at"])
    _resume(run, asked, Outcome.CONFIRMED, detached=True, **unfinished)


def _resume(run: Run, asked: Iterable[Entry], outcome: Confirmation.Status, **changes: Any) -> None:
    for question in asked:
        question.end(*questions.read(question, _RESPONSES[outcome]))
        question.save()
    transitions.move(run, RunStatus.QUEUED, **changes)


def close_with_wait(run: Run, state: EntryState, **_: Any) -> None:
    outcome = Outcome.EXPIRED if state == EntryState.EXPIRED else Outcome.WITHDRAWN
    pending = Confirmation.objects.filter(run=run, status=Outcome.PENDING)
    pending.update(status=outcome, decided_at=clock.now())
