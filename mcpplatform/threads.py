"""A bounded pool of long-lived threads, for the platform and for runners."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from mcpplatform import affinity

J = TypeVar("J")
R = TypeVar("R")

IDLE_TIMEOUT = 30.0
# With stand-ins for the threads that are stuck, a pool has at most this many times its size.
MAX_GROWTH = 4


class Threads(ABC, Generic[J]):
    """Does jobs on threads. ThreadPoolExecutor's future for each costs more than a small tool."""

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = self._usual_size = size
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """A forked child has none of the threads, and must not repeat its parent's jobs."""
        self.unfinished = 0
        self._threads = 0
        self._jobs: SimpleQueue[J] = SimpleQueue()
        self._replaced: set[int] = set()
        self._lock = threading.Lock()

    @abstractmethod
    def _do(self, job: J) -> None:
        """On one of the threads. It must not raise."""

    def add(self, job: J) -> None:
        with self._lock:
            self.unfinished += 1
            self._jobs.put(job)
            if self._threads >= self.unfinished or self._threads >= self.size:
                return
            self._threads += 1
        self._start_thread()

    def replace(self, thread_id: int) -> None:
        """Have another thread stand in for one that is stuck in a job, until that job ends."""
        with self._lock:
            if thread_id in self._replaced or self.size >= MAX_GROWTH * self._usual_size:
                return
            self._replaced.add(thread_id)
            self.size += 1
            is_needed = self._threads < self.unfinished
            self._threads += is_needed
        if is_needed:
            self._start_thread()

    def _start_thread(self) -> None:
        threading.Thread(target=self._work, name=self.name, daemon=True).start()

    def _work(self) -> None:
        """The whole life of one thread."""
        jobs, thread_id = self._jobs, threading.get_ident()
        take = partial(jobs.get, timeout=IDLE_TIMEOUT)
        while True:
            try:
                self._do(affinity.wait(take) if jobs.empty() else take())
            except Empty:
                with self._lock:
                    if self._threads > self.unfinished:
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self.unfinished -= 1
                    if thread_id in self._replaced:
                        self._replaced.remove(thread_id)
                        self.size -= 1
                    if self._threads > self.size:
                        self._threads -= 1
                        return


def settle(future: Future[R], job: Callable[[], R]) -> None:
    """Give `future` the outcome of `job`, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
