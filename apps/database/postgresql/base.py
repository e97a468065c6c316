"""Django's PostgreSQL backend, within the process's budget and passing spare connections on."""

import re
import time
from functools import cached_property
from typing import Any
from weakref import WeakSet

import psycopg
from django.db.backends import utils
from django.db.backends.postgresql import base
from django.db.utils import DatabaseErrorWrapper, OperationalError
from psycopg.pq import TransactionStatus

from mcpplatform.apps.database import connections
from mcpplatform.apps.database.budget import PLATFORM_WAIT, TOOLSET_WAIT, budget

FULL_SERVER_PAUSE = 0.2  # Seconds.

_is_query = re.compile(
    r"(?:[\s(]|--.*)*+(SELECT|INSERT|UPDATE|DELETE|WITH|SAVEPOINT|RELEASE|ROLLBACK|SHOW|LOCK"
    r"|SET (LOCAL|TRANSACTION|CONSTRAINTS))\b",
    re.I,
).match
# With `true` as its last argument, set_config lasts only for the transaction.
_has_session_state = re.compile(
    r"pg_(try_)?advisory_lock|set_config(?!\([^()]*,\s*true\))|nextval|\bTEMP(ORARY)?\b", re.I
).search
# A refused connection has no SQLSTATE.
_is_server_full = re.compile(r"too many (clients|connections)|connection slots").search


class Cursor(utils.CursorWrapper):
    db: "DatabaseWrapper"

    def _execute(self, sql: Any, *rest: Any) -> Any:
        if not (isinstance(sql, str) and _is_query(sql)) or _has_session_state(sql, 0, 500):
            self.db.is_pinned = True
        return super()._execute(sql, *rest)  # type: ignore[misc]

    def close(self) -> None:
        try:
            self.cursor.close()
        except psycopg.Error:  # Django does not wrap this one, so it would not count as an outage.
            if not self.cursor.connection.closed:
                raise
            self.db.errors_occurred = True  # The cursor has gone with its connection.
        if self in self.db.open_cursors:
            self.db.open_cursors.remove(self)
            self.db.release_if_crowded()


class Errors(DatabaseErrorWrapper):
    """A server that has become read-only is an outage: the next connection may find the primary."""

    wrapper: "DatabaseWrapper"

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if isinstance(error, psycopg.errors.ReadOnlySqlTransaction) and not self._is_writable():
            self.wrapper.errors_occurred = True
            self.wrapper.connection.close()
            connections.close_idle()
            raise OperationalError(*error.args) from error
        super().__exit__(kind, error, traceback)

    def _is_writable(self) -> bool:
        """If so, it was a tool that made its own transaction read-only."""
        reported = self.wrapper.connection.info.parameter_status
        return bool(
            reported("in_hot_standby") == reported("default_transaction_read_only") == "off"
        )


class DatabaseWrapper(base.DatabaseWrapper):
    is_pinned = True  # Its session may have state, which its thread counts on.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.open_cursors: WeakSet[Cursor] = WeakSet()  # Not every author closes theirs.

    @cached_property
    def wrap_database_errors(self) -> Errors:
        return Errors(self)

    def connect(self) -> None:
        self.is_pinned, self.open_cursors = True, WeakSet()
        try:
            super().connect()
        except BaseException:
            budget.give_back(self)
            raise
        self.is_pinned = False

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        toolset = connections.toolset_of_thread()
        deadline = time.monotonic() + (TOOLSET_WAIT if toolset else PLATFORM_WAIT)
        if not budget.take(self, toolset, deadline):
            raise psycopg.OperationalError(f"All {budget.total} connections are in use.")
        while not (connection := connections.take_idle(self.settings_dict["NAME"])):
            try:
                return self._open(conn_params)
            except psycopg.OperationalError as error:
                if not _is_server_full(str(error)) or time.monotonic() > deadline:
                    raise
            time.sleep(FULL_SERVER_PAUSE)
        return connection

    def _open(self, conn_params: dict[str, Any]) -> Any:
        connection = super().get_new_connection(conn_params)
        if not budget.is_known:
            budget.fit_to(int(connection.execute("SHOW max_connections").fetchone()[0]))
            connection.rollback()
        return connection

    def make_cursor(self, cursor: Any) -> Cursor:
        self.open_cursors.add(wrapped := Cursor(cursor, self))
        return wrapped

    def set_autocommit(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        super().set_autocommit(autocommit, *args, **kwargs)
        self.release_if_crowded()  # If a transaction has just ended.

    def _close(self) -> None:
        try:
            super()._close()  # type: ignore[misc]
        finally:
            budget.give_back(self)

    @property
    def is_crowded(self) -> bool:
        return budget.is_crowded(connections.toolset_of_thread())

    @property
    def has_state(self) -> bool:
        """Whether its thread may count on this very session, which no other may then have."""
        return self.is_pinned or bool(self.open_cursors)

    def release_if_crowded(self) -> None:
        is_needed = self.has_state or self.in_atomic_block
        if not (is_needed or connections.is_essential_thread()) and self.is_crowded:
            self.release()

    def release(self) -> None:
        """Offer the connection to other threads. One that may be unsound is left for `close`."""
        if self.connection is None or self.errors_occurred or self.has_state or not self.autocommit:
            return
        if self.connection.info.transaction_status == TransactionStatus.IDLE:
            idle, self.connection = self.connection, None
            connections.put_idle(self.settings_dict["NAME"], idle)
            budget.give_back(self)
