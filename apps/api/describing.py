"""What the OpenAPI schema says of every route, besides its own serializers."""

from typing import Any

from drf_spectacular.openapi import AutoSchema

_PROBLEM = {"type": "object", "properties": {"detail": {"type": "string"}}, "required": ["detail"]}
_REFUSAL = {"description": "A refusal.", "content": {"application/json": {"schema": _PROBLEM}}}


class Description(AutoSchema):
    def get_operation(self, *args: Any, **kwargs: Any) -> Any:
        if operation := super().get_operation(*args, **kwargs):
            operation["responses"]["4XX"] = _REFUSAL
        return operation

    def get_auth(self) -> Any:
        return [{"key": []}]
