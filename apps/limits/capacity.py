"""What this process has in hand. Past its caps it refuses at once, instead of queueing."""

from django.conf import settings

from apps.protocol.errors import too_many, unavailable
from apps.runtime import collector

# Requests up to this size are bounded by their number, so large ones cannot crowd them out.
SMALL = 64 * 1024
OVERLOADED = "The server is overloaded, so nothing was done."


class Capacity:
    """Lives on the event loop."""

    def __init__(self) -> None:
        self._most_requests: int = settings.MCP_MAX_REQUESTS
        self._most_bytes: int = 64 * settings.MCP_MAX_BODY_BYTES
        self._most_calls: int = settings.MCP_MAX_CALLS_A_TOOLSET
        self._requests = self._bytes = 0
        self._calls: dict[str, int] = {}

    def enter(self, size: int) -> None:
        if self._requests >= self._most_requests or (
            size > SMALL and self._bytes + size > self._most_bytes
        ):
            raise unavailable(OVERLOADED)
        self._requests += 1
        self._bytes += size

    def enter_toolset(self, toolset: str) -> None:
        calls = self._calls.get(toolset, 0)
        if calls >= self._most_calls:
            raise too_many(f"{calls:,} calls at a time for the toolset {toolset}", 1)
        self._calls[toolset] = calls + 1

    def leave(self, size: int, toolset: str) -> None:
        self._requests -= 1
        self._bytes -= size
        if size > SMALL:
            collector.note_released(size)
        if toolset:
            self._calls[toolset] -= 1
