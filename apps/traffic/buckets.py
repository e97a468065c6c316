"""Storing counts: flushed by the hour, rolled up by the day, and dropped in the end."""

import hashlib
import secrets
import threading
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from operator import attrgetter
from typing import Any

from django.conf import settings
from django.db import transaction
from django.dispatch import Signal

from apps.protocol import wire
from apps.runtime import clock, commits, statements
from apps.traffic import counters
from apps.traffic.counters import Dimensions, Key, Totals
from apps.traffic.models import Bucket, Flush

FLUSH_INTERVAL = 3.0
HOURS_KEPT_FOR = timedelta(days=2)
BATCH = 1000

TOTALS = ("count", "seconds", "over_10_ms", "over_100_ms", "over_1_s", "over_10_s")

# Sent with the `buckets` of a batch, inside the transaction that stores it.
flushing = Signal()


class Flusher:
    def __init__(self) -> None:
        self._process = secrets.token_hex(16)
        self._batch = 0
        self._unstored: list[Bucket] = []
        self._lock = threading.Lock()

    def flush(self) -> None:
        with self._lock:
            self._store()  # A batch that failed goes again as it was, under the same number.
            hour = clock.now().replace(minute=0, second=0, microsecond=0)
            self._unstored = [bucket(hour, False, *each) for each in counters.take().items()]
            self._batch += 1
            self._store()

    def _store(self) -> None:
        if not self._unstored:
            return
        with transaction.atomic():
            marks = Flush.objects.select_for_update()
            last, _ = marks.get_or_create(process=self._process, defaults={"batch": 0})
            if last.batch < self._batch:
                add(self._unstored)
                flushing.send(Flusher, buckets=self._unstored)
                last.batch, last.at = self._batch, clock.now()
                last.save()
        self._unstored = []


def bucket(start: datetime, is_day: bool, key: Key, totals: Sequence[float]) -> Bucket:
    mark = hashlib.sha256(wire.encode([is_day, *key])).hexdigest()[:32]
    fields: dict[str, Any] = dict(zip((*Dimensions._fields, *TOTALS), (*key, *totals), strict=True))
    return Bucket(id=f"{start:%Y%m%d%H}{mark}", start=start, is_day=is_day, **fields)


def add(buckets: Iterable[Bucket]) -> None:
    # In one order everywhere, so that two processes cannot deadlock.
    ordered = sorted(buckets, key=attrgetter("id"))
    summed = statements.adding(Bucket, *TOTALS)
    commits.commit_all([[statements.insert(each, on_conflict=summed)] for each in ordered])


def tidy_batch() -> int:
    """Returns how many rows it dealt with. Safe for several processes at once."""
    now = clock.now()
    expired = Bucket.objects.filter(is_day=True, start__lt=now - settings.MCP_TRAFFIC_RETENTION)
    dropped, _ = Bucket.objects.filter(
        pk__in=list(expired.values_list("pk", flat=True)[:BATCH])
    ).delete()
    Flush.objects.filter(at__lt=now - settings.MCP_RETENTION).delete()
    return dropped + _roll_up(midnight(now - HOURS_KEPT_FOR))


@transaction.atomic
def _roll_up(before: datetime) -> int:
    old = Bucket.objects.filter(is_day=False, start__lt=before).select_for_update(skip_locked=True)
    rows = list(old.values_list("id", "start", *Dimensions._fields, *TOTALS)[:BATCH])
    days: dict[tuple[datetime, Key], Totals] = {}
    for row in rows:
        key, totals = row[2 : -len(TOTALS)], row[-len(TOTALS) :]
        so_far = days.get((midnight(row[1]), key), [0] * len(TOTALS))
        days[midnight(row[1]), key] = [a + b for a, b in zip(so_far, totals, strict=True)]
    add(bucket(day, True, key, totals) for (day, key), totals in days.items())
    Bucket.objects.filter(pk__in=[row[0] for row in rows]).delete()
    return len(rows)


def midnight(moment: datetime) -> datetime:
    return moment.replace(hour=0, minute=0, second=0, microsecond=0)
