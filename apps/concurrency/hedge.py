"""A second way to an answer, which is tried only when the first is slow."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Self, TypeVar

R = TypeVar("R")


class Hedge(Generic[R]):
    """Starts `look` beside a block that takes over `seconds`. What that finds ends the block.

    The block stays in the caller's task, so it costs little when it is quick.
    """

    found: R | None = None
    _looking: "asyncio.Task[R | None] | None" = None
    _is_open = True

    def __init__(self, seconds: float, look: Callable[[], Coroutine[Any, Any, R | None]]) -> None:
        self._seconds, self._look, self._limit = seconds, look, asyncio.timeout(None)

    async def __aenter__(self) -> Self:
        await self._limit.__aenter__()
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self.start)
        return self

    def start(self) -> None:
        if self._looking is None:
            self._looking = asyncio.create_task(self._look())
            self._looking.add_done_callback(self._end_block)

    def _end_block(self, looking: "asyncio.Task[R | None]") -> None:
        has_news = not looking.cancelled() and (looking.exception() or looking.result())
        if has_news and self._is_open:
            self._limit.reschedule(0)

    async def __aexit__(self, *outcome: Any) -> bool:
        """Once begun, `look` has the last word, also over the block's error."""
        self._timer.cancel()
        self._is_open = False
        is_cancelled = outcome[0] is asyncio.CancelledError
        try:
            await self._limit.__aexit__(*outcome)
        except TimeoutError:
            is_cancelled = False
        if self._looking and is_cancelled:
            self._looking.cancel()
        elif self._looking:
            self.found = await self._looking
        return self.found is not None
