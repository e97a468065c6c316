"""Threads for the blocking work that coroutines hand off, kept apart for each toolset.

Left to themselves, asgiref and asyncio each have one pool for the process, which any toolset
could fill.
"""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar, cast

from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.conf import settings

from apps.protocol.errors import unavailable
from apps.runtime import connections
from apps.runtime.lanes import Lane

R = TypeVar("R")

# Set it to `of_toolset(name)` around a toolset's code. `async with` would cost several times more.
current = SyncToAsync.thread_sensitive_context


class _Pool(Executor):
    """On a lane, since Python waits at exit for a ThreadPoolExecutor's threads, hung or not."""

    def __init__(self, toolset: str, size: int, *, keeps_connection: bool) -> None:
        self._lane = Lane(toolset, size)
        self._keeps_connection = keeps_connection
        self._abandoned = 0  # Since a job last finished.

    def submit(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        # The jobs of callers who gave up stay queued for as long as the threads hang.
        if min(self._abandoned, self._lane.unfinished) >= settings.MCP_MAX_REQUESTS:
            raise unavailable(f"Every thread of {self._lane.name} is busy.")
        future: Future[R] = Future()
        future.add_done_callback(self._note_end)
        self._lane.submit(self._do, future, partial(function, *args, **kwargs))
        return future

    def _note_end(self, future: Future[Any]) -> None:
        self._abandoned = self._abandoned + 1 if future.cancelled() else 0

    def _do(self, future: Future[R], job: Callable[[], R]) -> None:
        if self._keeps_connection:
            connections.keep_between_jobs()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


class Threads(ThreadSensitiveContext):
    """None is started until it is needed."""

    def __init__(self, toolset: str) -> None:
        super().__init__()
        self.any = _Pool(toolset, settings.MCP_THREADS, keeps_connection=False)
        # One, as `sync_to_async` promises: a cursor may stay open from one job to the next.
        single = _Pool(toolset, 1, keeps_connection=True)
        SyncToAsync.context_to_thread_executor[self] = cast(ThreadPoolExecutor, single)


of_toolset = cache(Threads)


class ByToolset(ThreadPoolExecutor):
    """The event loop's default executor, which is what `asyncio.to_thread` uses."""

    def submit(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        threads = current.get(None)
        if isinstance(threads, Threads):
            return threads.any.submit(function, *args, **kwargs)
        return super().submit(function, *args, **kwargs)
