"""Keeps the threads of a busy process on one core while they hand work to each other. Linux only.

Only one of them can run Python at a time. Linux still wakes each on another core, and moving the
interpreter's memory there takes about as long as a small call's own work. A tool's code is never
confined, since the threads and processes that it starts would inherit that.
"""

import asyncio
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

R = TypeVar("R")

# Seconds. Load comes in bursts, so a process still counts as busy for a while after one.
INTERVAL, BUSY_FOR = 0.2, 10.0
# Shares of a core. With less to do, a process is left to the kernel.
BUSY = 0.15
# It leaves its core if others take this much of it, and another core has so much more room.
CROWDED, WORTH_MOVING = 0.12, 0.25

_home: set[int] = set()  # One core, while the process is busy.
_allowed: set[int] = set()
_confined: dict[int, set[int]] = {}  # By the id of a thread, its core.
_staying: set[int] = set()


def start(loop: asyncio.AbstractEventLoop) -> None:
    """For a process of our own, with its event loop. An operator's scheduling policy stands."""
    with suppress(OSError):  # musl, as in Alpine, has no scheduling policies.
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            threading.setprofile(threading.getprofile() or _free_new_thread)
            loop.call_soon_threadsafe(event_loop.begin, context=Context())


def wait(function: Callable[..., R], *args: Any) -> R:
    """Call what blocks until another thread has work for this one, and wake on the home core."""
    confine()
    try:
        return function(*args)
    finally:
        if threading.get_ident() not in _staying:
            free()


def stay(function: Callable[..., R], *args: Any) -> R:
    """Call what waits often and runs no tool's code, so that it is confined only once."""
    if (thread := threading.get_ident()) in _staying:
        return function(*args)
    _staying.add(thread)
    try:
        return function(*args)
    finally:
        _staying.remove(thread)
        free()


def confine() -> None:
    """Keep this thread on the home core, if there is one, until `free`."""
    if not (home := _home):
        free()
    elif _confined.get(thread := threading.get_ident()) is not home:
        _confined[thread] = home
        # Under SCHED_BATCH it does not take the core from its waker, only to wait for the GIL.
        _schedule(home, os.SCHED_BATCH)


def free() -> None:
    if _confined and (thread := threading.get_ident()) in _confined:
        del _confined[thread]
        _schedule(_allowed, os.SCHED_OTHER)


class _EventLoop:
    """Chooses the home core and keeps the event loop there, unless a tool's coroutine is open.

    Enter it, on the loop, around such a coroutine.
    """

    def __init__(self) -> None:
        self._thread = 0
        self._is_confined = False
        self._open = self._entered = 0
        self._looked_at = self._cpu_time = self._busy_until = 0.0
        self._idle: dict[int, float] = {}

    def __enter__(self) -> None:
        if threading.get_ident() == self._thread:
            self._open += 1
            self._entered += 1
            if self._is_confined:
                self._confine(False)

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() == self._thread:
            self._open -= 1

    def begin(self) -> None:
        self._thread = threading.get_ident()
        self._look()

    def _look(self) -> None:
        global _home, _allowed
        asyncio.get_running_loop().call_later(INTERVAL, self._look)
        now, cpu_time = time.monotonic(), time.process_time()
        seconds, used = now - self._looked_at, cpu_time - self._cpu_time
        self._looked_at, self._cpu_time = now, cpu_time
        if (present := os.sched_getaffinity(0)) != _home or not self._is_confined:
            _allowed = present  # An operator may have changed it.
        if used > BUSY * seconds:
            self._busy_until = now + BUSY_FOR
        before, self._idle = self._idle, _idle_seconds() if now < self._busy_until else {}
        cores = before.keys() & self._idle.keys() & _allowed
        room = {core: (self._idle[core] - before[core]) / seconds for core in cores}
        # With the loop free to go elsewhere, the other threads would only move more often.
        is_worthwhile = len(room) > 1 and not (self._open or self._entered)
        _home = _best(room, used / seconds) if is_worthwhile else set()
        self._confine(bool(_home))
        self._entered = 0

    def _confine(self, is_confined: bool) -> None:
        if is_confined or self._is_confined:
            _schedule(_home if is_confined else _allowed, os.SCHED_OTHER)
        self._is_confined = is_confined


event_loop = _EventLoop()


def _best(room: dict[int, float], used: float) -> set[int]:
    """The home core, unless it is crowded. Of two processes on one, the less busy moves sooner."""
    roomiest = max(room, key=lambda core: (room[core], random.random()))
    for home in _home & room.keys():
        is_crowded = 1 - room[home] - used > CROWDED and room[roomiest] > room[home] + WORTH_MOVING
        if not is_crowded or random.random() < used:
            return _home
    return {roomiest}


def _idle_seconds() -> dict[int, float]:
    """By core, since the machine started."""
    with suppress(OSError):
        rows = (line.split() for line in Path("/proc/stat").read_text().splitlines()[1:])
        return {
            int(row[0][3:]): (int(row[4]) + int(row[5])) / os.sysconf("SC_CLK_TCK")
            for row in rows
            if row[0].startswith("cpu")
        }
    return {}


def _free_new_thread(*_: object) -> None:
    """Python calls a profile function first thing in each thread, and has no other such hook."""
    sys.setprofile(None)
    _undo_inheritance()


def _undo_inheritance() -> None:
    if _allowed and len(os.sched_getaffinity(0)) == 1:
        _schedule(_allowed, os.SCHED_OTHER)


def _reset_after_fork() -> None:
    global _home
    _home = set()
    _undo_inheritance()


os.register_at_fork(after_in_child=_reset_after_fork)


def _schedule(cores: set[int], policy: int) -> None:
    """For this thread."""
    try:
        os.sched_setscheduler(0, policy, _no_priority())
        os.sched_setaffinity(0, cores)
    except OSError:  # A sandbox may forbid it, or the core may have been taken away.
        pass


@cache
def _no_priority() -> "os.sched_param":
    return os.sched_param(0)
