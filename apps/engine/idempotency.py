"""Which keys a call has. Each is scoped to its caller and its tool."""

import hashlib

from apps.approvals import in_force
from apps.engine.calls import Call
from apps.protocol import wire
from apps.protocol.versions import CALL_TOOL
from apps.runs.models import IdempotencyKey, Run
from apps.runs.states import KeySource
from apps.runtime import canonical
from apps.runtime.fields import storable

MAX_SHOWN = 255


def keys_for(call: Call, run: Run) -> list[IdempotencyKey]:
    """The author's key and the client's both hold, so neither can defeat the other."""
    if run.method != CALL_TOOL:
        return []
    options = call.operation.options
    keys: dict[str, IdempotencyKey] = {}

    def add(source: KeySource, space: str, identity: str, text: str = "") -> IdempotencyKey:
        scope = [run.user_id, run.client_id, run.name, space, identity]
        slot = hashlib.sha256(wire.encode(scope)).hexdigest()
        key = IdempotencyKey(slot, run_id=run.id, source=source, text=storable(text[:MAX_SHOWN]))
        return keys.setdefault(slot, key)

    if (value := call.values.get(options.idempotency_key or "")) not in (None, ""):
        identity = canonical.digest(str(value) if type(value) is int else value)  # 5 is "5".
        add(KeySource.ARGUMENT, "argument", identity, str(canonical.masked(value)))
    if options.dedupe:
        add(KeySource.DEDUPE, "dedupe", run.digest).expires_at = run.created_at + options.dedupe
    for source, text in call.keys.items():
        add(source, "client", text, text)
    if not keys and (call.operation.guarded or in_force.guards(call.operation)):
        key = add(KeySource.OPEN_RUN, "open", run.digest)
        if call.operation.repeatable and not in_force.guards(call.operation):
            key.expires_at = run.created_at
    return list(keys.values())
