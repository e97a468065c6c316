"""Arguments as real clients send them, turned into what they plainly mean."""

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

import msgspec

from apps.protocol import wire
from apps.protocol.wire import Json, JsonObject

UNKNOWN = "there is no such argument"
_NOT_TEXT = "Input should be a valid string"


class Problem(NamedTuple):
    path: Sequence[str | int]
    message: str


def _keep_digits(literal: str) -> float | str:
    number = float(literal)
    return number if Decimal(repr(number)) == Decimal(literal) else literal


# A number that a float would round goes on as a string, which Decimal reads exactly.
decode_exactly = msgspec.json.Decoder(float_hook=_keep_digits).decode


def repair(given: JsonObject, problems: Iterable[Problem], *, exact: bool) -> bool:
    """Mend nulls, strings of JSON and numeric ids where validation failed. Says if it did."""
    changed = False
    for problem in problems:
        parent, key = _locate(given, problem.path)
        if parent is None or problem.message == UNKNOWN:
            continue
        if parent[key] is None and isinstance(parent, dict):
            del parent[key]
            changed = True
        elif problem.message == _NOT_TEXT and problem.path[-1] == key and _is_exact(parent[key]):
            parent[key] = str(parent[key])
            changed = True
        elif (opened := open_string(parent[key], exact=exact)) is not parent[key]:
            parent[key] = opened
            changed = True
    return changed


def _is_exact(value: Json) -> bool:
    """A larger integer may have lost digits in a JavaScript client."""
    return type(value) is int and abs(value) < 2**53


def open_string(value: Json, *, exact: bool) -> Json:
    if not (isinstance(value, str) and value.lstrip().startswith(("{", "["))):
        return value
    text = value.encode()
    wire.check_depth(text)
    try:
        return decode_exactly(text) if exact else wire.decode(text)
    except (ValueError, ArithmeticError):
        return value


def booleans_for_numbers(
    value: Json, schemas: list[Json], path: tuple[str | int, ...] = ()
) -> Iterator[Problem]:
    """pydantic would read `true` as 1, which nobody means by it. `value` fits one of `schemas`."""
    options = [option for schema in schemas for option in _branches(schema)]
    kinds = {option.get("type") for option in options}
    if not kinds or None in kinds:  # Anything goes.
        return
    if isinstance(value, bool):
        if "boolean" not in kinds and not kinds.isdisjoint(("integer", "number")):
            yield Problem(path, "Input should be a number, not a boolean")
    elif isinstance(value, dict):
        objects = [option for option in options if option["type"] == "object"]
        for key, item in value.items():
            if isinstance(item, bool | dict | list):
                parts = [_field(option, key) for option in objects]
                yield from booleans_for_numbers(item, parts, (*path, key))
    elif isinstance(value, list):
        parts = [option["items"] for option in options if option["type"] == "array"]
        for index, item in enumerate(value):
            if isinstance(item, bool | dict | list):
                yield from booleans_for_numbers(item, parts, (*path, index))


def _branches(schema: Json) -> list[JsonObject]:
    if not isinstance(schema, dict):
        return [{}] if schema else []
    union = schema.get("anyOf") or schema.get("oneOf")
    return [branch for part in union for branch in _branches(part)] if union else [schema]


def _field(schema: JsonObject, key: str) -> Json:
    others = schema.get("additionalProperties", "properties" not in schema)
    return schema.get("properties", {}).get(key, others)


def _locate(given: JsonObject, path: Sequence[str | int]) -> tuple[Json, Json]:
    parent = key = None
    value: Json = given
    for step in path:
        in_dict = isinstance(value, dict) and step in value
        # A step that leads nowhere is pydantic's label for a branch of a union.
        if in_dict or (isinstance(value, list) and isinstance(step, int) and step < len(value)):
            parent, key, value = value, step, value[step]
    return parent, key
