"""On Python 3.11 pydantic refuses `typing.TypedDict`, which is the one that authors import."""

import dataclasses
import sys
import typing
from typing import Any, NotRequired, Required, cast, get_args, get_origin, get_type_hints

import typing_extensions

_HOOK = "__get_pydantic_core_schema__"


def admit(hint: Any, seen: tuple[type, ...] = ()) -> None:
    """Has each such class inside `hint` validated as its `typing_extensions` twin."""
    if sys.version_info >= (3, 12):
        return
    inner = list(get_args(hint))
    if isinstance(hint, type) and hint not in seen:
        seen = (*seen, hint)
        if typing.is_typeddict(hint) and _HOOK not in vars(hint):
            fields = get_type_hints(hint, include_extras=True)
            _pair(hint, fields)
            inner += fields.values()
        elif dataclasses.is_dataclass(hint):
            inner += _resolved(hint)
    for each in inner:
        admit(each, seen)


def _resolved(cls: type) -> list[Any]:
    try:
        return list(get_type_hints(cls).values())
    except NameError:  # pydantic has further places to look, and says so if it fails.
        return []


def _pair(cls: Any, fields: dict[str, Any]) -> None:
    marked = {
        name: hint
        if name in cls.__required_keys__ or get_origin(hint) in (Required, NotRequired)
        else NotRequired[hint]
        for name, hint in fields.items()
    }
    twin = cast(Any, typing_extensions.TypedDict)(cls.__name__, marked)
    twin.__doc__ = cls.__doc__
    twin.__pydantic_config__ = getattr(cls, "__pydantic_config__", {})
    setattr(cls, _HOOK, staticmethod(lambda _, handler: handler.generate_schema(twin)))
