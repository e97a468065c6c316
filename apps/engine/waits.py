"""Waiting: for the caller's answers, for approvers, or for a timer."""

from collections.abc import Callable
from datetime import datetime, timedelta

from mcpplatform.apps.access import people
from mcpplatform.apps.approvals import confirmations, decisions, notifications
from mcpplatform.apps.approvals.models import ApprovalRequest, Confirmation
from mcpplatform.apps.database import clock
from mcpplatform.apps.engine.execution import Execution, Released
from mcpplatform.apps.runs import links, questions
from mcpplatform.apps.runs.models import Entry, Run
from mcpplatform.apps.runs.questions import BLANK
from mcpplatform.apps.runs.states import Awaiting, EntryState, Kind, RunStatus
from mcpplatform.authoring import Decision, Declined, Expired, Rejected
from mcpplatform.authoring.errors import Halted, Misuse
from mcpplatform.authoring.options import MAX_QUORUM, is_quorum, is_slug
from mcpplatform.backend import ALSO_SECRET
from mcpplatform.protocol import replies, sizes, wire
from mcpplatform.protocol.errors import quote
from mcpplatform.protocol.wire import Json, JsonObject
from mcpplatform.serialization import canonical, values
from mcpplatform.serialization.redaction import only_secrets, redact
from mcpplatform.sessions import Question, UnusableAnswer

MAX_ROUNDS = 10
# How long a question stays open. An identical call, or a poll, gets it again.
BEFORE_ANY_STEP = timedelta(hours=1)
AFTER_A_STEP = timedelta(hours=24)
IN_THE_BACKGROUND = timedelta(days=30)


def ask(
    execution: Execution, asked: dict[str, Question], check: Callable[[str, Json], JsonObject]
) -> dict[str, Json]:
    with execution.busy(next(iter(asked), "")):
        entries = _meet_round(execution, asked)
        if not (refused := [entry for entry in entries if entry.state != EntryState.DONE]):
            return _read_answers(execution, entries, check)
    raise refusal_of_round(execution, refused)


def relay(execution: Execution, asked: dict[str, Question]) -> dict[str, JsonObject]:
    with execution.busy(next(iter(asked), "")):
        entries = _meet_round(execution, asked)
        unanswered = [entry for entry in entries if entry.state != EntryState.DONE]
        refused = [e for e in unanswered if e.kind != Kind.ASK or e.state == EntryState.EXPIRED]
        if not refused:
            return {entry.name: _as_response(entry) for entry in entries}
    raise refusal_of_round(execution, refused)


def visit(
    execution: Execution,
    name: str,
    message: str,
    url: str,
    *,
    key: str,
    is_finished: Callable[[], bool],
) -> None:
    with execution.busy(name):
        entry, is_new = execution.journal.next_entry(Kind.VISIT, name, canonical.digest(key))
        if is_new:
            entry.request = replies.url_elicitation(message, url) | {links.KEY: key}
            try:
                put_questions(execution, [entry])
            except Released:
                if is_finished() and questions.finish_visits(execution.run.user_id, key):
                    execution.run.refresh_from_db()
                raise
    if entry.state != EntryState.DONE:
        raise refusal(entry)


def approval(
    execution: Execution, name: str, message: str, team: str | None, expires: float, quorum: int
) -> Decision:
    team = team or execution.spec.team
    with execution.busy(name):
        require_tool(execution, "an approval")
        if not is_quorum(quorum):
            raise Misuse(f"quorum must be a whole number from 1 to {MAX_QUORUM}.")
        if not is_slug(team):
            raise Misuse(f"{quote(team)} cannot be the name of an approving team.")
        inputs = canonical.digest([team, message])
        entry, is_new = execution.journal.next_entry(Kind.APPROVAL, name, inputs)
        if is_new:
            execution.before_new_work()
            entry.request = {"gate": False}
            request_approval(execution, [entry], message, team, quorum, expires)
        gates = execution.journal.gates
        entry = next((e for e in gates[::-1] if e.renews == entry.position), entry)
        if entry.state == EntryState.DONE:
            execution.store.agree(entry.seen)
            return Decision(**entry.value)
    raise refusal(entry)


def sleep(execution: Execution, name: str, seconds: float) -> None:
    with execution.busy(name):
        require_tool(execution, "a timer")
        entry, is_new = execution.journal.next_entry(Kind.SLEEP, name, canonical.digest(seconds))
        if is_new:
            execution.before_new_work()
            until = clock.now() + timedelta(seconds=seconds)
            entry.request = {"until": until.isoformat()}
            note = f"Sleeping until {until:%Y-%m-%d %H:%M:%S} UTC."
            execution.suspend(Awaiting.TIMER, until, [entry], detached=True, note=note)


def detach(execution: Execution) -> None:
    with execution.busy("detach"):
        require_tool(execution, "a task")
        if not execution.run.detached:
            execution.check_caller()
            execution.release(RunStatus.QUEUED, detached=True)


def request_approval(
    execution: Execution,
    entries: list[Entry],
    message: str,
    team: str,
    quorum: int,
    expires: float,
    policy_id: str | None = None,
) -> None:
    """Put the run to wait for the approval of the first of `entries`, and store them all."""
    run, entry, store = execution.run, entries[0], execution.store
    _require_within_limit(run, "message to approvers", message)
    # Replay meets a gate before the steps that preceded it, which may have changed a workspace.
    workspaces = {} if entry.is_gate and run.started else store.snapshot()
    terms = {"message": message, "team": team, "quorum": quorum}
    entry.request = (entry.request or {}) | terms | {"seen": store.revisions(workspaces)}
    if policy_id:
        entry.request["policy"] = policy_id
    request = ApprovalRequest(
        run_id=run.id,
        position=entry.position,
        requester_id=run.user_id,
        tool=run.name,
        policy_id=policy_id,
        workspaces=workspaces,
        expires_at=clock.now() + timedelta(seconds=expires),
        **terms | {"message": run.mask(message)},
    )

    def save() -> None:
        request.save(force_insert=True)
        notifications.note_request(request, redact(message, execution.hidden))

    changes = {"detached": True, "guarded": True, "note": decisions.waiting_note(request)}
    execution.suspend(Awaiting.APPROVAL, request.expires_at, entries, save, **changes)


def put_questions(execution: Execution, entries: list[Entry]) -> None:
    """Put the run to wait for one round of answers."""
    execution.before_new_work()
    run, store = execution.run, execution.store
    if run.round >= MAX_ROUNDS and not _is_task(execution):
        raise Halted(
            f"{run.name} was stopped after {MAX_ROUNDS} rounds of questions, the most that a call "
            "may have. Its author can put several in one round with flow.ask_all()."
        )
    _require_within_limit(run, "question", [entry.request for entry in entries])
    if any(map(links.is_on_page, entries)) and not people.can_sign_in(run.user):
        raise Halted(links.cannot_sign_in(run))
    for entry in entries:
        entry.round = run.round + 1
        if entry.kind == Kind.CONFIRM:
            entry.request["seen"] = store.revisions(store.snapshot())
    only_confirms = all(entry.kind == Kind.CONFIRM for entry in entries)
    if only_confirms and confirmations.in_console(run.method, execution.client, run.user_id):
        _put_in_console(execution, entries)
    note = f"Waiting for an answer to {', '.join(repr(entry.name) for entry in entries)}."
    if on_pages := list(filter(links.is_on_page, entries)):
        note = links.waiting_note(on_pages)
    execution.suspend(Awaiting.INPUT, _question_expiry, entries, round=run.round + 1, note=note)


def _require_within_limit(run: Run, what: str, asked: Json) -> None:
    """It is refused and not cut short, since the end may be what a person would object to."""
    size, limit = len(wire.encode(asked)), sizes.MAX_QUESTION_BYTES
    if size > limit:
        quoted = wire.encode(wire.encode(run.arguments_for_approvers).decode())
        if size > (limit := limit + len(quoted)):
            raise Halted(f"{run.name} was stopped: its {what} has {sizes.excess(size, limit)}.")


def refusal_of_round(execution: Execution, refused: list[Entry]) -> Exception:
    """Why a round was not passed. If the console can ask it instead, the run waits for that."""
    first = min(refused, key=lambda entry: entry.state == EntryState.WITHDRAWN)
    is_latest = not execution.journal.replaying and first.round == execution.run.round
    only_confirms = all(entry.kind == Kind.CONFIRM for entry in refused)
    said_no = any((entry.value or {}).get("action") == "no" for entry in refused)
    if first.state == EntryState.DECLINED and is_latest and only_confirms and not said_no:
        with execution.busy(first.name):
            if confirmations.can_use_console(execution.run.method, execution.run.user_id):
                _fall_back_on_console(execution, refused, is_blank=BLANK in first.value)
    return refusal(first)


def _fall_back_on_console(execution: Execution, entries: list[Entry], *, is_blank: bool) -> None:
    """Some clients answer for their user, who never sees the question."""
    if is_blank:
        execution.before_new_work()
        for entry in entries:
            entry.state, entry.value, entry.finished_at = EntryState.WAITING, None, None
        _put_in_console(execution, entries)
    elif not _is_task(execution):  # A task that has ended must stay so.
        execution.offer_in_console(_confirmation(execution, entries))


def _put_in_console(execution: Execution, entries: list[Entry]) -> None:
    """Not a wait for input, so nothing that arrives at the endpoint can answer it."""
    run, confirmation = execution.run, _confirmation(execution, entries)
    for entry in entries:
        entry.request["seen"] = execution.store.revisions(confirmation.workspaces)
    execution.suspend(
        Awaiting.CONFIRMATION,
        confirmation.expires_at,
        entries,
        confirmation.save,
        round=run.round + 1,
        detached=True,
        note=confirmations.waiting_note(confirmation),
    )


def _confirmation(execution: Execution, entries: list[Entry]) -> Confirmation:
    run = execution.run
    return Confirmation(
        run_id=run.id,
        position=entries[0].position,
        requester_id=run.user_id,
        message=run.mask("\n\n".join(entry.request["params"]["message"] for entry in entries)),
        workspaces=execution.store.snapshot(),
        expires_at=_question_expiry(run),
    )


def _question_expiry(run: Run) -> datetime:
    if run.detached:
        return clock.now() + IN_THE_BACKGROUND
    return clock.now() + (AFTER_A_STEP if run.started else BEFORE_ANY_STEP)


def _is_task(execution: Execution) -> bool:
    return execution.run.detached and execution.client.supports("tasks")


def _meet_round(execution: Execution, asked: dict[str, Question]) -> list[Entry]:
    """The round's entries, once all have ended. New ones put the run to wait."""
    entries, new = [], []
    for name, (kind, request) in asked.items():
        compared = {key: part for key, part in request.items() if key != ALSO_SECRET}
        entry, is_new = execution.journal.next_entry(kind, name, canonical.digest(compared))
        entries.append(entry)
        if is_new or entry.state == EntryState.WAITING:  # See `confirmations.move_to_console`.
            entry.request = request
            new.append(entry)
    if new:
        put_questions(execution, new)
    return entries


def _read_answers(
    execution: Execution, entries: list[Entry], check: Callable[[str, Json], JsonObject]
) -> dict[str, Json]:
    answers, again = {}, []
    for entry in entries:
        value = entry.stored.open()
        execution.hide(values.secrets_of(value))
        answers[entry.name] = value.revealed
        try:
            if added := check(entry.name, value.revealed):
                answers[entry.name] = value.revealed | added
                entry.value, entry.sealed = questions.for_storage(entry, answers[entry.name])
                execution.lease.write([entry])
        except UnusableAnswer as problem:
            if execution.journal.replaying:
                raise Misuse(f"The answer to {entry.name!r} no longer fits its model.") from None
            entry.request["problem"] = redact(str(problem), only_secrets(execution.hidden))
            entry.state, entry.value, entry.sealed = EntryState.WAITING, None, ""
            entry.attempt, entry.finished_at = entry.attempt + 1, None
            again.append(entry)
        execution.store.agree(entry.seen)
    if again:
        put_questions(execution, again)
    return answers


def _as_response(entry: Entry) -> JsonObject:
    if entry.state == EntryState.DECLINED:
        return {"action": entry.value["action"]}
    if entry.state != EntryState.DONE:  # Withdrawn, when another of its round was declined.
        return {"action": "cancel"}
    answer: JsonObject = entry.stored.open().revealed
    if entry.kind != Kind.ASK:
        return answer
    has_form = "requestedSchema" in entry.request["params"]
    return {"action": "accept", **({"content": answer} if has_form else {})}


def require_tool(execution: Execution, what: str) -> None:
    if not execution.spec.is_tool:
        raise Misuse(f"A prompt or resource can wait only for input, not for {what}.")


def refusal(entry: Entry) -> Exception:
    if entry.state == EntryState.REJECTED:
        reason = f": {entry.value['reason']}" if entry.value["reason"] else "."
        return Rejected(f"Rejected by {entry.value['by']} of {entry.request['team']}{reason}")
    what = f"{Kind(entry.kind).label.lower()} {entry.name!r}"
    if entry.state != EntryState.DECLINED:
        return Expired(f"The {what} expired unanswered, so the call went no further.")
    verb = "dismissed (cancelled)" if entry.value["action"] == "cancel" else "declined"
    if BLANK in entry.value:
        verb = "accepted by the client with nothing filled in"
    return Declined(f"The {what} was {verb}, so the call went no further.")
