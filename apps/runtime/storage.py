"""Typed values to rows and back, with their secrets sealed."""

from typing import Any, NamedTuple

from pydantic import TypeAdapter

from apps.authoring import Handle
from apps.protocol import wire
from apps.protocol.wire import Json
from apps.runtime import canonical, sealing


class Stored(NamedTuple):
    shown: Json  # Safe to display: secrets are masked.
    sealed: str  # The whole value, encrypted, if it holds any secret.

    def open(self) -> Json:
        return sealing.unseal(self.sealed) if self.sealed else self.shown


def dump(adapter: TypeAdapter[Any], value: Any) -> Stored:
    options: dict[str, Any] = {"by_alias": True, "round_trip": True, "warnings": "error"}
    shown = wire.decode(adapter.dump_json(value, fallback=handle_as_text, **options))
    if not canonical.secrets_in(value):
        return Stored(shown, "")
    return Stored(shown, sealing.seal(_unmask(shown, adapter.dump_python(value, **options))))


def load(adapter: TypeAdapter[Any], stored: Stored) -> Any:
    return adapter.validate_json(wire.encode(stored.open()), by_alias=True, by_name=True)


def handle_as_text(value: object) -> str:
    """For a handle that no annotation announced."""
    if isinstance(value, Handle):
        return value.handle
    raise TypeError(f"A {type(value).__name__} cannot be turned into JSON.")


def _unmask(shown: Json, value: Any) -> Json:
    """`shown` with its secrets put back, from the same value dumped as Python objects."""
    if isinstance(value, (*canonical.SECRETS, set, frozenset)):
        return canonical.revealed(value)
    if isinstance(shown, dict) and isinstance(value, dict):
        pairs = zip(shown.items(), value.values(), strict=True)
        return {key: _unmask(item, original) for (key, item), original in pairs}
    if isinstance(shown, list) and isinstance(value, list | tuple):
        return [_unmask(*pair) for pair in zip(shown, value, strict=True)]
    return shown
