"""Sending to Redis from a thread of its own, so that a dead Redis holds up no caller."""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

CAPACITY = 10_000
# The first item goes at once. In a burst, the rest gather for this long and go together.
PAUSE_AFTER_SENDING = 0.02
PAUSE_AFTER_FAILURE = 1.0
PATIENCE_AT_EXIT = 2.0

logger = logging.getLogger("mcpplatform.events")


class Outbox(Generic[T]):
    """What cannot be sent is dropped: the sweeper and polling make up for it."""

    def __init__(self, name: str, send: Callable[[list[T]], object]) -> None:
        self._name = name
        self._send = send
        self._items: deque[T] = deque(maxlen=CAPACITY)
        self._changed = threading.Condition()
        self._sending = False
        self._failing = False
        threading.Thread(target=self._serve, name=name, daemon=True).start()
        # A command may exit right after it has decided something.
        atexit.register(self._flush)

    def put(self, item: T) -> None:
        with self._changed:
            self._items.append(item)
            self._changed.notify_all()

    def _flush(self) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._failing or not (self._items or self._sending), PATIENCE_AT_EXIT
            )

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._sending = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._items)
                batch = list(self._items)
                self._items.clear()
                self._sending = True
            try:
                self._send(batch)
                self._failing = False
                time.sleep(PAUSE_AFTER_SENDING)
            except Exception as error:
                if not self._failing:
                    logger.warning("Redis is away, so %s are delayed: %r", self._name, error)
                self._failing = True
                time.sleep(PAUSE_AFTER_FAILURE)
