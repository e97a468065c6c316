"""The process's one event loop, on which all of the authors' coroutines run.

The blocking work that they hand off goes to threads of their own toolset. Left to themselves,
asgiref and asyncio each have one pool for the process, which any toolset could fill.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from functools import cache, partial
from typing import Any, TypeVar

from django.conf import settings
from django.db import connections as databases
from django.db.backends.base.base import BaseDatabaseWrapper

from mcpplatform import coroutines
from mcpplatform.apps.concurrency.thread_pool import ThreadPool
from mcpplatform.apps.database import connections
from mcpplatform.apps.database.budget import share_for_helpers
from mcpplatform.protocol.errors import unavailable
from mcpplatform.threads import settle

R = TypeVar("R")

# In a coroutine, the connection of the thread that waits for it, which may be in a transaction.
home_database: ContextVar[BaseDatabaseWrapper | None] = ContextVar("home_database", default=None)

_loop: asyncio.AbstractEventLoop | None = None
_lock = threading.Lock()

# Set it to `of_toolset(name)` around a toolset's code.
toolset_threads = coroutines.sync_thread


def _reset_after_fork() -> None:
    """A forked child lacks the loop's thread."""
    global _loop, _lock
    _loop, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_reset_after_fork)


def adopt(loop: asyncio.AbstractEventLoop) -> None:
    """Make the server's loop the process's."""
    global _loop
    _loop = loop
    loop.set_default_executor(_DefaultExecutor())


def current() -> asyncio.AbstractEventLoop:
    """The server's loop; a process that serves nothing gets one on a thread of its own."""
    global _loop
    with _lock:
        if _loop is None or _loop.is_closed():
            _loop = asyncio.new_event_loop()
            _loop.set_default_executor(_DefaultExecutor())
            coroutines.run_on_thread(_loop, "loop")
        return _loop


def is_responsive(seconds: float) -> bool:
    """Whether the loop gets round to a callback within that time. Not for its own thread."""
    reached = threading.Event()
    current().call_soon_threadsafe(reached.set)
    return reached.wait(seconds)


def submit(work: Coroutine[Any, Any, R]) -> Future[R]:
    """Run `work` on the loop in an empty context, as a server does each request."""
    return Context().run(asyncio.run_coroutine_threadsafe, work, current())


def wait_for(function: Callable[[], Awaitable[R]]) -> R:
    """Run a coroutine on the loop. Its `sync_to_async` calls share this thread's transaction."""
    home_database.set(databases["default"])
    return coroutines.wait_for(function, current())


class _Executor(Executor):
    """An Executor on a ThreadPool. Python would wait at exit for a ThreadPoolExecutor's threads."""

    def __init__(self, toolset: str, size: int, *, keeps_connection: bool) -> None:
        self._pool = ThreadPool(toolset, size, share_for_helpers(toolset))
        self._keeps_connection = keeps_connection
        self._abandoned = 0  # Since a job last finished.

    def submit(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        # The jobs of callers who gave up stay queued for as long as the threads hang.
        if min(self._abandoned, self._pool.unfinished) >= settings.MCP_MAX_REQUESTS:
            raise unavailable(f"Every thread of {self._pool.name} is busy.")
        future: Future[R] = Future()
        future.add_done_callback(self._note_end)
        self._pool.submit(self._do, future, partial(function, *args, **kwargs))
        return future

    def _note_end(self, future: Future[Any]) -> None:
        self._abandoned = self._abandoned + 1 if future.cancelled() else 0

    def _do(self, future: Future[R], job: Callable[[], R]) -> None:
        if self._keeps_connection:
            connections.keep_between_jobs()
        settle(future, job)


class ToolsetThreads(coroutines.SyncThread):
    """A toolset's threads for `sync_to_async` and `asyncio.to_thread`, started when needed."""

    def __init__(self, toolset: str) -> None:
        # One, as `sync_to_async` promises: a cursor may stay open from one job to the next.
        super().__init__(_Executor(toolset, 1, keeps_connection=True))
        self.any = _Executor(toolset, settings.MCP_THREADS, keeps_connection=False)


of_toolset = cache(ToolsetThreads)


class _DefaultExecutor(ThreadPoolExecutor):
    """The event loop's default executor, which is what `asyncio.to_thread` uses."""

    def submit(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        threads = toolset_threads.get(None)
        if isinstance(threads, ToolsetThreads):
            return threads.any.submit(function, *args, **kwargs)
        return super().submit(function, *args, **kwargs)
