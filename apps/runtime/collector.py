"""The pace of Python's cycle collector, which stops every toolset while it looks."""

import gc

# At Python's own 700, the requests in progress are enough to set it off. It then goes through all
# that the process holds, another toolset's hung calls included, several times a second.
YOUNG_OBJECTS = 10_000
# It counts objects and not their size, and a failed call leaves its arguments in a cycle.
MAX_UNCOLLECTED_BYTES = 64 * 1024 * 1024

_uncollected = 0


def relax() -> None:
    gc.set_threshold(YOUNG_OBJECTS)


def note_released(size: int) -> None:
    global _uncollected
    _uncollected += size
    if _uncollected >= MAX_UNCOLLECTED_BYTES:
        _uncollected = 0
        gc.collect()
