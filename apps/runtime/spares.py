"""Connections that a thread has just let go of. A new one costs PostgreSQL a new process.

Django's pool would make a thread wait when it is empty, so that one toolset's slow queries could
hold up everyone, and a refused connection would be noticed only at a timeout.
"""

import select
import threading
import time
from collections import deque
from typing import Any, NamedTuple

# A spare is trusted without a round trip, so it is kept only for a moment.
KEPT_FOR = 1.0


class _Spare(NamedTuple):
    database: str | None
    connection: Any
    stale_at: float


_spares: deque[_Spare] = deque()
_lock = threading.Lock()


def put(database: str | None, connection: Any) -> None:
    with _lock:
        _spares.append(_Spare(database, connection, time.monotonic() + KEPT_FOR))


def take(database: str | None) -> Any:
    """The newest, so that those which nobody needs grow stale. None if there is none."""
    close_stale()
    with _lock:
        while _spares and _spares[-1].database == database:
            connection = _spares.pop().connection
            if _is_quiet(connection):
                return connection
            connection.close()
    return None


def _is_quiet(connection: Any) -> bool:
    """It may have rested long before it was let go of. A server that ended it has said so."""
    listener = select.poll()
    listener.register(connection.fileno(), select.POLLIN)
    return not listener.poll(0)


def close_stale() -> None:
    with _lock:
        while _spares and _spares[0].stale_at <= time.monotonic():
            _spares.popleft().connection.close()
