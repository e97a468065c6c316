"""What a client is told of a run: its outcome, its questions, or that it is pending.

Questions come with a `requestState`: a signed pointer to the run and the round.
"""

import hashlib
from datetime import timedelta
from itertools import chain

from django.conf import settings
from itsdangerous import BadData, URLSafeSerializer
from itsdangerous.encoding import base64_decode, base64_encode

from mcpplatform.apps.approvals import confirmations
from mcpplatform.apps.database import clock
from mcpplatform.apps.engine import outcomes
from mcpplatform.apps.engine.outcomes import Outcome
from mcpplatform.apps.engine.sessions import Call
from mcpplatform.apps.runs import links, originals, questions, selectors
from mcpplatform.apps.runs.models import Run
from mcpplatform.apps.runs.states import Awaiting, KeySource, RunStatus
from mcpplatform.backend import Digests
from mcpplatform.protocol import replies, wire
from mcpplatform.protocol.errors import INTERNAL_ERROR, ProtocolError, RefusedState
from mcpplatform.protocol.replies import RUN_KEY, STATUS_KEY
from mcpplatform.protocol.wire import JsonObject
from mcpplatform.serialization import canonical

STATE_LIFETIME = timedelta(minutes=15)
MAX_STATE_LENGTH = 1024
# A model polls for as long as it is told to, until its framework ends it for taking too many
# turns. One whose client times out, and so has repeated the call, has the fewest.
WORTH_POLLING = timedelta(minutes=2)
WORTH_POLLING_AFTER_A_REPEAT = timedelta(seconds=25)
LONG_TIMER = timedelta(seconds=30)

_PEOPLE = (
    Awaiting.INPUT,
    Awaiting.CONFIRMATION,
    Awaiting.APPROVAL,
    Awaiting.VERDICT,
    Awaiting.PERSON,
    Awaiting.WORKER,
)


def outcome(call: Call, run: Run, joined_by: str) -> JsonObject:
    """The result that tells `call` how its run stands.

    `joined_by` is the `KeySource` by which `call` has joined the run, if it has.
    """
    if run.finished:  # The tool's output schema may be newer than the run.
        result = call.tool.refit(outcomes.deliver(Outcome(run.open().result, run.error)))
    else:
        result = unfinished(run, is_poll=call.channel.is_poll)
    # Whoever sent a key expects the first result. A model that repeated itself must be told.
    if joined_by not in (KeySource.OPEN_RUN, KeySource.DEDUPE):
        return result
    ended = f", which ended at {run.finished_at:%H:%M:%S}" if run.finished_at else ""
    note = (
        f"This call repeats an identical one of {run.created_at:%Y-%m-%d %H:%M:%S} UTC{ended}. "
        "It joined that one, and did not run again."
    )
    return {**result, "content": [*result["content"], replies.text(note)]}


def unfinished(run: Run, *, is_poll: bool) -> JsonObject:
    """The call itself answers with an error, since it has no result to fit its output schema."""
    in_doubt = run.status == RunStatus.IN_DOUBT
    message = _in_doubt(run) if in_doubt else _pending(run)
    result = outcomes.deliver(outcomes.of_message(message, run.method, INTERNAL_ERROR))
    if is_poll and not in_doubt:
        del result["isError"]  # Agent frameworks count errors, and give up after a few.
    return {**result, "_meta": {RUN_KEY: run.id, STATUS_KEY: "in_doubt" if in_doubt else "pending"}}


def input_required(call: Call, run: Run, digests: Digests, problems: dict[str, str]) -> JsonObject:
    asked = links.for_client(run, call.client)
    call.client.require(map(questions.capability, asked), confirmations.remedy(run))
    requests = {q.name: questions.as_request(q, problems.get(q.name)) for q in asked}
    # The expiry is ours, by the database's clock: itsdangerous refuses a timestamp from a host
    # whose clock is ahead.
    expires = int(clock.timestamp() + STATE_LIFETIME.total_seconds())
    digest = originals.keyed(digests.meant) if originals.is_keyed(run.digest) else digests.meant
    state = _serializer().dumps([run.id, run.round, _binding(call, digest), expires])
    return {"resultType": "input_required", "inputRequests": requests, "requestState": state}


def read_state(call: Call, digests: Digests) -> tuple[Run, int]:
    """The run that the call's `requestState` points to, and the round that the client has seen."""
    run_id, seen_round, binding, expires = _verified(call.request_state or "")
    spellings = chain(digests, map(originals.keyed, digests))
    if binding not in (_binding(call, digest) for digest in spellings):
        raise _invalid_state()
    if clock.timestamp() > expires:
        raise RefusedState("The requestState has expired. Make the call again without it.")
    if (run := selectors.find(call.caller, run_id)) is None:
        raise _invalid_state()
    return run, seen_round


def known_digests(call: Call) -> Digests | None:
    """Those of the run that the `requestState` points to, if the call has that run's arguments."""
    run_id, _, binding, _ = _verified(call.request_state or "")
    run = selectors.find(call.caller, run_id)
    if run and binding == _binding(call, run.digest):
        is_same = canonical.is_same(call.given, run.load_arguments()[0])
        return Digests(run.digest, run.digest) if is_same else None
    return None


def _pending(run: Run) -> str:
    standing = run.note or ("" if run.ending else "It is working in the background.")
    if standing and not standing.endswith((".", "!", "?", "…")):  # Progress, as a rule.
        standing += "."
    if run.ending:
        standing = f"It will not complete, and is being undone. {standing}".rstrip()
    if _is_worth_polling(run):
        advice = f"Call {replies.poll(run.id)} for the outcome."
    else:
        advice = (
            "This may take a long time, so tell the user and stop polling. When they ask again, "
            f"{replies.poll(run.id)} gives the outcome."
        )
    return f"Pending: {run.name} has not finished. {standing} Do not call it again. {advice}"


def _is_worth_polling(run: Run) -> bool:
    now = clock.now()
    if run.awaiting in _PEOPLE:
        return False
    is_idle = run.status == RunStatus.WAITING and run.awaiting != Awaiting.CALL
    if is_idle and run.due_at and run.due_at > now + LONG_TIMER:
        return False
    limit = WORTH_POLLING_AFTER_A_REPEAT if run.duplicates else WORTH_POLLING
    # After a wait the work starts afresh. Progress, which is kept as the note, is no such start.
    return now < (run.created_at if run.note else run.updated_at) + limit


def out_of_reach(call: Call, run_id: str) -> ProtocolError:
    if call.spec.joins or call.keys or call.request_state or call.channel.is_poll:
        advice = "Send the very same call again: it joins this one, and nothing happens twice."
    else:
        advice = f"Do not call it again. Later, {replies.poll(run_id)} gives the outcome."
    message = f"The database went away after the call had begun, so it may take effect. {advice}"
    return ProtocolError(message, code=INTERNAL_ERROR, data={"run": run_id}, status=503)


def _in_doubt(run: Run) -> str:
    return (
        f"{run.note} Do not call it again, and tell the user: a person must check and settle it. "
        f"After that, {replies.poll(run.id)} gives the outcome."
    )


def _invalid_state() -> ProtocolError:
    return RefusedState(
        "The requestState is not valid for this caller, name and arguments. Send it back "
        "unchanged with the original call, or make the call again without it."
    )


def _verified(state: str) -> tuple[str, int, str, int]:
    if len(state) > MAX_STATE_LENGTH or not state.isascii():
        raise _invalid_state()
    signature = state.rpartition(".")[2]
    try:
        # Base64 has several spellings of one signature, and only ours was not tampered with.
        if base64_encode(base64_decode(signature)).decode() != signature:
            raise _invalid_state()
        run_id, seen_round, binding, expires = _serializer().loads(state)
    except BadData:
        raise _invalid_state() from None
    return run_id, seen_round, binding, expires


def _binding(call: Call, digest: str) -> str:
    parts = [call.caller.user_id, call.caller.client_id, call.spec.method, call.name, digest]
    return hashlib.sha256(wire.encode(parts)).hexdigest()[:32]


def _serializer() -> URLSafeSerializer:
    # itsdangerous signs with the last key, and accepts any of them.
    return URLSafeSerializer(
        [*settings.SECRET_KEY_FALLBACKS, settings.SECRET_KEY],
        salt="mcpplatform.request-state",
        signer_kwargs={"digest_method": hashlib.sha256, "key_derivation": "hmac"},
    )
