"""A run's arguments, stored so that every resumption gets exactly what was agreed to."""

from typing import Any

from apps.catalog.arguments import InvalidArguments
from apps.catalog.operations import Operation
from apps.engine.calls import Call
from apps.engine.stops import Halted
from apps.protocol import wire
from apps.protocol.wire import Json
from apps.runs.models import Run
from apps.runtime import canonical, sealing


def columns(call: Call) -> dict[str, Any]:
    values = call.operation.parser.by_wire_name(call.values)
    shown = canonical.masked(values)
    text = wire.encode(shown)
    if canonical.MASK.encode() in text and canonical.secrets_in(values):
        return {
            "arguments": shown,
            "sealed": sealing.seal([call.given, canonical.revealed(values)]),
        }
    return {"arguments": shown, "given": None if wire.encode(call.given) == text else call.given}


def restore(run: Run, operation: Operation) -> dict[str, Any]:
    """Validation starts again from what was sent, so that no validator applies twice.

    Only where a default comes out differently now is the stored one supplied in its place.
    """
    given, resolved = run.arguments if run.given is None else run.given, run.arguments
    if run.sealed:
        given, resolved = sealing.unseal(run.sealed)
    parser = operation.parser
    try:
        for _ in ("as sent", "with stored defaults"):
            values = parser.validate(given := wire.decode(wire.encode(given)))
            present = canonical.revealed(parser.by_wire_name(values))
            if _covers(present, resolved):
                return values
            given = _with_defaults(given, resolved, present)
    except InvalidArguments as error:
        raise Halted(f"The call was stopped while it waited. {error}") from None
    raise Halted("The call was stopped: its tool now reads its arguments differently.")


def _covers(present: Json, stored: Json) -> bool:
    """A parameter or field that was added since is no difference."""
    if isinstance(stored, dict) and isinstance(present, dict):
        return all(key in present and _covers(present[key], stored[key]) for key in stored)
    if isinstance(stored, list) and isinstance(present, list):
        return len(stored) == len(present) and all(map(_covers, present, stored))
    return bool(present == stored)


def _with_defaults(given: Json, stored: Json, present: Json) -> Json:
    if all(isinstance(each, dict) for each in (given, stored, present)):
        changed = [key for key in stored if not _covers(present.get(key), stored[key])]
        return given | {
            key: _with_defaults(given[key], stored[key], present.get(key))
            if key in given
            else stored[key]
            for key in changed
        }
    if all(isinstance(each, list) for each in (given, stored, present)):
        same_length = len(given) == len(stored) == len(present)
        return list(map(_with_defaults, given, stored, present)) if same_length else given
    return given
