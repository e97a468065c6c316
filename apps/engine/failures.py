"""A step's exception, stored so that it can be raised the same way on every replay."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

from apps.engine.outcomes import FAULT_MARK
from apps.protocol import wire
from apps.protocol.wire import Json, JsonObject
from apps.runs import faults

_PLAIN = (str, int, float, bool, type(None), list, dict)


def describe(error: BaseException, fault: str, hidden: Sequence[object]) -> JsonObject:
    def plain(value: Any) -> Json:
        if isinstance(value, _PLAIN):
            with suppress(TypeError, ValueError):
                return _scrubbed(wire.decode(wire.encode(value)), hidden)
        text = faults.scrub(str(value), hidden)
        return text.encode(errors="backslashreplace").decode()

    ancestry = [cls for cls in type(error).__mro__ if issubclass(cls, Exception)]
    return {
        "types": [f"{cls.__module__}:{cls.__qualname__}" for cls in ancestry],
        "message": plain(error),
        "args": [plain(argument) for argument in error.args],
        "attributes": {k: plain(v) for k, v in vars(error).items() if isinstance(v, _PLAIN)},
        "fault": fault,
    }


def rebuild(failure: JsonObject) -> Exception:
    """An instance of the same class, or of its nearest ancestor that can be found.

    Nothing is imported and no `__init__` runs, so a journal cannot make code run.
    """
    error: Exception = Exception(failure["message"])
    for name in failure["types"]:
        module, _, path = name.partition(":")
        with suppress(Exception):
            cls: Any = reduce(getattr, path.split("."), sys.modules[module])
            if issubclass(cls, Exception):
                candidate = cls.__new__(cls)
                vars(candidate).update(failure["attributes"])
                candidate.args = tuple(failure["args"])
                if str(candidate) != failure["message"]:
                    candidate.args = (failure["message"],)
                error = candidate
                break
    setattr(error, FAULT_MARK, failure["fault"])
    return error


def _scrubbed(value: Json, hidden: Sequence[object]) -> Json:
    if isinstance(value, dict):
        return {key: _scrubbed(item, hidden) for key, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item, hidden) for item in value]
    return faults.scrub(value, hidden) if isinstance(value, str) else value
