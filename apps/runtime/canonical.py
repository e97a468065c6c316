"""One spelling for equal values, so that digests and stored arguments can be compared."""

import dataclasses
import decimal
import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any

import msgspec
from django.db.models import Model
from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from apps.authoring import Handle
from apps.protocol.wire import Json
from apps.runtime import sealing

SECRETS = (SecretStr, SecretBytes, Secret)
MASK = "**********"

_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_LONGEST_PLAIN_EXPONENT = 40
_LARGEST_EXACT_FLOAT = 2**53
_AS_THEY_ARE = {str, int, bool, type(None)}
_sorted_json = msgspec.json.Encoder(order="sorted").encode


class Canonical:
    def __init__(self, secret: Callable[[Json], Json], *, supplied_only: bool = False) -> None:
        self._secret = secret
        self._supplied_only = supplied_only

    def __call__(self, value: Any) -> Json:
        if type(value) in _AS_THEY_ARE:
            return value
        if isinstance(value, Mapping):
            return {self._key(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple | deque):
            return [self(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(self, value), key=_sorted_json)
        if isinstance(value, RootModel):
            return self(value.root)
        if isinstance(value, SECRETS):
            return self._secret(self(value.get_secret_value()))
        if isinstance(value, Enum):
            return self(value.value)
        if (fields := _fields(value, self._supplied_only)) is not None:
            return self(fields)
        return _scalar(value)

    def _key(self, key: Any) -> str:
        spelled = self(key)
        return spelled if isinstance(spelled, str) else _sorted_json(spelled).decode()


masked = Canonical(lambda _: MASK)
revealed = Canonical(lambda secret: secret)
_fingerprinted = Canonical(sealing.fingerprint, supplied_only=True)


def digest(value: Any) -> str:
    return hashlib.sha256(_sorted_json(_fingerprinted(value))).hexdigest()


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside `value` that is neither a container nor a string, integer or None."""
    pending = [value]
    while pending:
        item = pending.pop()
        if type(item) in _AS_THEY_ARE:
            continue
        if isinstance(item, Mapping):
            pending.extend(item.values())
        elif isinstance(item, list | tuple | deque | set | frozenset):
            pending.extend(item)
        elif (fields := _fields(item, supplied_only=False)) is not None:
            pending.extend(fields.values())
        else:
            yield item


def secrets_in(value: Any) -> list[Any]:
    return [leaf.get_secret_value() for leaf in leaves(value) if isinstance(leaf, SECRETS)]


def _fields(value: Any, supplied_only: bool) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        found = dict(value.model_extra or {})
        for name, field in type(value).model_fields.items():
            item = getattr(value, name)
            omitted = name not in value.model_fields_set or (item is None and field.default is None)
            if not (supplied_only and omitted):
                found[field.alias or name] = item
        return found
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _scalar(value: Any) -> Json:
    if isinstance(value, float):
        if not math.isfinite(value):
            return repr(value)
        whole = value.is_integer() and abs(value) < _LARGEST_EXACT_FLOAT
        return int(value) if whole else float(value)
    if isinstance(value, decimal.Decimal):
        exact = value.normalize(_EXACT)
        return f"{exact:f}" if abs(exact.adjusted()) < _LONGEST_PLAIN_EXPONENT else str(exact)
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, Handle):
        return value.handle
    if isinstance(value, Model):
        return f"{value._meta.label}:{value.pk}"
    # Reading an iterator would use it up; a client or a function has no value to compare.
    if isinstance(value, Iterator):
        return _type_name(value)
    return to_jsonable_python(value, fallback=_type_name)


def _type_name(value: object) -> str:
    return f"<{type(value).__qualname__}>"
