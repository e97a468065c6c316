"""Looking up credentials, so that a flood of unknown ones delays only other unknown ones."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from apps.runtime import lanes

R = TypeVar("R")

THREADS = 2
MAX_REMEMBERED = 200_000

_lane = lanes.Lane("sign-in", THREADS)
# Hashes of credentials that were good when last tried. It chooses a queue, and admits nobody.
_familiar: dict[int, None] = {}


async def look_up(find: Callable[[Any], R | None], credential: Hashable) -> R | None:
    mark = hash(credential)
    lane = lanes.platform if mark in _familiar else _lane
    found = await lanes.query(find, credential, lane=lane)
    _familiar.pop(mark, None)
    if found is not None:
        if len(_familiar) >= MAX_REMEMBERED:
            del _familiar[next(iter(_familiar))]
        _familiar[mark] = None
    return found
