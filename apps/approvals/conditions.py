"""A policy's conditions on arguments: data that is compared, never code that is run."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from django.db.models import TextChoices

from apps.access.errors import InvalidChange
from apps.protocol.errors import quote
from apps.protocol.wire import Json, JsonObject
from apps.runtime import canonical

MAX_CONDITIONS = 10
MAX_VALUES = 200
MAX_TEXT = 500
EVERY = "*"

_is_number = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,6})?", re.ASCII).fullmatch
_MISSING = object()
_SECRET = object()


class Op(TextChoices):
    GT = "gt", "is more than"
    GTE = "gte", "is at least"
    LT = "lt", "is less than"
    LTE = "lte", "is at most"
    EQ = "eq", "is"
    NE = "ne", "is not"
    IN = "in", "is one of"
    NOT_IN = "not_in", "is none of"
    CONTAINS = "contains", "contains"
    STARTS_WITH = "starts_with", "starts with"
    ENDS_WITH = "ends_with", "ends with"
    PRESENT = "present", "is given"
    ABSENT = "absent", "is not given"


WITH_A_LIST = (Op.IN, Op.NOT_IN)
WITHOUT_A_VALUE = (Op.PRESENT, Op.ABSENT)
_ORDER: dict[str, Callable[[Decimal, Decimal], bool]] = {
    Op.GT: operator.gt,
    Op.GTE: operator.ge,
    Op.LT: operator.lt,
    Op.LTE: operator.le,
}
_ON_TEXT: dict[str, Callable[[str, str], bool]] = {
    Op.CONTAINS: str.__contains__,
    Op.STARTS_WITH: str.startswith,
    Op.ENDS_WITH: str.endswith,
}


class _Unknown(Exception):
    """The condition cannot be evaluated for these arguments."""


class _Comparable(canonical.Canonical):
    """Keeps a Decimal apart from text that looks like one."""

    def __call__(self, value: Any, given: Json = None) -> Json:
        return value if isinstance(value, Decimal) else super().__call__(value, given)


# Whether a call is stopped would tell a policy's author something of the secret.
_comparable = _Comparable(lambda _: _SECRET)


def hold(conditions: Sequence[JsonObject], arguments: Mapping[str, Any]) -> bool:
    """True if all of them do, and also if any one cannot be evaluated."""
    try:
        outcomes = [_holds(condition, arguments) for condition in conditions]
    except Exception:  # Arguments are of the authors' own types, so anything may go wrong.
        return True
    return all(outcomes)


def checked(conditions: Sequence[JsonObject], schema: JsonObject) -> list[JsonObject]:
    """As they are stored, with every value as text, so that no digit of it is lost."""
    if len(conditions) > MAX_CONDITIONS:
        raise InvalidChange(f"A policy can have at most {MAX_CONDITIONS} conditions.")
    return [_checked(each["path"], each["op"], each.get("value"), schema) for each in conditions]


def describe(conditions: Sequence[JsonObject]) -> str:
    def one(path: str, op: str, value: str | list[str] | None) -> str:
        shown = ", ".join(value) if isinstance(value, list) else value or ""
        return f"{path} {Op(op).label} {shown}".rstrip()

    return " and ".join(one(**each) for each in conditions) or "always"


def _holds(condition: JsonObject, arguments: Mapping[str, Any]) -> bool:
    name, *rest = condition["path"].split(".")
    found = _follow(_comparable(arguments[name]) if name in arguments else _MISSING, rest)
    outcomes = [_compare(each, condition["op"], condition["value"]) for each in found]
    return any(outcomes)


def _follow(value: Any, path: Sequence[str]) -> Iterator[Any]:
    if not path or value is _SECRET:
        yield value
    elif path[0] == EVERY and isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _follow(item, path[1:])
    elif isinstance(value, dict):
        yield from _follow(value.get(path[0], _MISSING), path[1:])
    elif isinstance(value, list) and int(path[0]) < len(value):
        yield from _follow(value[int(path[0])], path[1:])
    elif value is None or value is _MISSING or isinstance(value, list):
        yield _MISSING
    else:
        raise _Unknown


def _compare(found: Any, op: str, expected: Any) -> bool:
    if op in WITHOUT_A_VALUE:
        return (found is not None and found is not _MISSING) == (op == Op.PRESENT)
    if op in _ORDER:
        return _ORDER[op](_number(found), _number(expected))
    if op in _ON_TEXT and isinstance(found, str):
        return _ON_TEXT[op](found, expected)
    if op == Op.CONTAINS and isinstance(found, list):
        return any(_equal(item, expected) for item in found)
    if op in (Op.EQ, Op.NE):
        return _equal(found, expected) == (op == Op.EQ)
    if op in WITH_A_LIST:
        return any(_equal(found, each) for each in expected) == (op == Op.IN)
    raise _Unknown


def _equal(found: Any, expected: str) -> bool:
    if isinstance(found, str):
        return found == expected
    if isinstance(found, bool) and expected.lower() in ("true", "false"):
        return found == (expected.lower() == "true")
    return _number(found) == _number(expected)


def _number(value: Any) -> Decimal:
    """A float counts as the digits that it prints as, so 0.1 is 0.1."""
    if type(value) not in (int, float, Decimal, str) or not _is_number(text := str(value)):
        raise _Unknown
    return Decimal(text)


def _checked(path: str, op: str, value: Json, schema: JsonObject) -> JsonObject:
    if op not in Op.values:
        raise InvalidChange(f"There is no comparison {quote(op)}. Use {', '.join(Op.values)}.")
    _require_path(path, schema)
    if op in WITHOUT_A_VALUE:
        if value not in (None, ""):
            raise InvalidChange(f"'{op}' takes no value.")
        return {"path": path, "op": op, "value": None}
    if op in WITH_A_LIST:
        if not (isinstance(value, list) and 0 < len(value) <= MAX_VALUES):
            raise InvalidChange(f"'{op}' takes a list of 1 to {MAX_VALUES} values.")
        return {"path": path, "op": op, "value": [_text(each, path) for each in value]}
    text = _text(value, path)
    if op in _ORDER and not _is_number(text):
        raise InvalidChange(f"{path} can be ordered only against a number, not {quote(text)}.")
    return {"path": path, "op": op, "value": text}


def _require_path(path: str, schema: JsonObject) -> None:
    parts = path.split(".")
    if not (all(parts) and path.isprintable() and len(path) <= MAX_TEXT):
        raise InvalidChange(f"{quote(path)} is not a path. Write one like order.lines.*.price.")
    for part in parts:
        known = schema.get("properties")
        if known is None or part == EVERY:
            items = schema.get("items")
            schema = items if isinstance(items, dict) else {}
        elif part in known:
            schema = known[part] if isinstance(known[part], dict) else {}
        elif schema.get("additionalProperties"):
            return
        else:
            raise InvalidChange(
                f"The tool has no argument {quote(path)}. In place of {quote(part)} it takes: "
                f"{', '.join(known) or 'nothing'}."
            )


def _text(value: Json, path: str) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if not isinstance(value, str | int | float) or len(text) > MAX_TEXT:
        raise InvalidChange(
            f"Compare {path} with a number, true, false or text of up to {MAX_TEXT} characters."
        )
    return text
