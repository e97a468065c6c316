"""SQL for the few queries on every call's path, where compiling a query costs more than it."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

from django.db import connections
from django.db.models import AutoField, Field, Model

M = TypeVar("M", bound=Model)


class Statement(NamedTuple):
    sql: str
    params: list[Any]


class Exists(NamedTuple):
    model: type[Model]
    where: Mapping[str, Any]
    lock: bool = False  # Keeps it true until the transaction ends.


def insert(row: Model, *, only_if: Exists | None = None, on_conflict: str = "") -> Statement:
    model = type(row)
    params = _prepare(model, {name: getattr(row, name) for name in _fields(model)})
    condition = "TRUE"  # SQLite cannot parse ON CONFLICT after a SELECT with no WHERE.
    if only_if:
        test = _assignments(only_if.model, tuple(only_if.where), " AND ")
        if only_if.lock and connections["default"].features.has_select_for_update:
            test += " FOR NO KEY UPDATE"
        condition = f'EXISTS (SELECT 1 FROM "{only_if.model._meta.db_table}" WHERE {test})'
        params += _prepare(only_if.model, only_if.where)
    return Statement(f"{_insert_into(model)} WHERE {condition} {on_conflict}", params)


def update(model: type[Model], values: Mapping[str, Any], where: Mapping[str, Any]) -> Statement:
    changes = _assignments(model, tuple(values), ", ")
    test = _assignments(model, tuple(where), " AND ")
    sql = f'UPDATE "{model._meta.db_table}" SET {changes} WHERE {test}'
    return Statement(sql, _prepare(model, values) + _prepare(model, where))


@cache
def replacing(model: type[Model], *unique: str) -> str:
    """An `on_conflict` that overwrites the row which has the same `unique` columns."""
    changes = ", ".join(f'"{n}" = excluded."{n}"' for n in _fields(model) if n not in unique)
    return f"ON CONFLICT ({', '.join(unique)}) DO UPDATE SET {changes}"


@cache
def _fields(model: type[Model]) -> dict[str, "Field[Any, Any]"]:
    concrete = cast("list[Field[Any, Any]]", model._meta.concrete_fields)
    return {field.attname: field for field in concrete if not isinstance(field, AutoField)}


@cache
def _insert_into(model: type[Model]) -> str:
    columns = ", ".join(f'"{name}"' for name in _fields(model))
    marks = ", ".join(["%s"] * len(_fields(model)))
    return f'INSERT INTO "{model._meta.db_table}" ({columns}) SELECT {marks}'


@cache
def _assignments(model: type[Model], names: tuple[str, ...], separator: str) -> str:
    return separator.join(f'"{_fields(model)[name].column}" = %s' for name in names)


def _prepare(model: type[Model], values: Mapping[str, Any]) -> list[Any]:
    fields, database = _fields(model), connections["default"]
    return [fields[name].get_db_prep_save(value, database) for name, value in values.items()]


def fetch(model: type[M], primary_key: str) -> M | None:
    database = connections["default"]
    sql, names, converters = _select(model, database.vendor)
    with database.cursor() as cursor:
        cursor.execute(sql, [primary_key])
        row = cursor.fetchone()
    if row is None:
        return None
    values = list(row)
    for index, column, convert in converters:
        values[index] = convert(values[index], column, database)
    return model.from_db("default", names, values)


@cache
def _select(model: type[Model], _vendor: str) -> tuple[str, list[str], list[tuple[int, Any, Any]]]:
    database, meta = connections["default"], model._meta
    columns: list[Any] = [field.get_col(meta.db_table) for field in _fields(model).values()]
    converters = [
        (index, column, convert)
        for index, column in enumerate(columns)
        for convert in database.ops.get_db_converters(column) + column.get_db_converters(database)
    ]
    names = ", ".join(f'"{name}"' for name in _fields(model))
    sql = f'SELECT {names} FROM "{meta.db_table}" WHERE "{meta.pk.column}" = %s'
    return sql, list(_fields(model)), converters
