"""What every resource shares: rows scoped to the key's user, and JSON bodies."""

from typing import Any, TypeVar, cast

import msgspec
from django.contrib.auth.models import User
from django.db.models import Model
from rest_framework.exceptions import ParseError
from rest_framework.serializers import Serializer
from rest_framework.viewsets import ReadOnlyModelViewSet

from apps.protocol import wire
from apps.protocol.errors import ProtocolError

M = TypeVar("M", bound=Model)


class Resource(ReadOnlyModelViewSet[M]):
    lookup_value_regex = "[a-z0-9_]+"
    detail_serializer_class: type[Serializer[M]]

    @property
    def user(self) -> User:
        return cast(User, self.request.user)

    def get_serializer_class(self) -> Any:
        return self.serializer_class if self.action == "list" else self.detail_serializer_class

    def body(self, shape: type[Serializer[Any]]) -> dict[str, Any]:
        """JSON whatever its Content-Type says, within the endpoint's limits. None means `{}`."""
        text = self.request.body.strip() or b"{}"
        try:
            wire.check_depth(text)
            data = wire.decode(text)
        except (msgspec.DecodeError, UnicodeError, ProtocolError) as error:
            raise ParseError(f"The body is not valid JSON: {wire.explain(error, text)}") from None
        if not isinstance(data, dict):
            raise ParseError("The body must be a JSON object.")
        serializer = shape(data=data)
        serializer.is_valid(raise_exception=True)
        return dict(serializer.validated_data)
