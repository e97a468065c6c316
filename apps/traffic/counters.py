"""Counting in memory. A request pays for one dict update, and the flush does the rest."""

import threading
import time
from typing import NamedTuple, TypeAlias

from apps.runtime.fields import storable

OTHER = "(other)"
MAX_TEXT = 64
# Clients name themselves, so one caller can invent any number of them.
MAX_CLIENTS_A_CALLER = 20
CLIENTS_REMEMBERED_FOR = 24 * 3600.0
# Reached only if the database stays away. Further counts then lose their detail, not their number.
MAX_UNFLUSHED = 100_000
SLOW = (0.01, 0.1, 1.0, 10.0)


class Dimensions(NamedTuple):
    signal: str = ""
    protocol_version: str = ""
    transport: str = ""
    client_name: str = ""
    client_version: str = ""
    user_id: int = 0
    team: str = ""
    toolset: str = ""
    tool: str = ""
    method: str = ""
    outcome: str = ""


Key: TypeAlias = tuple[str, str, str, str, str, int, str, str, str, str, str]
# The count, the seconds taken, and how many took longer than each of SLOW.
Totals: TypeAlias = list[float]

_totals: dict[Key, Totals] = {}
_clients: dict[int, set[tuple[str, str]]] = {}
_clients_since = time.monotonic()
_lock = threading.Lock()


def count(key: Key, seconds: float = 0.0) -> None:
    """`key` is `Dimensions`, or a plain tuple in its order. Safe on any thread."""
    with _lock:
        totals = _totals.get(key) or _totals.setdefault(_bounded(key), [0] * (2 + len(SLOW)))
        totals[0] += 1
        totals[1] += seconds
        if seconds > SLOW[0]:
            for index, threshold in enumerate(SLOW, start=2):
                totals[index] += seconds > threshold


def add(key: Key, amount: int) -> None:
    """For what comes in quantities, and takes no time."""
    if amount:
        with _lock:
            _totals.setdefault(_bounded(key), [0] * (2 + len(SLOW)))[0] += amount


def take() -> dict[Key, Totals]:
    global _totals, _clients_since
    with _lock:
        taken, _totals = _totals, {}
        if time.monotonic() - _clients_since > CLIENTS_REMEMBERED_FOR:
            _clients.clear()
            _clients_since = time.monotonic()
    return taken


def _bounded(key: Key) -> Key:
    given = Dimensions(*key)
    if len(_totals) >= MAX_UNFLUSHED:
        return Dimensions(*key[:3], OTHER, OTHER, outcome=given.outcome)
    name, version = (storable(text[:MAX_TEXT]) for text in key[3:5])
    known = _clients.setdefault(given.user_id, set())
    if len(known) < MAX_CLIENTS_A_CALLER:
        known.add((name, version))
    elif (name, version) not in known:
        name, version = name if any(name == each for each, _ in known) else OTHER, OTHER
    return given._replace(client_name=name, client_version=version)
