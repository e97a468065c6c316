"""Work on large values in short slices, with pauses in which small calls are served.

A JSON library keeps the GIL until it returns. Python then hands it over only until the next read
of a socket, and a small call needs it many times.
"""

import asyncio
import gc
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from mcpplatform.protocol import wire
from mcpplatform.protocol.wire import Json

R = TypeVar("R")

# Seconds.
SLICE, LONGEST_PAUSE, LEAST_COMPANY = 0.001, 0.02, 0.0002
# Whoever has the turn may hang in an author's validator.
TURN_TIMEOUT = 2.0


class _Slice(threading.local):
    """The CPU time of this thread, and of the whole process, when its slice began."""

    own = whole = 0.0

    def begin(self) -> None:
        self.own, self.whole = time.thread_time(), time.process_time()


_slice, _turn = _Slice(), threading.RLock()


def run(function: Callable[..., R], *args: Any) -> R:
    """Call what builds many objects, off the event loop. It pauses at each garbage collection.

    On Python 3.11 those also come inside a library's call. One such function runs at a time, since
    another would fill the pauses.
    """
    if _is_on_loop():
        return function(*args)
    thread = threading.get_ident()

    def on_collection(*_: object) -> None:
        if threading.get_ident() == thread:
            pause()

    has_turn = _turn.acquire(timeout=TURN_TIMEOUT)
    _slice.begin()
    gc.callbacks.append(on_collection)
    try:
        return function(*args)
    finally:
        gc.callbacks.remove(on_collection)
        pause()
        if has_turn:
            _turn.release()


def pause() -> None:
    """Sleep for as long as this thread has just worked, if other threads have work too."""
    if (worked := time.thread_time() - _slice.own) < SLICE:
        return
    has_company = time.process_time() - _slice.whole - worked > LEAST_COMPANY
    _slice.begin()  # So what they do in this pause counts for the next.
    if has_company and not _is_on_loop():
        time.sleep(min(worked, LONGEST_PAUSE))


def encode(value: Json) -> bytes:
    """`wire.encode`, for a value that is known to be large."""
    return b"".join(pieces(value))


def pieces(value: Json) -> Iterator[bytes]:
    for piece in wire.pieces(value):
        yield piece
        pause()


def _is_on_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
