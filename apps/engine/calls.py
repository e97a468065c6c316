"""One request to call something, with its arguments checked."""

from dataclasses import dataclass, field
from typing import Any

from apps.authoring import Caller, Client, Handle
from apps.catalog.operations import Operation
from apps.engine.link import Link
from apps.protocol.wire import JsonObject
from apps.runs.states import KeySource
from apps.runtime import canonical


@dataclass(slots=True)
class Call:
    operation: Operation
    name: str  # As the client gave it: for a template, the URI.
    caller: Caller
    client: Client
    link: Link
    given: JsonObject
    values: dict[str, Any]
    request_state: str | None = None
    responses: JsonObject | None = None
    keys: dict[KeySource, str] = field(default_factory=dict)


def handles_in(operation: Operation, values: dict[str, Any]) -> list[Handle[Any]]:
    if not operation.parser.has_handles:
        return []
    return [leaf for leaf in canonical.leaves(values) if isinstance(leaf, Handle)]
