"""Caps on the work that this process has in hand. Past them it refuses, instead of queueing."""

import asyncio
import gc
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from django.conf import settings

from mcpplatform.apps.concurrency import thread_pool
from mcpplatform.apps.limits import memory
from mcpplatform.protocol.errors import too_many, unavailable

R = TypeVar("R")

OVERLOADED = "The server is overloaded, so nothing was done."
# Requests up to this weight are bounded by their number, so large ones cannot crowd them out.
SMALL_BYTES = 128 * 1024
# The garbage collector counts objects and not their size, and a call that fails or is put to wait
# leaves its arguments in a cycle.
MAX_UNCOLLECTED_BYTES = 128 * 1024 * 1024
# A full collection stops every thread while it visits the objects of heavy requests.
RARER_WHILE_HEAVY = 20

MAX_DJANGO_REQUESTS = 16
MAX_DJANGO_WAITING = 256
DJANGO_QUEUE_TIMEOUT = 10.0

UNKNOWN_CREDENTIAL_THREADS = 2
MAX_KNOWN_CREDENTIALS = 200_000


class Capacity:
    """Counts the MCP requests in progress, and their weight. Use it on the event loop."""

    def __init__(self) -> None:
        self._max_requests: int = settings.MCP_MAX_REQUESTS
        self._max_bytes: int = settings.MCP_REQUEST_MEMORY_BYTES
        self._heavy_share = memory.heavy_share()
        self._max_calls: int = settings.MCP_MAX_CALLS_A_TOOLSET
        self._requests = self._bytes = self._uncollected = self._heavy = 0
        self._calls: dict[str, int] = {}
        self._thresholds = gc.get_threshold()

    def enter(self, size: int) -> None:
        if self._requests >= self._max_requests:
            raise unavailable(OVERLOADED)
        if size > SMALL_BYTES:
            room = self._heavy_share if size >= memory.HEAVY else self._max_bytes
            if self._bytes + size > room:
                raise unavailable(OVERLOADED)
            if size >= memory.HEAVY:
                self._count_heavy(1)
        self._requests += 1
        self._bytes += size

    def enter_toolset(self, toolset: str) -> None:
        calls = self._calls.get(toolset, 0)
        # Nor more than the process has left, so that hung toolsets can never fill it.
        if calls >= self._max_calls or calls > self._max_requests - self._requests + 1:
            raise too_many(f"{calls:,} calls at a time for the toolset {toolset}", 1)
        self._calls[toolset] = calls + 1

    def leave(self, size: int, toolset: str, is_complete: bool) -> None:
        self._requests -= 1
        self._bytes -= size
        if toolset:
            self._calls[toolset] -= 1
        if size >= memory.HEAVY:
            self._count_heavy(-1)
        if size > SMALL_BYTES and not is_complete:
            self._uncollected += size
            if self._uncollected >= MAX_UNCOLLECTED_BYTES:
                self._uncollected = 0
                gc.collect()

    def _count_heavy(self, change: int) -> None:
        """Count a heavy request in or out. While there are any, full collections are rarer."""
        if not self._heavy:
            self._thresholds = gc.get_threshold()
        self._heavy += change
        young, middle, old = self._thresholds
        gc.set_threshold(young, middle, old * RARER_WHILE_HEAVY if self._heavy else old)


class DjangoQueue:
    """Bounds the requests handed to Django, which starts a thread and a connection for each."""

    def __init__(self) -> None:
        self._free = asyncio.Semaphore(MAX_DJANGO_REQUESTS)
        self._waiting = 0

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        if self._waiting >= MAX_DJANGO_WAITING:
            raise unavailable(OVERLOADED)
        self._waiting += 1
        try:
            async with asyncio.timeout(DJANGO_QUEUE_TIMEOUT):
                await self._free.acquire()
        except TimeoutError:
            raise unavailable(OVERLOADED) from None
        finally:
            self._waiting -= 1
        try:
            yield
        finally:
            self._free.release()


# Apart, so that a client in a loop on one section does not shut people out of the others.
_by_section = {section: DjangoQueue() for section in ("admin", "api", "oauth", "")}


def django_queue(path: str) -> DjangoQueue:
    return _by_section.get(path[1:].partition("/")[0], _by_section[""])


_unknown_pool = thread_pool.ThreadPool("sign-in", UNKNOWN_CREDENTIAL_THREADS)
# Hashes of the credentials that were valid when last tried. It chooses a pool, and admits nobody.
_known: dict[int, None] = {}


async def look_up(find: Callable[[Any], R | None], credential: Hashable) -> R | None:
    """Run `find` on a thread. A flood of unknown credentials delays only other unknown ones."""
    key = hash(credential)
    pool = thread_pool.platform if key in _known else _unknown_pool
    found = await thread_pool.query(find, credential, pool=pool)
    _known.pop(key, None)
    if found is not None:
        if len(_known) >= MAX_KNOWN_CREDENTIALS:
            del _known[next(iter(_known))]
        _known[key] = None
    return found
