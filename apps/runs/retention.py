"""Forgetting finished runs, with their journals and keys. Any other run is kept for good."""

from datetime import datetime
from typing import Any

from django.conf import settings
from django.db.models import QuerySet

from apps.runs.models import Fault, Run
from apps.runtime import clock

BATCH = 500


def cutoff() -> datetime:
    moment: datetime = clock.now() - settings.MCP_RETENTION
    return moment


def delete_batch(rows: QuerySet[Any]) -> int:
    """Small transactions, so that no call waits behind a purge."""
    ids = list(rows.values_list("pk", flat=True)[:BATCH])
    if ids:
        rows.filter(pk__in=ids).only("pk").delete()
    return len(ids)


def purge_batch() -> int:
    # A dedupe window may be longer than the retention time, and must still hold.
    old = Run.objects.filter(finished_at__lt=cutoff()).exclude(keys__expires_at__gt=clock.now())
    return delete_batch(old) + delete_batch(Fault.objects.filter(at__lt=cutoff()))
