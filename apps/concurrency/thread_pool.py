"""Bounded, long-lived threads. Each toolset has its own pool, so it can only slow itself."""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from django.conf import settings

from mcpplatform import affinity
from mcpplatform.apps.database import connections
from mcpplatform.protocol.errors import ProtocolError, unavailable
from mcpplatform.threads import Threads

R = TypeVar("R")
_Job: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...], "asyncio.Future[Any] | None"]

PLATFORM_THREADS = 8
DATABASE_TIMEOUT = 5.0
QUEUE_TIMEOUT = 20.0

logger = logging.getLogger("mcpplatform.threads")

_pools: dict[int, "ThreadPool"] = {}  # By the id of each of their threads.


class ThreadPool(Threads[_Job]):
    """Runs jobs for the event loop, on threads that may each have a database connection."""

    def __init__(self, name: str, size: int, toolset: str = "") -> None:
        """`toolset` is whose code it runs, if it is not the platform's."""
        super().__init__(name, size)
        self._toolset = toolset
        self.runs_tools = True  # Not if they are in another process.

    def _reset(self) -> None:
        super()._reset()
        self._waiting: set[asyncio.Future[Any] | None] = set()

    def run(self, function: Callable[..., R], *args: Any) -> "asyncio.Future[R]":
        """Run a job for the event loop. If it is cancelled while it waits, it never starts."""
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        if self.unfinished >= self.size:
            self._queue(future)
        self.add((function, args, future))
        return future

    def submit(self, function: Callable[..., object], *args: Any) -> None:
        self.add((function, args, None))

    def _queue(self, future: "asyncio.Future[Any]") -> None:
        """Every thread is taken, so bound how many jobs wait, and for how long."""
        if self.unfinished >= self.size + settings.MCP_MAX_REQUESTS:
            raise self._too_busy()
        self._waiting.add(future)
        timer = future.get_loop().call_later(QUEUE_TIMEOUT, self._give_up, future)
        future.add_done_callback(lambda _: timer.cancel())

    def _give_up(self, future: "asyncio.Future[Any]") -> None:
        with self._lock:
            if future in self._waiting and not future.done():
                future.set_exception(self._too_busy())

    def _too_busy(self) -> ProtocolError:
        return unavailable(f"Every thread of {self.name} is busy, so nothing was done.")

    def _work(self) -> None:
        connections.assign_thread(self._toolset)
        _pools[thread_id := threading.get_ident()] = self
        try:
            if self.runs_tools:
                super()._work()
            else:
                affinity.stay(super()._work)
        finally:
            del _pools[thread_id]
            connections.drop()

    def _do(self, job: _Job) -> None:
        function, args, future = job
        if future in self._waiting:
            with self._lock:
                self._waiting.discard(future)
        if future is not None and future.done():
            return
        value = failure = None
        try:
            connections.drop_if_dead()
            value = contextvars.Context().run(function, *args)
        except BaseException as error:
            failure = error
        if future is not None and not (loop := future.get_loop()).is_closed():
            loop.call_soon_threadsafe(_resolve, future, value, failure)
        elif isinstance(failure, connections.DATABASE_AWAY):
            logger.warning("%s could not reach the database: %r", self.name, failure)
        elif failure is not None:
            logger.error("A job of %s failed.", self.name, exc_info=failure)
        connections.end_job()


def replace(thread_id: int) -> None:
    """`ThreadPool.replace`, in whichever pool has that thread."""
    if pool := _pools.get(thread_id):
        pool.replace(thread_id)


def _resolve(future: "asyncio.Future[Any]", value: Any, failure: BaseException | None) -> None:
    if future.cancelled():
        return
    if failure is None:
        future.set_result(value)
    elif isinstance(failure, StopIteration | SystemExit):
        # A future cannot hold the first, and the second would stop the event loop.
        wrapped = RuntimeError(repr(failure))
        wrapped.__cause__ = failure
        future.set_exception(wrapped)
    else:
        future.set_exception(failure)


platform = ThreadPool("platform", PLATFORM_THREADS)
_by_toolset: dict[str, ThreadPool] = {}


def of_toolset(name: str) -> ThreadPool:
    return _by_toolset.get(name) or _by_toolset.setdefault(
        name, ThreadPool(name, settings.MCP_THREADS, name)
    )


async def query(function: Callable[..., R], *args: Any, pool: ThreadPool = platform) -> R:
    """Do the platform's own short database work, and give up on a database that hangs."""
    try:
        async with asyncio.timeout(DATABASE_TIMEOUT):
            return await pool.run(function, *args)
    except TimeoutError:
        raise unavailable("The database is not answering.") from None
