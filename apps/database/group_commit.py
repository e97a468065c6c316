"""Group commit: writes that arrive together share one round trip and one flush to disk."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, TypeAlias

from django.db import DatabaseError, connections, transaction

from mcpplatform.apps.concurrency import thread_pool
from mcpplatform.apps.database.batcher import Batcher
from mcpplatform.apps.database.connections import in_transaction, is_disk_full
from mcpplatform.apps.database.prepared import Prepared
from mcpplatform.apps.database.statements import LargeStatement, Statement, Template
from mcpplatform.protocol import wire

Write: TypeAlias = Sequence[Statement]

# A locked row must not hold up other writes in its group. And every row is found by its key,
# whatever the statistics of a young table suggest.
_GROUP_SETTINGS = "SET LOCAL lock_timeout = '1s'; SET LOCAL enable_seqscan = off"
_FLUSH_PAUSE = 0.002
# Seconds. After that, only another write can tell.
_DISK_FULL_FOR = 15.0
_TEMPLATE, _VALUES = attrgetter("template"), attrgetter("values")

_disk_full_at: list[float] = []
_unwritten: set[int] = set()
os.register_at_fork(after_in_child=_unwritten.clear)


def commit(write: Write) -> bool:
    """Apply all of the statements or none, in order, and say if the last one met a row.

    Inside a transaction they join it. Otherwise they are durable when this returns. Neighbours of
    one template may be sent as one, so they must be for different rows.
    """
    # SQLite has one writer at a time, so there a large write would be in the way even alone.
    is_large = LargeStatement in map(type, write) and connections["default"].vendor != "sqlite"
    applied = None if is_large or in_transaction() else _groups.ask(write)
    return _execute([write])[0] if applied is None else applied


def commit_later(write: Write) -> None:
    """Like `commit`, without waiting. For a write whose loss, in an outage, does no harm."""
    _unwritten.add(id(write))
    _groups.submit(write, partial(_after_its_group, write))


def _after_its_group(write: Write, outcome: bool | Exception | None) -> None:
    _unwritten.discard(id(write))
    if not isinstance(outcome, bool):
        thread_pool.platform.submit(_execute, [write])


def flush(seconds: float) -> None:
    """Wait for what `commit_later` was given."""
    deadline = time.monotonic() + seconds
    while _unwritten and time.monotonic() < deadline:
        time.sleep(_FLUSH_PAUSE)


def has_met_full_disk() -> bool:
    return any(time.monotonic() < moment + _DISK_FULL_FOR for moment in _disk_full_at)


def commit_all(writes: Sequence[Write]) -> None:
    """Commit many writes of one caller in one transaction."""
    if writes:
        _execute(writes)


def _commit_group(writes: Sequence[Write]) -> Sequence[bool | None]:
    """Commit the writes together. One that gets None was not applied, and is then tried alone."""
    try:
        places = _distinct(writes)
        applied = _execute([writes[place] for place in places], is_group=True)
        return [*map(dict(zip(places, applied, strict=True)).get, range(len(writes)))]
    except DatabaseError as error:
        _prepared.note(error)
        if is_disk_full(error):
            _disk_full_at[:] = [time.monotonic()]
        database = connections["default"]
        if database.connection is None or not database.is_usable():
            raise  # With the connection gone, nobody knows whether the group committed.
        return [None] * len(writes)


def _distinct(writes: Sequence[Write]) -> list[int]:
    """The positions of the writes that can share a group.

    An insert is reported by its first column. Of two that have the same, such as the steps of a
    run's former and present holder, both would seem applied if either was.
    """
    firsts: dict[object, int] = {}
    for place, write in enumerate(writes):
        template, values = write[-1]
        identity = template.identity
        firsts.setdefault(place if identity < 0 else (template, values[identity]), place)
    return list(firsts.values())


_prepared = Prepared()
_groups = Batcher("commits", _commit_group, is_essential=True)


def _execute(writes: Sequence[Write], *, is_group: bool = False) -> list[bool]:
    database = connections["default"]
    with database.cursor() as cursor, database.wrap_database_errors:
        if database.vendor == "postgresql":
            return _execute_batch(cursor, writes, is_group)
        with transaction.atomic(savepoint=False):
            return [_execute_each(cursor, write) for write in writes]


def _execute_each(cursor: Any, write: Write) -> bool:
    for template, values in write:
        prepared = [
            value if index in template.json_positions else field.get_db_prep_save(value, cursor.db)
            for index, (field, value) in enumerate(zip(template.fields, values, strict=True))
        ]
        cursor.execute(template.sql_for_one, prepared)
    return bool(cursor.rowcount)


def _execute_batch(cursor: Any, writes: Sequence[Write], is_group: bool) -> list[bool]:
    # By distance from the end of their write, which keeps each write's statements in order.
    rows: defaultdict[tuple[int, Template], list[list[Any]]] = defaultdict(list)
    expected = []
    for write in writes:
        if len(write) > 1:
            alike = [(key, list(run)) for key, run in groupby(write[:-1], _TEMPLATE)]
            for distance, (key, many) in enumerate(alike, start=-len(alike)):
                rows[distance, key] += map(_VALUES, many)
        template, values = write[-1]
        (last := rows[0, template]).append(values)
        identity = template.identity
        expected.append((template, len(last) if identity < 0 else values[identity]))
    order = sorted(rows, key=itemgetter(0))
    is_prepared = is_group and _prepared.is_usable
    queries = [_GROUP_SETTINGS] * is_group + ([_prepared.settings()] if is_prepared else [])
    reports = {}
    for index, key in enumerate(order):
        sql = _prepared.sql_for_many(cursor, key[1]) if is_prepared else key[1].sql_for_many
        report = reports[key[1]] = f"'mcp.applied_{index}'"  # Those at distance 0 come last.
        queries.append(sql % (_literal(rows[key]), len(rows[key]), report))
    queries.append(f"SELECT {', '.join(f'current_setting({name})' for name in reports.values())}")
    # PostgreSQL runs the statements of one message as one transaction.
    found = (_ask_libpq if is_group else _ask_cursor)(cursor, ";".join(queries))
    applied = {key: set(wire.decode(text)) for key, text in zip(reports, found, strict=True)}
    return [identity in applied[template] for template, identity in expected]


def _literal(rows: list[list[Any]]) -> str:
    """As JSON in dollar quotes, which nothing in it can end. Escaping would take far longer."""
    text = wire.encode(rows).replace(b"$", b"\\u0024").decode()
    return f"$${text}$$"


def _ask_cursor(cursor: Any, queries: str) -> Sequence[str | bytes]:
    """The one row of the last query."""
    was_pinned = cursor.db.is_pinned
    cursor.execute(queries)
    cursor.db.is_pinned = was_pinned  # Its settings look like session state, but end at the commit.
    while cursor.nextset():
        pass
    row: Sequence[str] = cursor.fetchone()
    return row


def _ask_libpq(cursor: Any, queries: str) -> Sequence[str | bytes]:
    """The same, outside a transaction. A cursor lets go of the GIL twice for every statement."""
    from psycopg import OperationalError, errors, pq

    result = cursor.connection.pgconn.exec_(queries.encode())
    if result.status == pq.ExecStatus.TUPLES_OK:
        return [result.get_value(0, column) for column in range(result.nfields)]
    kind: type[Exception] = OperationalError
    with suppress(KeyError):
        kind = errors.lookup((result.error_field(pq.DiagnosticField.SQLSTATE) or b"").decode())
    raise kind(result.get_error_message())
