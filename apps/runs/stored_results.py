"""Stores a large result once, in its own run. Journal entries only name that run."""

from typing import Any

from mcpplatform import time_slices
from mcpplatform.apps.database.fields import JsonText
from mcpplatform.serialization import results

# In an entry's value, in place of a result: the id of the run that has it.
RESULT_OF = "result_of"


class ResultText(JsonText):
    """A result, without the second copy of a large value that the protocol wants."""

    def from_db_value(self, value: str | None, *_: Any) -> Any:
        return results.unpack(super().from_db_value(value))

    def to_text(self, value: Any) -> str:
        packed = results.pack(value)
        return super().to_text(value) if packed is value else time_slices.encode(packed).decode()
