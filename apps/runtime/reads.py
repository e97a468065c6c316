"""Rows by primary key. Reads that arrive together share one query and one connection."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Generic, TypeVar

from django.db import connections
from django.db.models import Model

from apps.runtime.batching import Batcher
from apps.runtime.connections import in_transaction
from apps.runtime.statements import fields_of

M = TypeVar("M", bound=Model)


class Reader(Generic[M]):
    """For a model whose first field is its primary key, and is text."""

    def __init__(self, model: type[M]) -> None:
        self._model = model
        self._names = list(fields_of(model))
        self._batches = Batcher("reads", self._read)

    def get(self, key: str) -> M | None:
        return self.get_many([key])[0]

    def get_many(self, keys: Sequence[str]) -> list[M | None]:
        return self._read([keys])[0] if in_transaction() else self._batches.ask(keys)

    def _read(self, requests: Sequence[Sequence[str]]) -> list[list[M | None]]:
        database, keys = connections["default"], list(chain(*requests))
        with database.cursor() as cursor:
            cursor.execute(f"{self._select} ({', '.join(['%s'] * len(keys))})", keys)
            rows = {row[0]: row for row in cursor.fetchall()}
        # An instance for each reader, since readers change them.
        return [
            [self._instance(rows[key], database) if key in rows else None for key in request]
            for request in requests
        ]

    def _instance(self, row: Sequence[Any], database: Any) -> M:
        values = list(row)
        for index, column, convert in self._converters:
            values[index] = convert(values[index], column, database)
        return self._model.from_db("default", self._names, values)

    @cached_property
    def _select(self) -> str:
        columns = ", ".join(f'"{name}"' for name in self._names)
        return f'SELECT {columns} FROM "{self._model._meta.db_table}" WHERE "{self._names[0]}" IN'

    @cached_property
    def _converters(self) -> list[tuple[int, Any, Any]]:
        database, table = connections["default"], self._model._meta.db_table
        columns: list[Any] = [field.get_col(table) for field in fields_of(self._model).values()]
        return [
            (index, column, convert)
            for index, column in enumerate(columns)
            for convert in database.ops.get_db_converters(column)
            + column.get_db_converters(database)
        ]
