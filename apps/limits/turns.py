"""Django starts a thread and a database connection for every request, so they take turns."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from apps.limits.capacity import OVERLOADED
from apps.protocol.errors import unavailable

AT_A_TIME = 16
MAX_WAITING = 256
PATIENCE = 10.0


class Turns:
    """Lives on the event loop."""

    def __init__(self) -> None:
        self._free = asyncio.Semaphore(AT_A_TIME)
        self._waiting = 0

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        if self._waiting >= MAX_WAITING:
            raise unavailable(OVERLOADED)
        self._waiting += 1
        try:
            async with asyncio.timeout(PATIENCE):
                await self._free.acquire()
        except TimeoutError:
            raise unavailable(OVERLOADED) from None
        finally:
            self._waiting -= 1
        try:
            yield
        finally:
            self._free.release()


# Apart, so that a client in a loop on one of them does not shut people out of the others.
_by_section = {"admin": Turns(), "api": Turns(), "oauth": Turns()}
_elsewhere = Turns()


def at(path: str) -> Turns:
    return _by_section.get(path[1:].partition("/")[0], _elsewhere)
