"""Group commit: writes that arrive together share one round trip and one flush to disk."""

import threading
from collections.abc import Sequence
from queue import Empty, SimpleQueue

from django.db import DatabaseError, connections, transaction

from apps.runtime.connections import drop_if_dead
from apps.runtime.statements import Statement

MAX_GROUP = 64
# A locked row must not hold up the strangers in its group.
_GROUP_SETTINGS = "SET LOCAL lock_timeout = '1s'"


class _Write:
    def __init__(self, statements: Sequence[Statement]) -> None:
        self.statements = statements
        self.outcome: SimpleQueue[int | BaseException | None] = SimpleQueue()


_waiting: SimpleQueue[_Write] = SimpleQueue()
_started = threading.Lock()


def commit(statements: Sequence[Statement]) -> int:
    """Apply all of the statements or none, and say how many rows the first one matched.

    Inside a transaction they join it. Otherwise they are durable when this returns.
    """
    if not connections["default"].in_atomic_block:
        if _started.acquire(blocking=False):
            threading.Thread(target=_serve, name="commits", daemon=True).start()
        write = _Write(statements)
        _waiting.put(write)
        outcome = write.outcome.get()
        if isinstance(outcome, BaseException):
            raise outcome
        if outcome is not None:
            return outcome
    return _execute([statements])[0]


def _serve() -> None:
    while True:
        group = [_waiting.get()]
        try:
            while len(group) < MAX_GROUP:
                group.append(_waiting.get_nowait())
        except Empty:
            pass
        for write, outcome in zip(group, _commit_group(group), strict=True):
            write.outcome.put(outcome)


def _commit_group(group: list[_Write]) -> Sequence[int | BaseException | None]:
    """None tells a writer that its group was rolled back, and that it should go alone."""
    try:
        drop_if_dead()
        return _execute([write.statements for write in group], _GROUP_SETTINGS)
    except Exception as error:
        database = connections["default"]
        lost = database.connection is None or not database.is_usable()
        # With the connection gone, nobody knows whether the group committed.
        return [error if lost and isinstance(error, DatabaseError) else None] * len(group)


def _execute(writes: Sequence[Sequence[Statement]], preamble: str = "") -> list[int]:
    database = connections["default"]
    statements = [statement for write in writes for statement in write]
    counts: list[int] = []
    with database.cursor() as cursor, database.wrap_database_errors:
        if database.vendor == "postgresql":
            # PostgreSQL runs the statements of one message as one transaction.
            cursor.execute(";".join([preamble, *(cursor.mogrify(*s) for s in statements)]))
            counts.append(cursor.rowcount)
            while cursor.nextset():
                counts.append(cursor.rowcount)
        else:
            with transaction.atomic(savepoint=False):
                for statement in statements:
                    cursor.execute(*statement)
                    counts.append(cursor.rowcount)
    firsts, position = [], len(counts) - len(statements)
    for write in writes:
        firsts.append(counts[position])
        position += len(write)
    return firsts
