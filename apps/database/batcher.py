"""Serves the requests that arrive together in one batch, on one thread with one connection."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from queue import SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar

from django.db import connections
from django.db.models import Model

from mcpplatform import affinity
from mcpplatform.apps.database.connections import (
    drop_if_dead,
    in_transaction,
    make_thread_essential,
)
from mcpplatform.apps.database.statements import fields_of

T = TypeVar("T")
R = TypeVar("R")
M = TypeVar("M", bound=Model)

MAX_BATCH = 64
# Seconds. If waking in turn takes longer, some other thread is keeping the GIL busy.
TURNS_TIMEOUT = 0.005


class _Asker:
    """A thread that waits for its outcome."""

    __slots__ = ("outcome", "turn", "turns")

    outcome: Any
    turns: deque[threading.Lock]  # Of the threads of its batch that are still asleep.

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.turn.acquire()


_Then: TypeAlias = _Asker | Callable[[R | Exception], object]


class Batcher(Generic[T, R]):
    """Collects requests from any thread, and passes them to `serve` in batches, on its own thread.

    The threads that wait for a batch take turns to wake, each woken by the one before. Woken all
    at once, they would only queue for the GIL, at several context switches each.
    """

    def __init__(
        self, name: str, serve: Callable[[Sequence[T]], Sequence[R]], *, is_essential: bool = False
    ) -> None:
        self._name, self._is_essential = name, is_essential
        self._serve = serve
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """A forked child lacks the thread, and must not repeat its parent's requests."""
        self._waiting: SimpleQueue[tuple[T, _Then[R]]] = SimpleQueue()
        self._started = threading.Lock()
        self._turns: deque[threading.Lock] = deque()
        self._all_awake = threading.Lock()
        self._main_thread = threading.main_thread().ident

    def ask(self, request: T) -> R:
        """Blocks until the batch that `request` joins has been served."""
        if threading.get_ident() == self._main_thread:
            outcome = self._wait_without_turn(request)
        else:
            self.submit(request, asker := _Asker())
            affinity.wait(asker.turn.acquire)
            _wake_next(asker.turns)
            outcome = asker.outcome
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _wait_without_turn(self, request: T) -> R | Exception:
        """For the main thread. A signal can end its wait, and then it would not wake the next."""
        reply: SimpleQueue[R | Exception] = SimpleQueue()
        self.submit(request, reply.put)
        return reply.get()

    def submit(self, request: T, then: _Then[R]) -> None:
        """Returns at once. `then` gets the outcome on the batcher's thread, so it must be quick."""
        if not self._started.locked() and self._started.acquire(blocking=False):
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        self._waiting.put((request, then))

    def _work(self) -> None:
        if self._is_essential:
            make_thread_essential()
        while True:
            affinity.confine()  # It mostly waits, and runs no tool's code.
            self._serve_batch()

    def _serve_batch(self) -> None:
        batch = [self._waiting.get()]
        batch += [self._waiting.get() for _ in range(min(self._waiting.qsize(), MAX_BATCH - 1))]
        try:
            drop_if_dead()
            outcomes: Sequence[R | Exception] = self._serve([request for request, _ in batch])
        except Exception as error:
            outcomes = [error] * len(batch)
            connections["default"].errors_occurred = True
        turns: deque[threading.Lock] = deque()
        for (_, then), outcome in zip(batch, outcomes, strict=True):
            if isinstance(then, _Asker):
                then.outcome, then.turns = outcome, turns
                turns.append(then.turn)
            else:
                then(outcome)
        self._wake(turns)

    def _wake(self, turns: deque[threading.Lock]) -> None:
        """After those of the batch before, whose next requests so come in time for one batch."""
        if not self._all_awake.acquire(timeout=TURNS_TIMEOUT):
            while _wake_next(self._turns):
                pass
            self._all_awake.acquire()
        self._turns = turns
        turns.append(self._all_awake)
        _wake_next(turns)


def _wake_next(turns: deque[threading.Lock]) -> bool:
    try:
        turns.popleft().release()
    except IndexError:
        return False
    return True


class Reader(Generic[M]):
    """Reads rows by primary key. Reads that arrive together share one query.

    The primary key must be the model's first field, and text.
    """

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
