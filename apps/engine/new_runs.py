"""The row of a new run, for a client's call or a workflow's."""

from datetime import datetime

import msgspec

from mcpplatform.apps.catalog import sensitive
from mcpplatform.apps.database import clock, statements
from mcpplatform.apps.engine import gates
from mcpplatform.apps.engine.sessions import Call
from mcpplatform.apps.runs import argument_columns, originals, transitions
from mcpplatform.apps.runs.leases import LEASE
from mcpplatform.apps.runs.models import DEFAULT_QUEUE, Run
from mcpplatform.apps.runs.states import RunStatus
from mcpplatform.backend import CONFIRM, Arguments, Digests


def build(
    call: Call,
    arguments: Arguments,
    digests: Digests,
    arrived_at: datetime,
    parent: Run | None = None,
) -> Run:
    """Build a run, without storing it. It is queued, or already claimed, which saves a write."""
    spec, run = call.spec, draft(call, arguments, digests, arrived_at, parent)
    run.gates = gates.demanded(call.tool, arguments, call) or None
    if parent or (spec.in_background and all(gate.kind != CONFIRM for gate in spec.gates)):
        run.status, run.detached = RunStatus.QUEUED, True
        run.due_at = run.updated_at + transitions.WAKE_GRACE
    else:
        run.status, run.epoch, run.due_at = RunStatus.RUNNING, 1, run.updated_at + LEASE
    return run


def draft(
    call: Call,
    arguments: Arguments,
    digests: Digests,
    arrived_at: datetime,
    parent: Run | None = None,
) -> Run:
    """Enough of a run to find the one that it repeats. This calls no code of the author's."""
    spec, caller, now = call.spec, call.caller, clock.now()
    if not sensitive.cache.is_loaded:
        sensitive.cache.refresh()
    inherited = parent.hidden_texts if parent else ()
    paths = sensitive.paths_of(spec)
    columns = argument_columns.of(arguments.given, arguments.resolved, paths, inherited)
    return statements.new_row(
        Run,
        user_id=caller.user_id,
        client_id=caller.client_id,
        credential=caller.credential,
        only_toolsets=None if caller.only_toolsets is None else sorted(caller.only_toolsets),
        client=msgspec.structs.asdict(call.client),
        trace=parent.trace if parent else call.channel.trace,
        parent_id=parent.id if parent else None,
        method=spec.method,
        name=call.name,
        toolset=spec.toolset,
        team=spec.team,
        version=spec.version,
        queue=spec.queue or DEFAULT_QUEUE,
        fingerprint=spec.fingerprint,
        digest=originals.keyed(digests.meant) if "sensitive" in columns else digests.meant,
        created_at=arrived_at,
        updated_at=now,
        **columns,
    )
