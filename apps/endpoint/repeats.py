"""Recognizes a repeated call without its backend, which may be away or of another version."""

from contextlib import suppress
from copy import copy

from django.db import connection
from django.db.models import Q

from mcpplatform.apps.approvals import policy_cache
from mcpplatform.apps.catalog import registry
from mcpplatform.apps.database import clock, encryption
from mcpplatform.apps.engine.sessions import Call
from mcpplatform.apps.runs import admission, originals, sensitive_keys
from mcpplatform.apps.runs.models import IdempotencyKey, Run, new_run_id
from mcpplatform.apps.runs.states import KeySource
from mcpplatform.backend import Digests
from mcpplatform.protocol import wire
from mcpplatform.protocol.wire import JsonObject
from mcpplatform.serialization import canonical

# Of the caller's unfinished runs of the tool, and of their latest runs of any.
MOST_COMPARED = 200
# Longer arguments are not compared until their run has been loaded.
SHORT_LENGTH = 4096

_RECENT = f"""
    SELECT id, substr(coalesce(given, arguments), 1, {SHORT_LENGTH}), sealed <> ''
    FROM {Run._meta.db_table} WHERE id IN (
        SELECT id FROM (
            SELECT id FROM {Run._meta.db_table} WHERE user_id = %s
            ORDER BY id DESC LIMIT {MOST_COMPARED}
        ) AS latest UNION SELECT id FROM (
            SELECT id FROM {Run._meta.db_table}
            WHERE user_id = %s AND finished_at IS NULL AND name = %s
            ORDER BY id DESC LIMIT {MOST_COMPARED}
        ) AS unfinished
    ) AND name = %s AND client_id = %s AND team = %s AND method = %s
"""
_NOT_TEXT = ("integer", "number", "boolean", "object", "array")


def mended(given: JsonObject, schema: JsonObject) -> JsonObject:
    """A copy, without the slips that have only one meaning. A run stores its arguments so."""
    result = {}
    for name, value in given.items():
        field = schema["properties"].get(name)
        if isinstance(field, dict) and field.get("type") in _NOT_TEXT:
            if value is None or value == "":
                continue
            if isinstance(value, str):
                with suppress(ValueError, RecursionError):
                    value = wire.decode(value.encode())
        result[name] = value
    return result


def join(call: Call, given: JsonObject) -> IdempotencyKey | None:
    """The key by which the call has joined an earlier run, if it would have once validated."""
    earlier = _with_arguments(call, [given], Q(fingerprint=call.spec.fingerprint))
    return _join(call, earlier) if earlier else None


def join_other_version(call: Call) -> IdempotencyKey | None:
    """The same for a run of another version, whose arguments this one may refuse or misread."""
    specs = [call.spec, *(each.spec for each in registry.current().earlier_than(call.spec))]
    readings = [call.given, *(mended(call.given, spec.input_schema) for spec in specs)]
    earlier = _with_arguments(call, readings, ~Q(version=call.spec.version))
    return _join(call, earlier) if earlier else None


def _join(call: Call, earlier: Run) -> IdempotencyKey | None:
    policy_cache.load_if_stale()
    run, digests = copy(earlier), Digests(earlier.digest, earlier.digest)
    run.id, run.created_at = new_run_id(), clock.now()
    is_under_policy = policy_cache.guards(call.tool)
    keys = admission.assign_keys(run, call.spec, digests, None, call.keys, is_under_policy)
    if originals.is_keyed(earlier.digest):  # Its slots cannot be worked out from that.
        sources = {key.source for key in keys} & {*sensitive_keys.FROM_ARGUMENTS}
        keys = [key for key in keys if key.source not in sources]
        keys += IdempotencyKey.objects.filter(run=earlier, source__in=sources)
    authors = IdempotencyKey.objects.filter(run=earlier, source=KeySource.ARGUMENT)
    # Only the backend can work out the author's key, but equal arguments have an equal one.
    return admission.join(run, [*authors, *keys], digests)


def _with_arguments(call: Call, readings: list[JsonObject], of_version: Q) -> Run | None:
    """The caller's latest run of this tool whose arguments are one of these."""
    if not (ids := _candidates(call, readings)):
        return None
    alike = Run.objects.filter(of_version, pk__in=ids).order_by("-id")
    wanted = set(map(canonical.digest, readings))
    for run in alike.only("arguments", "given", "sealed").iterator(chunk_size=20):
        with suppress(encryption.Undecryptable):  # One such run must not fail every new call.
            if canonical.digest(run.load_arguments()[0]) in wanted:
                return Run.objects.defer("result", "error").filter(pk=run.id).first()
    return None


def _candidates(call: Call, readings: list[JsonObject]) -> list[str]:
    """The runs that may have these arguments.

    Every call of a runner that is away asks this. Building a query and models for each would slow
    other teams' calls.
    """
    caller, spec = call.caller, call.spec
    about = [caller.user_id] * 2 + [call.name, call.name, caller.client_id, spec.team, spec.method]
    with connection.cursor() as cursor:
        cursor.execute(_RECENT, about)
        return [
            run_id
            for run_id, text, is_sealed in cursor.fetchall()
            if is_sealed or len(text) == SHORT_LENGTH or wire.decode_exact(text) in readings
        ]
