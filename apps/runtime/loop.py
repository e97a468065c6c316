"""The process's one event loop, on which all of the authors' coroutines run."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context, ContextVar
from typing import Any, TypeVar

from asgiref.sync import SyncToAsync, async_to_sync
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from apps.runtime import offloading

R = TypeVar("R")

# In a coroutine, the connection of the thread that waits for it, which may be in a transaction.
home_database: ContextVar[BaseDatabaseWrapper | None] = ContextVar("home_database", default=None)

_loop: asyncio.AbstractEventLoop | None = None
_lock = threading.Lock()


def adopt(loop: asyncio.AbstractEventLoop) -> None:
    global _loop
    _loop = loop
    loop.set_default_executor(offloading.ByToolset())


def current() -> asyncio.AbstractEventLoop:
    """The server's loop; a process that serves nothing gets one on a thread of its own."""
    global _loop
    with _lock:
        if _loop is None or _loop.is_closed():
            _loop = asyncio.new_event_loop()
            _loop.set_default_executor(offloading.ByToolset())
            threading.Thread(target=_loop.run_forever, name="loop", daemon=True).start()
        return _loop


def submit(work: Coroutine[Any, Any, R]) -> Future[R]:
    """Run `work` on the loop in an empty context, as a server does each request."""
    return Context().run(asyncio.run_coroutine_threadsafe, work, current())


def wait_for(function: Callable[[], Awaitable[R]]) -> R:
    """Run a coroutine on the loop while this thread serves its `sync_to_async` calls.

    Those calls then share this thread's transaction, which is what makes async steps atomic.
    """
    # Left to itself, asgiref would start a new loop, which breaks clients kept between calls.
    SyncToAsync.threadlocal.main_event_loop = current()
    SyncToAsync.threadlocal.main_event_loop_pid = os.getpid()
    home_database.set(connections["default"])
    return async_to_sync(function)()
