"""The database's clock, so that hosts whose own clocks differ agree on leases and expiries."""

import time
from datetime import UTC, datetime

from django.db import connection

# A slow reply says little about when the database read its clock.
_LONGEST_USEFUL_TRIP = 0.5

skew = 0.0


def timestamp() -> float:
    return time.time() + skew


def now() -> datetime:
    return datetime.fromtimestamp(timestamp(), UTC)


def synchronize() -> None:
    global skew
    if connection.vendor != "postgresql":
        return
    with connection.cursor() as cursor:
        sent = time.time()
        cursor.execute("SELECT extract(epoch FROM clock_timestamp())")
        received = time.time()
        if received - sent < _LONGEST_USEFUL_TRIP:
            skew = float(cursor.fetchone()[0]) - (sent + received) / 2
