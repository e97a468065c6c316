"""Precompiled inserts and updates for the path of a call, which many calls can share.

Compiling a query costs the ORM more than running it costs the database, so each template is
compiled once. PostgreSQL gets all the rows of a template as one JSON value; SQLite, which has no
round trips to save, gets them one by one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from django.db import connections
from django.db.models import AutoField, Field, Model, TextField
from django.db.models.base import ModelState

from mcpplatform.apps.database.fields import JsonText

_Field: TypeAlias = "Field[Any, Any]"
M = TypeVar("M", bound=Model)

LARGE_LENGTH = 256 * 1024


class Exists(NamedTuple):
    """A row that must be there. It is locked, so that it stays as found until the commit."""

    model: type[Model]
    where: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Template:
    fields: Sequence[_Field]  # One for each value of a row.
    one: Callable[[Sequence[str]], str]  # The SQL for one row, given a placeholder for each value.
    many: Callable[[Sequence[str], str], str]  # The same for a relation of rows.
    identity: int  # The value by which `many` reports the rows that it applied; -1 is their number.

    @cached_property
    def json_positions(self) -> list[int]:
        return [index for index, field in enumerate(self.fields) if isinstance(field, JsonText)]

    @cached_property
    def long_columns(self) -> list[tuple[int, Callable[[Any], str] | None]]:
        """The position of each column of unbounded text, and its encoder if it holds JSON."""
        return [
            (index, field.to_text if isinstance(field, JsonText) else None)
            for index, field in enumerate(self.fields)
            if isinstance(field, JsonText | TextField)
        ]

    @cached_property
    def sql_for_one(self) -> str:
        return self.one(["%s"] * len(self.fields))

    @cached_property
    def sql_for_many(self) -> str:
        """Takes the rows, their number, and a setting in which to leave those that it applied."""
        database = connections["default"]
        # Cast to text, since a cast to varchar(n) would cut a value that is too long.
        types = [str(field.cast_db_type(database)) for field in self.fields]
        values = [
            f"(v->>{index})::{'text' if kind.startswith('varchar') else kind}"
            for index, kind in enumerate(types)
        ]
        # The limit changes nothing but the planner's guess of how many rows there are.
        rows = "(SELECT * FROM jsonb_array_elements(%s) WITH ORDINALITY LIMIT %s) AS given (v, n)"
        return (
            f"WITH applied (id) AS ({self.many(values, rows)}) "
            "SELECT set_config(%s, coalesce(json_agg(id), '[]')::text, true) FROM applied"
        )


class Statement(NamedTuple):
    template: Template
    values: list[Any]


class LargeStatement(Statement):
    """One with so much text that others should not wait for it."""


def new_row(model: type[M], **values: Any) -> M:
    """Like `model(**values)` for columns by their `attname`, without its checks and signals."""
    fixed, factories = _defaults_of(model)
    row = model.__new__(model)
    row.__dict__ = columns = {**fixed, **values, "_state": ModelState()}
    for name, factory in factories:
        if name not in values:
            columns[name] = factory()
    return row


def insert(row: Model, *, only_if: Exists | None = None, on_conflict: str = "") -> Statement:
    model, (other, where) = type(row), only_if or (None, {})
    template = _insert_template(model, other, tuple(where), on_conflict)
    return _statement(template, [*_values_of(model)(row), *where.values()])


def update(model: type[Model], values: Mapping[str, Any], where: Mapping[str, Any]) -> Statement:
    template = _update_template(model, tuple(values), tuple(where))
    return _statement(template, [*values.values(), *where.values()])


@cache
def replacing(model: type[Model], *unique: str) -> str:
    """An `on_conflict` that overwrites the row which has the same `unique` columns."""
    changes = ", ".join(f'"{n}" = excluded."{n}"' for n in fields_of(model) if n not in unique)
    return f"ON CONFLICT ({', '.join(unique)}) DO UPDATE SET {changes}"


@cache
def adding(model: type[Model], *totals: str) -> str:
    """An `on_conflict` that adds to the `totals` of the row which has the same id."""
    sums = ", ".join(f'"{n}" = {_table(model)}."{n}" + excluded."{n}"' for n in totals)
    return f"ON CONFLICT (id) DO UPDATE SET {sums}"


@cache
def fields_of(model: type[Model]) -> dict[str, _Field]:
    concrete = cast("list[_Field]", model._meta.concrete_fields)
    return {field.attname: field for field in concrete if not isinstance(field, AutoField)}


def _statement(template: Template, values: list[Any]) -> Statement:
    # Encoded here, so that a value which cannot be fails its own call and not its whole group.
    length = 0
    for index, encode in template.long_columns:
        if (value := values[index]) is not None:
            if encode:
                value = values[index] = encode(value)
            length += len(value)
    return (LargeStatement if length > LARGE_LENGTH else Statement)(template, values)


@cache
def _defaults_of(model: type[Model]) -> tuple[dict[str, Any], list[tuple[str, Callable[[], Any]]]]:
    fields = cast("list[_Field]", model._meta.concrete_fields)
    factories = [(f.attname, f.default) for f in fields if f.has_default() and callable(f.default)]
    return {field.attname: field.get_default() for field in fields}, factories


@cache
def _values_of(model: type[Model]) -> Callable[[Model], tuple[Any, ...]]:
    return attrgetter(*fields_of(model))


@cache
def _insert_template(
    model: type[Model], other: type[Model] | None, where: tuple[str, ...], on_conflict: str
) -> Template:
    own = fields_of(model)
    names = list(own)

    def sql(values: Sequence[str], source: str = "", lock: str = "") -> str:
        condition = "TRUE"  # SQLite cannot parse ON CONFLICT after a SELECT with no WHERE.
        if other:
            test = _pairs(where, values[len(own) :], " AND ")
            condition = f"EXISTS (SELECT 1 FROM {_table(other)} WHERE {test} {lock})"
        columns = ", ".join(f'"{name}"' for name in own)
        return (
            f"INSERT INTO {_table(model)} ({columns}) SELECT {', '.join(values[: len(own)])} "
            f"{source} WHERE {condition} {on_conflict}"
        )

    def many(values: Sequence[str], rows: str) -> str:
        return f'{sql(values, f"FROM {rows}", "FOR NO KEY UPDATE")} RETURNING "{names[0]}"'

    fields = [*own.values(), *(fields_of(other)[name] for name in where if other)]
    return Template(fields, sql, many, identity=0)


@cache
def _update_template(
    model: type[Model], changed: tuple[str, ...], where: tuple[str, ...]
) -> Template:
    def sql(values: Sequence[str], source: str = "") -> str:
        changes = _pairs(changed, values[: len(changed)], ", ")
        test = _pairs(where, values[len(changed) :], " AND ")
        return f"UPDATE {_table(model)} SET {changes} {source} WHERE {test}"

    def many(values: Sequence[str], rows: str) -> str:
        return f"{sql(values, f'FROM {rows}')} RETURNING given.n"

    return Template([fields_of(model)[name] for name in changed + where], sql, many, identity=-1)


def _pairs(names: Sequence[str], values: Sequence[str], separator: str) -> str:
    return separator.join(f'"{name}" = {value}' for name, value in zip(names, values, strict=True))


def _table(model: type[Model]) -> str:
    return f'"{model._meta.db_table}"'
