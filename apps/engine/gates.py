"""Passing a run's gates: its confirmation, its approval and the policies on its tool.

A gate is a journal entry from when it is asked, so no deploy and no removal of a policy lifts it.
Until its first step, a run also meets every gate that is stored on it, or that this process or a
policy demands now. A step that was never sent, or was rolled back, does not count.
"""

import logging
from collections.abc import Sequence

from mcpplatform.apps.approvals import policy_cache
from mcpplatform.apps.approvals.models import ApprovalRequest
from mcpplatform.apps.catalog.sensitive import masked_arguments
from mcpplatform.apps.engine import waits
from mcpplatform.apps.engine.execution import Execution
from mcpplatform.apps.runs import argument_summary, effects
from mcpplatform.apps.runs.models import Entry, Run
from mcpplatform.apps.runs.states import EntryState, Kind
from mcpplatform.authoring.options import APPROVAL_EXPIRY
from mcpplatform.backend import APPROVAL, CONFIRM, Arguments, Backend, Gate
from mcpplatform.protocol import replies, wire
from mcpplatform.serialization import canonical
from mcpplatform.serialization.redaction import only_secrets, redact
from mcpplatform.sessions import Session

# In an approval's request: the arguments that its tool has gained since, in words.
OUTDATED = "outdated"

_DEFAULT_EXPIRY = APPROVAL_EXPIRY.total_seconds()

logger = logging.getLogger("mcpplatform.runs")


def demanded(tool: Backend, arguments: Arguments, session: Session) -> list[Gate]:
    """The gates that `tool` demands of this call. An approval that `when` waives is left out."""
    return [
        gate._replace(is_waivable=False)
        for gate in tool.spec.gates
        if not gate.is_waivable or _needs_approval(tool, arguments, session)
    ]


def stored(run: Run) -> list[Gate]:
    return [Gate(*gate) for gate in run.gates or ()]


def pass_all(execution: Execution) -> None:
    """Return once every gate is passed. Otherwise suspend the run, or raise the refusal."""
    journal, run, spec = execution.journal, execution.run, execution.spec
    raise_any_refusal(execution)
    for entry in journal.gates:
        execution.store.agree(entry.seen)
    if run.started and not (run.took_effect or any(map(_is_work_done, journal.entries))):
        execution.lease.write(started=False)
    gates = [] if run.started else [*stored(run), *spec.gates]
    if Gate(CONFIRM) in gates and all(entry.kind != Kind.CONFIRM for entry in journal.gates):
        _confirm(execution)
    if spec.in_background:
        waits.detach(execution)
    for gate in gates:
        if gate.kind == APPROVAL and not any(_meets(entry, gate) for entry in journal.gates):
            _approve_or_waive(execution, gate)
    if not run.started:
        _pass_policies(execution)
    if not journal.is_empty:
        _renew_outdated(execution)


def raise_any_refusal(execution: Execution) -> None:
    """Raise if a gate was refused. A renewed approval's refusal is left to the workflow."""
    gates = execution.journal.gates
    if refused := [e for e in gates if e.state != EntryState.DONE and e.renews is None]:
        raise waits.refusal_of_round(execution, refused)


def _is_work_done(entry: Entry) -> bool:
    """Whether this is a call of a tool, or a step that has ended and did more than look."""
    is_edit = entry.kind == Kind.WORKSPACE and not entry.name.startswith("read ")
    has_ended = entry.state in effects.ENDED
    return entry.kind == Kind.CALL or (has_ended and (is_edit or entry.kind in effects.STEPS))


def _confirm(execution: Execution) -> None:
    run = execution.run
    message = _masked(execution, execution.tool.confirmation(execution.arguments, execution))
    # A task never uses a name twice, and one that is asked late may have a workflow's to come.
    name = CONFIRM if execution.journal.is_empty else f"{CONFIRM} #first"
    with execution.busy(name):
        entry = execution.journal.add_gate(Kind.CONFIRM, name)
        standard = f"Run {run.name} with {wire.encode(run.arguments_for_approvers).decode()}?"
        entry.request |= replies.confirmation(standard if message is None else message)
        waits.put_questions(execution, [entry])


def _meets(entry: Entry, gate: Gate) -> bool:
    is_approved = entry.name == APPROVAL and entry.value is not None
    return is_approved and entry.request["team"] == gate.team and _quorum(entry) >= gate.quorum


def _quorum(entry: Entry) -> int:
    requests = ApprovalRequest.objects.filter(run=entry.run_id, position=entry.position)
    return int(entry.request.get("quorum") or requests.get().quorum)  # 0.1.0 kept it only there.


def _approve_or_waive(execution: Execution, gate: Gate) -> None:
    journal, store = execution.journal, execution.store
    with execution.busy(APPROVAL):
        execution.before_new_work()
    if not gate.is_waivable or _needs_approval(execution.tool, execution.arguments, execution):
        expires = execution.spec.approval_expires or _DEFAULT_EXPIRY
        _request(execution, APPROVAL, _message(execution), gate.team, gate.quorum, expires)
    if all(entry.name != APPROVAL for entry in journal.gates):
        with execution.busy(APPROVAL):
            entry = journal.add_gate(Kind.APPROVAL, APPROVAL, canonical.digest([gate.team, ""]))
            entry.request["seen"] = store.revisions({})  # It is waived for that state only.
            entry.end(EntryState.DONE)
            execution.lease.write([entry])
    store.agree(store.revisions({}))


def _needs_approval(tool: Backend, arguments: Arguments, session: Session) -> bool:
    try:
        return tool.needs_approval(arguments, session)
    except Exception as error:
        logger.warning("when= of %s raised %s, so it needs approval.", session.name, type(error))
        return True


def _pass_policies(execution: Execution) -> None:
    if policy_cache.is_stale():
        with execution.using_database():
            policy_cache.load_if_stale()
    for policy in policy_cache.binding(execution.tool, execution.arguments):
        if all(entry.name != policy.id for entry in execution.journal.gates):
            terms = policy.team, policy.quorum, policy.expires.total_seconds()
            message = _message(execution, [each["path"] for each in policy.conditions])
            _request(execution, policy.id, message, *terms, policy_id=policy.id)


def _renew_outdated(execution: Execution) -> None:
    """Ask again for each approval that was given before the tool gained an argument."""
    entries = execution.journal.entries
    if not execution.spec.is_workflow and any(map(_is_finished_body, entries)):
        return
    for entry in entries:
        if entry.kind == Kind.APPROVAL and entry.value and OUTDATED in entry.request:
            request = entry.request
            message = (
                f"Asked again, because {execution.name} has changed since this was approved. "
                f"It now also runs with {request.pop(OUTDATED)}. {request['message']}"
            )
            terms = request["team"], _quorum(entry), _DEFAULT_EXPIRY
            policy_id = request.get("policy")
            _request(execution, entry.name, message, *terms, policy_id=policy_id, renewed=entry)


def _request(
    execution: Execution,
    name: str,
    message: str,
    team: str,
    quorum: int,
    expires: float,
    *,
    policy_id: str | None = None,
    renewed: Entry | None = None,
) -> None:
    journal = execution.journal
    with execution.busy(name):
        execution.before_new_work()
        own = [entry for entry in journal.entries if not entry.is_gate]
        entries = [journal.add_gate(Kind.APPROVAL, name, canonical.digest([team, ""]))]
        if renewed:
            entries.append(renewed)
            if own and own[-1] is renewed:
                entries[0].request["renews"] = renewed.position
        waits.request_approval(execution, entries, message, team, quorum, expires, policy_id)


def _is_finished_body(entry: Entry) -> bool:
    return entry.name == effects.BODY and entry.state in effects.ENDED


def _message(execution: Execution, paths: Sequence[str] = ()) -> str:
    """What an approver reads first. `paths` name the arguments that a policy looks at."""
    message = _masked(execution, execution.tool.approval_message(execution.arguments, execution))
    if message is not None:
        return message
    arguments = masked_arguments(execution.spec, execution.run.arguments)
    return argument_summary.headline(execution.name, arguments, paths)


def _masked(execution: Execution, message: str | None) -> str | None:
    """A called tool's message may quote a secret that it has taken for plain text."""
    if message is None or not execution.run.parent_id:
        return message
    return redact(message, only_secrets(execution.hidden))
