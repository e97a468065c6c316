"""Shows, cancels and settles runs for the console and the API, as far as the viewer may."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from django.conf import settings
from django.contrib.auth.models import User
from django.db.models import Count, F, Q, QuerySet
from django.template.defaultfilters import pluralize

from mcpplatform.apps.access import people
from mcpplatform.apps.access.errors import InvalidChange
from mcpplatform.apps.access.models import AuditEvent
from mcpplatform.apps.approvals.models import ApprovalRequest, Confirmation
from mcpplatform.apps.catalog import registry
from mcpplatform.apps.catalog.models import Switch
from mcpplatform.apps.catalog.workers import Fleet
from mcpplatform.apps.database import clock, encryption
from mcpplatform.apps.database.encryption import Stored
from mcpplatform.apps.runs import cancellation, doubt, effects, evidence
from mcpplatform.apps.runs.doubt import Verdict
from mcpplatform.apps.runs.models import LARGE_COLUMNS, Entry, Fault, IdempotencyKey, Run
from mcpplatform.apps.runs.states import Awaiting, EntryState, Kind, RunStatus
from mcpplatform.authoring import ToolError
from mcpplatform.protocol import wire
from mcpplatform.protocol.versions import CALL_TOOL
from mcpplatform.protocol.wire import Json, JsonObject
from mcpplatform.schemas import validators
from mcpplatform.serialization import canonical

# A free process takes a queued run within seconds, even if no message announced it.
STUCK_AFTER = timedelta(seconds=30)
HUNG_AFTER = timedelta(minutes=15)
# What a step returns or raises is the toolset's own business: callers get only the result.
_INNER_KINDS = (
    Kind.EVENT,
    Kind.STEP,
    Kind.IDEMPOTENT_STEP,
    Kind.ATOMIC_STEP,
    Kind.WORKSPACE,
    Kind.LLM,
    Kind.UNDO,
    Kind.CALL,
)
_DETAILS: dict[str, tuple[str, ...]] = {
    Kind.PARALLEL: ("count",),
    Kind.UNDO: ("undoes",),
    Kind.CALL: ("tool", "run"),
}
_NEEDS = ("queue", "toolset", "method", "name", "version")
_AWAITING_A_WORKER = (RunStatus.QUEUED, RunStatus.WAITING)
_MOST_KINDS = 200
_STEPS = (Kind.STEP, Kind.IDEMPOTENT_STEP, Kind.ATOMIC_STEP, Kind.CALL)
_OPEN = (EntryState.STARTED, EntryState.WAITING)
# What `effect` says where it can say neither yes nor no.
_UP_TO_A_CHILD = "Up to a tool that it called"
UNCERTAIN = ("Unknown", "Under way", "Possibly", _UP_TO_A_CHILD)


class _Condition(NamedTuple):
    """Values of a run's columns, and how long it has gone unchanged. For a query, or one run."""

    columns: Mapping[str, object]
    unchanged_for: timedelta | None = None

    def as_filter(self) -> Q:
        age = Q(updated_at__lt=clock.now() - self.unchanged_for) if self.unchanged_for else Q()
        return Q(**self.columns) & age

    def holds_for(self, run: Run) -> bool:
        if any(getattr(run, name) != value for name, value in self.columns.items()):
            return False
        return not self.unchanged_for or run.updated_at < clock.now() - self.unchanged_for


_STUCK = _Condition({"status": RunStatus.QUEUED}, STUCK_AFTER)
_SILENT = _Condition({"status": RunStatus.RUNNING}, HUNG_AFTER)
_IGNORES_CANCEL = _Condition({"status": RunStatus.RUNNING, "cancel_requested": True}, STUCK_AFTER)
_PARKED = _Condition({"status": RunStatus.WAITING, "awaiting": Awaiting.PERSON})
_HELD_UP = (_STUCK, _SILENT, _IGNORES_CANCEL, _PARKED)


def stuck() -> Q:
    return _STUCK.as_filter()


def is_stuck(run: Run) -> bool:
    return _STUCK.holds_for(run)


def hung() -> Q:
    """Running, and silent for long or deaf to a cancel."""
    return _SILENT.as_filter() | _IGNORES_CANCEL.as_filter()


def parked() -> Q:
    return _PARKED.as_filter()


def held_up() -> Q:
    """Stuck, hung or parked."""
    return Q(*(each.as_filter() for each in _HELD_UP), _connector=Q.OR)


def is_held_up(run: Run) -> bool:
    return any(each.holds_for(run) for each in _HELD_UP)


def stranded(fleet: Fleet) -> Q:
    """The runs that no live worker can take, now or when their wait ends."""
    queued, waiting = Q(status=RunStatus.QUEUED), Q(status=RunStatus.WAITING)
    # Each has an index. That of the waiting calls, which may be very many, has all that is read.
    calls = Run.objects.filter(waiting, method=CALL_TOOL)
    groups = [
        (queued, Run.objects.filter(queued).values(*_NEEDS)),
        (waiting, Run.objects.filter(waiting).exclude(method=CALL_TOOL).values(*_NEEDS)),
        (waiting, calls.values("name", "version", "queue", "toolset")),
    ]
    kinds = (
        (status, {"method": CALL_TOOL, **kind})
        for status, rows in groups
        for kind in rows.distinct()
    )
    lacking = [status & Q(**kind) for status, kind in kinds if fleet.lack(**kind)][:_MOST_KINDS]
    return Q(queued & Q(awaiting=Awaiting.WORKER), *lacking, _connector=Q.OR)


def lack(run: Run, fleet: Fleet) -> str | None:
    if run.status not in _AWAITING_A_WORKER:
        return None
    refused = run.note if run.awaiting == Awaiting.WORKER else None
    return fleet.lack(*(getattr(run, name) for name in _NEEDS)) or refused


def delay(run: Run) -> str | None:
    """Tell whoever decides a wait what would keep the run from going on after it, if anything."""
    if run.status not in _AWAITING_A_WORKER:
        return None
    if Switch.objects.filter(tool=run.name).exists():
        return "The tool is switched off. The call waits until it is switched on."
    # Without Redis this process executes runs, and its catalog is newer than its last heartbeat.
    own = (
        None
        if settings.REDIS_URL
        else registry.current().at_version(run.method, run.name, run.version)
    )
    if own and own.spec.fingerprint == run.fingerprint:
        return None
    fleet, needs = Fleet(), [getattr(run, name) for name in _NEEDS]
    if not own and (reason := fleet.lack(*needs)):
        return f"{reason} The call waits until one does."
    if run.awaiting == Awaiting.WORKER:
        return str(run.note)
    if run.fingerprint and not fleet.matching(run.fingerprint, *needs):
        return "The tool has changed since this call was made, so it may be asked again or wait."
    return None


def keys_visible_to(user: User) -> QuerySet[IdempotencyKey]:
    keys = IdempotencyKey.objects.filter(listed=True).select_related("run__user")
    keys = keys.defer(*(f"run__{name}" for name in LARGE_COLUMNS))
    if user.is_superuser:
        return keys
    return keys.filter(Q(run__user=user) | Q(run__team__in=people.teams_of(user, deciding=True)))


def journal(run: Run, viewer: User) -> list[JsonObject]:
    inside = people.decides_for(viewer, run.team)
    return [_line(entry, inside) for entry in run.journal.defer("sealed")]


def journal_in_brief(run: Run, viewer: User, parts: int) -> list[JsonObject]:
    """Past a group's first `parts`, steps that were done at once are only counted, as `omitted`."""
    inside = people.decides_for(viewer, run.team)
    is_late = Q(part_of__isnull=False, position__gt=F("part_of") + parts)
    plain = is_late & Q(state=EntryState.DONE, attempt__lte=1)
    groups = run.journal.filter(plain).order_by().values_list("part_of")
    omitted = dict(groups.annotate(Count("position")))
    return [
        _line(entry, inside) | {"omitted": omitted.get(entry.position, 0)}
        for entry in run.journal.exclude(plain).defer("sealed")
    ]


def effect(run: Run, journal: list[JsonObject]) -> str:
    """Whether the run took effect, in words.

    `took_effect` alone would say yes of a run that failed part-way, or that only may have.
    """
    steps = [line for line in journal if line["kind"] in _STEPS]
    if run.status == RunStatus.IN_DOUBT:
        return "Unknown"
    if run.ending:
        return "Being undone"
    if run.status == RunStatus.RUNNING:
        return "Under way"
    if not run.took_effect:
        if run.finished:
            return "No"
        is_calling = any(s["kind"] == Kind.CALL and s["state"] in _OPEN for s in steps)
        return _UP_TO_A_CHILD if is_calling else "Not yet"
    if run.status == RunStatus.COMPLETED:
        return _effect_of_completed(steps)
    undos = {line["state"] for line in journal if line["kind"] == Kind.UNDO}
    if undos and run.finished:
        return "In part: an undo step failed" if EntryState.FAILED in undos else "Undo steps ran"
    return "In part" if any(step["state"] == EntryState.DONE for step in steps) else "Possibly"


def _effect_of_completed(steps: list[JsonObject]) -> str:
    """What befell one of several steps is not said of the whole run."""
    again = sum(step["attempt"] > 1 for step in steps)
    failed = sum(step["state"] == EntryState.FAILED for step in steps)
    if len(steps) == 1 and again and not failed:
        return f"Yes, at attempt {steps[0]['attempt']}"
    notes = [
        *[f"{failed:,} step{pluralize(failed)} failed"] * bool(failed),
        *[f"{again:,} step{pluralize(again, ' was,s were')} tried again"] * bool(again),
    ]
    return f"Yes; {' and '.join(notes)}" if notes else "Once"


def journal_before(wait: ApprovalRequest | Confirmation, viewer: User) -> list[JsonObject]:
    """What the run had already done when it asked."""
    return [line for line in journal(wait.run, viewer) if line["position"] < wait.position]


def events(run: Run, viewer: User) -> list[AuditEvent]:
    found = list(AuditEvent.objects.filter(subject=run.id).order_by("id"))
    hidden = [*evidence.REPEATED, *([] if people.decides_for(viewer, run.team) else ["value"])]
    for event in found:
        event.detail = {name: value for name, value in event.detail.items() if name not in hidden}
    return found


def faults_visible_to(user: User) -> QuerySet[Fault]:
    if user.is_superuser:
        return Fault.objects.all()
    return Fault.objects.filter(team__in=people.teams_of(user, deciding=True))


def audit_visible_to(user: User) -> QuerySet[AuditEvent]:
    if user.is_superuser:
        return AuditEvent.objects.all()
    teams = people.teams_of(user, deciding=True)
    of_teams = Q(team__in=teams) | Q(tool_team__in=teams)
    return AuditEvent.objects.filter(of_teams | Q(actor=user.username))


def audit_of_team(team: str) -> Q:
    return Q(team=team) | Q(tool_team=team)


def audit_matching(term: str) -> Q:
    return Q(subject=term) | Q(actor=term) | Q(action__startswith=term)


def faults_matching(term: str) -> Q:
    return Q(reference__startswith=term) | Q(run_id__startswith=term) | Q(subject__icontains=term)


def cancel(run: Run, *, by: User) -> Run:
    """Cancel a run, as anyone who can see it may. Raise if it is too late."""
    run = cancellation.cancel(run.id, by=by.username)
    if run.status == RunStatus.IN_DOUBT:
        raise InvalidChange("This run is in doubt, so it must be settled instead.")
    if run.ending and run.ending["status"] != RunStatus.CANCELLED:
        raise InvalidChange("This run has already failed, and is being undone.")
    if run.finished and run.status != RunStatus.CANCELLED:
        raise InvalidChange(f"This run has already {run.status}.")
    return run


def open_doubt(run: Run) -> JsonObject | None:
    """Describe the first step that is in doubt, and under `steps` all of them."""
    steps = doubt.unfinished_steps(run) if run.status == RunStatus.IN_DOUBT else []
    schemas = _schemas(steps)
    described = [
        {"id": doubt.name_of(step), "step": step.name, "schema": schema}
        for step, schema in zip(steps, schemas, strict=True)
    ]
    return {**described[0], "steps": described} if described else None


def _schemas(steps: Sequence[Entry]) -> list[JsonObject | None]:
    """Of the values of steps that are in doubt together."""
    if not steps or steps[0].part_of is None:
        return [step.request for step in steps]
    shared = Entry.objects.get(run=steps[0].run_id, position=steps[0].part_of).request["schemas"]
    return [shared[step.request["index"] % len(shared)] if shared else None for step in steps]


def _line(entry: Entry, inside: bool) -> JsonObject:
    is_inner, request = entry.kind in _INNER_KINDS, entry.request or {}
    line = {
        "position": entry.position,
        "name": entry.name,
        "kind": entry.kind,
        "state": entry.state,
        "attempt": entry.attempt,
        "round": entry.round,
        "message": None if is_inner else _message(request),
        "value": entry.value if inside or not is_inner else None,
        "created_at": entry.created_at,
        "finished_at": entry.finished_at,
    }
    if entry.part_of is not None:
        return line | {"part_of": entry.part_of, "item": request["item"] if inside else None}
    return line | {name: request.get(name) for name in _DETAILS.get(entry.kind, ())}


def _message(request: JsonObject) -> Json:
    return request.get("params", request).get("message")


def settle(
    run: Run,
    verdict: Verdict,
    *,
    by: User,
    result: Json = None,
    reason: str = "",
    seen: Sequence[str] = (),
) -> Run:
    """Settle a run that is in doubt.

    For `Verdict.HAPPENED`, `result` is what the step would have returned, as JSON.

    `seen` has the ids of the doubts that are ruled on, so that a stale page or a resent request
    cannot settle a later attempt. It may be left out if there is only one.
    """
    run.refresh_from_db()
    doubt.require_settleable(run, by)
    unfinished = {doubt.name_of(step): step for step in doubt.unfinished_steps(run)}
    if set(seen) - unfinished.keys():
        raise InvalidChange("That doubt was already settled, and the run is now in another.")
    if not seen and len(unfinished) > 1:
        raise InvalidChange(f"{len(unfinished)} steps are in doubt. Say which ones this is about.")
    steps = [step for name, step in unfinished.items() if name in seen or not seen]
    values = {
        doubt.name_of(step): _as_value(run, step, schema, result)
        if verdict == Verdict.HAPPENED
        else None
        for step, schema in zip(steps, _schemas(steps), strict=True)
    }
    return doubt.conclude(run.id, values, Verdict(verdict), by=by, reason=reason)


def _as_value(run: Run, step: Entry, schema: JsonObject | None, result: Json) -> Stored:
    tool = registry.current().at_version(run.method, run.name, run.version)
    if tool is None and step.name == effects.BODY:
        raise InvalidChange(f"This process lacks {run.name} at that version, to check the result.")
    if tool and not tool.spec.is_workflow:
        try:
            return Stored(tool.result_from(result, run.name))
        except ToolError as error:
            problem = (
                str(error).removeprefix("Invalid arguments. ").replace("arguments:", "result:")
            )
            raise InvalidChange(f"That is not what {run.name} returns. {problem}") from None
    for fault in validators.compile_with_formats(schema or {}).iter_errors(result):
        raise _unfit(step, fault.absolute_path, fault.message)
    if b'"writeOnly"' in wire.encode(schema):
        return Stored(canonical.MASK, encryption.encrypt(result))
    return Stored(result, "")


def _unfit(step: Entry, path: Json, message: str) -> InvalidChange:
    place = ".".join(map(str, path)) or "result"
    return InvalidChange(f"That is not what {step.name!r} returns. {place}: {message}.")
