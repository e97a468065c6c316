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

SLICE, LONGEST_PAUSE = 0.001, 0.02  # Seconds.
# Seconds of CPU time that other threads have used in a slice, if they have work too.
LEAST_COMPANY = 0.0002
# Seconds. Whoever has the turn may hang in an author's validator, so work waits for it no longer
# than it would take itself.
WAIT_AN_OBJECT, LONGEST_WAIT = 2e-5, 2.0


class _Slice(threading.local):
    """The CPU time of this thread, and of the whole process, when its slice began."""

    own = whole = 0.0

    def begin(self) -> None:
        self.own, self.whole = time.thread_time(), time.process_time()


_slice, _turn = _Slice(), threading.RLock()


def run(objects: int, function: Callable[..., R], *args: Any) -> R:
    """Call what builds about so many objects. Off the event loop, each collection is a pause.

    On Python 3.11 the garbage collector also runs inside a library's call. Such functions take
    turns, since one would fill the pauses of another.
    """
    if _is_on_loop():
        return function(*args)
    thread = threading.get_ident()

    def on_collection(*_: object) -> None:
        if threading.get_ident() == thread:
            pause()

    has_turn = _turn.acquire(timeout=min(objects * WAIT_AN_OBJECT, LONGEST_WAIT))
    _slice.begin()
    gc.callbacks.append(on_collection)
    try:
        return function(*args)
    finally:
        gc.callbacks.remove(on_collection)
        pause()
        if has_turn:
            _turn.release()


def pause(*, is_first: bool = False) -> None:
    """Sleep for as long as this thread has just worked, if other threads have work too.

    The first of a series only begins a slice, since what came before may be other calls' work.
    """
    if is_first:
        _slice.begin()
    elif (worked := time.thread_time() - _slice.own) >= SLICE:
        has_company = time.process_time() - _slice.whole - worked > LEAST_COMPANY
        _slice.begin()  # So what they do in this pause counts for the next.
        if has_company and not _is_on_loop():
            time.sleep(min(worked, LONGEST_PAUSE))


def encode(value: Json) -> bytes:
    """`wire.encode`, for a value that may well be large."""
    return b"".join(pieces(value))


def pieces(value: Json) -> Iterator[bytes]:
    """`wire.pieces`, with pauses between them."""
    for index, piece in enumerate(wire.pieces(value)):
        pause(is_first=not index)
        yield piece


def _is_on_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
