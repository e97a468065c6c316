"""The policies as this process knows them, so that a call finds them without a query."""

import threading
import time
from typing import Any, NamedTuple

from django.db.models import Q

from apps.access.changes import TRUSTED_FOR
from apps.approvals import conditions
from apps.approvals.models import Policy
from apps.catalog.operations import Operation
from apps.protocol.versions import CALL_TOOL
from apps.runtime import clock


class _Known(NamedTuple):
    by_tool: dict[str, list[Policy]]  # An empty list: its policies are removed, but still guard.
    trusted_until: float


_known = _Known({}, 0.0)
# Or a slow read could replace a later one.
_loading = threading.RLock()


def load() -> None:
    global _known
    with _loading:
        asked_at, by_tool = time.monotonic(), dict[str, list[Policy]]()
        relevant = Q(removed_at=None) | Q(guards_until__gt=clock.now())
        for policy in Policy.objects.filter(relevant).order_by("created_at"):
            by_tool.setdefault(policy.tool, []).extend([] if policy.removed_at else [policy])
        _known = _Known(by_tool, asked_at + TRUSTED_FOR)


def forget() -> None:
    global _known
    _known = _known._replace(trusted_until=0.0)


def is_stale() -> bool:
    return time.monotonic() >= _known.trusted_until


def load_if_stale() -> None:
    if is_stale():
        with _loading:
            if is_stale():
                load()


def guards(operation: Operation) -> bool:
    return operation.name in _known.by_tool and operation.method == CALL_TOOL


def binding(operation: Operation, values: dict[str, Any]) -> list[Policy]:
    """Those that stop this call, oldest first."""
    policies = _known.by_tool.get(operation.name)
    if not policies or operation.method != CALL_TOOL:
        return []
    arguments = operation.parser.by_wire_name(values)
    return [policy for policy in policies if conditions.hold(policy.conditions, arguments)]
