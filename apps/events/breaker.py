"""Leaving Redis alone for a while after it fails, so that few requests wait on a dead one."""

import logging
import time

# For anything that a request waits on.
PATIENCE = 0.5
REST = 5.0

logger = logging.getLogger("mcpplatform.events")


class Breaker:
    def __init__(self, meanwhile: str) -> None:
        self._meanwhile = meanwhile
        self._until = 0.0

    @property
    def closed(self) -> bool:
        return time.monotonic() >= self._until

    def trip(self, error: Exception) -> None:
        if time.monotonic() >= self._until + REST:
            logger.warning("Redis is away, so %s: %r", self._meanwhile, error)
        self._until = time.monotonic() + REST
