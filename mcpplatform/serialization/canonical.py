"""One spelling for equal values, so that digests and stored arguments can be compared."""

import dataclasses
import decimal
import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any, TypeAlias

import msgspec
from pydantic import AliasChoices, BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from mcpplatform import time_slices
from mcpplatform.authoring import Handle
from mcpplatform.backend import Fingerprinter
from mcpplatform.protocol import fractions, wire
from mcpplatform.protocol.fractions import LongFraction
from mcpplatform.protocol.wire import Json

SECRETS = (SecretStr, SecretBytes, Secret)
MASK = "**********"

# Beyond any float. Written out, or turned into an integer, "1e50000000" would take megabytes.
MAX_EXPONENT = 1000
HUGE_EXPONENT = f"Input should have an exponent from -{MAX_EXPONENT} to {MAX_EXPONENT}"

_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_LONGEST_PLAIN_EXPONENT = 40
_LARGEST_EXACT_FLOAT = 2**53
_AS_THEY_ARE = {str, int, bool, type(None)}
_sorted_json = msgspec.json.Encoder(order="sorted", enc_hook=fractions.write).encode


# Whether to leave out a model's field, given the model and the field's name, info and value.
Omits: TypeAlias = Callable[[BaseModel, str, FieldInfo, Any], bool]

_FAMILIES: dict[str, Any] = {
    "mapping": Mapping,
    "sequence": (list, tuple, deque),
    "set": (set, frozenset),
    "root": RootModel,
    "secret": SECRETS,
    "enum": Enum,
    "model": BaseModel,
}


@lru_cache(maxsize=4096)
def _family(kind: type) -> str:
    """Asked once for each type, since `isinstance` is slow on abstract classes and models."""
    for family, bases in _FAMILIES.items():
        if issubclass(kind, bases):
            return family
    return "dataclass" if dataclasses.is_dataclass(kind) else "scalar"


class Canonical:
    def __init__(self, secret: Callable[[Json], Json], omits: Omits | None = None) -> None:
        self._secret = secret
        self._omits = omits

    def __call__(self, value: Any, given: Json = None) -> Json:
        """`given` is the JSON that `value` came from, to tell a dataclass's defaults by."""
        if (kind := type(value)) in _AS_THEY_ARE:
            return value
        if kind is float:
            return _float(value)
        match _family(value.__class__):
            case "model":
                return self._object(_model_fields(value, self._omits), given)
            case "scalar":
                return _scalar(value)
            case "mapping":
                return self._object({self._key(key): item for key, item in value.items()}, given)
            case "dataclass":
                return self._object(_dataclass_fields(value, given), given)
            case "sequence" if isinstance(given, list) and len(given) == len(value):
                return list(map(self, value, given))
            case "sequence":
                return list(map(self, value))
            case "set":
                return sorted(map(self, value), key=_sorted_json)
            case "root":
                return self(value.root, given)
            case "secret":
                return self._secret(self(value.get_secret_value()))
        return self(value.value)

    def _object(self, fields: dict[str, Any], given: Json) -> Json:
        for key, item in fields.items():
            if (kind := type(item)) is float:
                fields[key] = _float(item)
            elif kind not in _AS_THEY_ARE:
                fields[key] = self(item, given.get(key) if isinstance(given, dict) else None)
        return fields

    def _key(self, key: Any) -> str:
        spelled = self(key)
        return spelled if isinstance(spelled, str) else _sorted_json(spelled).decode()


def _not_supplied(model: BaseModel, name: str, field: FieldInfo, item: Any) -> bool:
    return name not in model.model_fields_set or (item is None and field.default is None)


def _at_default(model: BaseModel, name: str, field: FieldInfo, item: Any) -> bool:
    if field.default_factory:
        return isinstance(item, list | dict | set) and not item
    return not field.is_required() and revealed(item) == revealed(field.default)


def _adds_nothing(model: BaseModel, name: str, field: FieldInfo, item: Any) -> bool:
    return name not in model.model_fields_set or is_default(item, field)


def is_default(value: Any, field: FieldInfo, given: Json = None) -> bool:
    """Whether `value` is what the field would have been if it had been left out."""
    if field.default_factory in (list, dict, set, tuple, frozenset):
        return isinstance(value, list | dict | set | tuple | frozenset) and not value
    if field.is_required() or field.default_factory:
        return False
    if field.default is None:
        return value is None or given == ""
    # A validator may have changed what was sent, and is not run on a default.
    return is_same(value, field.default) or (given is not None and is_same(given, field.default))


def is_same(value: Any, default: Any) -> bool:
    """Whether `value` equals `default`.

    A default is not validated, so a Decimal may have a plain 0 for one.
    """
    if isinstance(value, decimal.Decimal) and type(default) in (int, float, str):
        with suppress(ArithmeticError):
            default = decimal.Decimal(str(default))
    return _sorted_json(revealed(value)) == _sorted_json(revealed(default))


masked = Canonical(lambda _: MASK)
revealed = Canonical(lambda secret: secret)


def digest(value: Any, fingerprint: Fingerprinter = lambda _: MASK, given: Json = None) -> str:
    """A digest of what a caller supplied. A generated default cannot make a retry look new."""
    return _digest(Canonical(fingerprint, _not_supplied)(value, given))


def digest_without_defaults(value: Any, fingerprint: Fingerprinter, given: Json) -> str:
    """Like `digest`, but a model's field that was given its own default counts as left out."""
    return _digest(Canonical(fingerprint, _adds_nothing)(value, given))


def digest_of_inputs(value: Any, fingerprint: Fingerprinter) -> str:
    """A digest of a step's inputs. A model may still gain a field that has a default."""
    return _digest(Canonical(fingerprint, _at_default)(value))


def _digest(plain: Json) -> str:
    return hashlib.sha256(_sorted_json(plain)).hexdigest()


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside `value` that is neither a container nor a plain JSON value."""
    pending, visited = [value], 0
    while pending:
        item = pending.pop()
        if (kind := type(item)) in _AS_THEY_ARE or (kind is float and math.isfinite(item)):
            continue
        if not (visited := visited + 1) % wire.PIECE_ITEMS:
            time_slices.pause(is_first=visited == wire.PIECE_ITEMS)
        match _family(item.__class__):
            case "model" | "root":
                pending += _model_fields(item).values()
            case "scalar" | "secret" | "enum":
                yield item
            case "mapping":
                pending += item.values()
            case "sequence" | "set":
                pending += item
            case _:
                pending += _dataclass_fields(item).values()


def secrets_in(value: Any) -> list[Any]:
    return [
        leaf.get_secret_value() for leaf in leaves(value) if _family(leaf.__class__) == "secret"
    ]


def has_non_finite(value: Any) -> bool:
    return any(
        (isinstance(leaf, float) and not math.isfinite(leaf))
        or (isinstance(leaf, decimal.Decimal) and not leaf.is_finite())
        for leaf in leaves(value)
    )


def number_problem(value: Any, *, must_be_finite: bool = True) -> str:
    """What is wrong with a number in `value`, which someone has sent. Empty if nothing is."""
    for leaf in leaves(value):
        if isinstance(leaf, decimal.Decimal) and leaf.is_finite():
            if abs(leaf.adjusted()) > MAX_EXPONENT:
                return HUGE_EXPONENT
        elif must_be_finite and has_non_finite(leaf):
            return "Input should be a finite number"
    return ""


def input_name(name: str, field: FieldInfo) -> str:
    """The key under which a model takes this field."""
    alias = field.validation_alias
    if isinstance(alias, AliasChoices):
        return next((choice for choice in alias.choices if isinstance(choice, str)), name)
    return alias if isinstance(alias, str) else field.alias or name


@lru_cache(maxsize=4096)
def _declared(model: type[BaseModel]) -> list[tuple[str, str, FieldInfo | None]]:
    """Each field's name, its key, and its info if it can be left out."""
    return [
        (name, input_name(name, field), None if field.is_required() else field)
        for name, field in model.model_fields.items()
    ]


def _model_fields(value: Any, omits: Omits | None = None) -> dict[str, Any]:
    found = dict(extra) if (extra := value.__pydantic_extra__) else {}
    for name, key, optional in _declared(value.__class__):
        item = getattr(value, name)
        if not (optional and omits and omits(value, name, optional, item)):
            found[key] = item
    return found


def _dataclass_fields(value: Any, given: Json = None) -> dict[str, Any]:
    fields = dataclasses.fields(value)
    # With any other key, such as an alias, there is no telling which fields were supplied.
    if isinstance(given, dict) and given.keys() <= {each.name for each in fields}:
        fields = tuple(each for each in fields if each.name in given or not _generated(each))
    return {each.name: getattr(value, each.name) for each in fields}


def _generated(field: "dataclasses.Field[Any]") -> bool:
    return field.default_factory is not dataclasses.MISSING or isinstance(field.default, FieldInfo)


def _float(value: float) -> Json:
    if value.is_integer() and abs(value) < _LARGEST_EXACT_FLOAT:
        return int(value)
    return float(value) if math.isfinite(value) else repr(value)


def _scalar(value: Any) -> Json:
    if isinstance(value, LongFraction):
        return LongFraction(_scalar(decimal.Decimal(value.digits)))
    if isinstance(value, float):
        return _float(value)
    if isinstance(value, decimal.Decimal):
        exact = value.normalize(_EXACT)
        return f"{exact:f}" if abs(exact.adjusted()) < _LONGEST_PLAIN_EXPONENT else str(exact)
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, Handle):
        return value.handle
    if hasattr(type(value), "_meta") and hasattr(value, "pk"):  # A Django model.
        return f"{value._meta.label}:{value.pk}"
    # Reading an iterator would use it up; a client or a function has no value to compare.
    if isinstance(value, Iterator):
        return _type_name(value)
    return to_jsonable_python(value, fallback=_type_name)


def _type_name(value: object) -> str:
    return f"<{type(value).__qualname__}>"
