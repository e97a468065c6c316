"""A timeout for calls to upstreams, which their progress restarts.

All share one timer. Nearly every call ends in time, so a timer of its own would be set and
cancelled for nothing.
"""

import asyncio
import time
from contextvars import Context
from types import TracebackType
from typing import Self

from mcpplatform.clients.errors import OutcomeUnknown

# Seconds by which a timeout may be late.
RESOLUTION = 0.05

_open: dict[asyncio.AbstractEventLoop, set["IdleTimeout"]] = {}


class IdleTimeout:
    """Cancels the task that is inside it after `seconds`, and raises `OutcomeUnknown` in it."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._has_expired = False

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task
        self._task, self._cancels = task, task.cancelling()
        if (loop := task.get_loop()) not in _open:
            _open[loop] = set()
            loop.call_later(RESOLUTION, _expire_overdue, loop, context=Context())
        self._others = _open[loop]
        self._others.add(self)
        self.renew(self._seconds)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: object, __: TracebackType | None
    ) -> None:
        self._others.discard(self)
        is_only_cancel = self._has_expired and self._task.uncancel() <= self._cancels
        del self._task  # It refers to this, through its coroutine.
        if is_only_cancel and kind is asyncio.CancelledError:
            raise OutcomeUnknown(f"timed out after {self._seconds:g} s") from None

    def renew(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    def expire(self) -> None:
        self._others.discard(self)
        self._has_expired = True
        self._task.cancel()


def _expire_overdue(loop: asyncio.AbstractEventLoop) -> None:
    now = time.monotonic()
    for timeout in [each for each in _open[loop] if each.deadline <= now]:
        timeout.expire()
    if _open[loop]:
        loop.call_later(RESOLUTION, _expire_overdue, loop)
    else:
        del _open[loop]
