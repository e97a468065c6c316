"""Columns that hold whatever a caller sent, the same way on every database."""

from typing import TYPE_CHECKING, Any

from django.db import models

from apps.protocol import wire

if TYPE_CHECKING:
    _Text = models.Field[Any, Any]
else:
    _Text = models.Field


class JsonText(_Text):
    """JSON kept as text: `jsonb` would refuse NUL and reorder keys. Not for use in filters."""

    empty_strings_allowed = False

    def get_internal_type(self) -> str:
        return "TextField"

    def from_db_value(self, value: str | None, *_: Any) -> Any:
        return None if value is None else wire.decode(value)

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else wire.encode(value).decode()


def storable(text: str) -> str:
    """`text` for an ordinary text column, with NUL and lone surrogates spelled out."""
    return text.encode(errors="backslashreplace").decode().replace("\x00", "\\x00")
