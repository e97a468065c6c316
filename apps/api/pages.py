"""Cursor pagination, newest first."""

import re
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError as UnfitValue
from rest_framework.exceptions import NotFound, ValidationError
from rest_framework.pagination import BasePagination, Cursor, CursorPagination
from rest_framework.request import Request

_is_position = re.compile(r"[\w :.+-]*", re.ASCII).fullmatch


class ById(CursorPagination):
    ordering = "-id"
    page_size = 50
    page_size_query_param = "limit"
    max_page_size = 200

    def paginate_queryset(self, queryset: Any, request: Request, view: Any = None) -> Any:
        try:
            page: Any = super().paginate_queryset(queryset, request, view)
        except (NotFound, UnfitValue, OverflowError, ValueError):
            raise ValidationError({"cursor": ["Use the `next` link as it was given."]}) from None
        if settings.MCP_PUBLIC_URL:  # Behind a proxy, the request does not know its own scheme.
            self.base_url = settings.MCP_PUBLIC_URL + request.get_full_path()
        return page

    def decode_cursor(self, request: Request) -> Cursor | None:
        cursor = super().decode_cursor(request)
        if cursor and not _is_position(str(cursor.position)):
            raise NotFound
        return cursor


def by(order: str) -> type[ById]:
    return type("Pages", (ById,), {"ordering": order})


class Whole(BasePagination):
    """For a list that is not of rows, and comes in one piece."""

    def get_paginated_response_schema(self, schema: Any) -> Any:
        return {"type": "object", "properties": {"results": schema}, "required": ["results"]}
