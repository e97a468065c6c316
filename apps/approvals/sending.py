"""Emptying the outbox. Any process may; a conditional update decides which one sends what."""

import logging
from datetime import timedelta

from django.db.models import QuerySet

from apps.approvals.models import Delivery
from apps.runtime import clock
from apps.runtime.lanes import Lane

INTERVAL = 1.0
THREADS = 8
# If its sender dies, a notification is tried again after this. It outlasts a slow attempt.
CLAIM = timedelta(minutes=3)
FIRST_BACK_OFF = timedelta(seconds=10)
LONGEST_BACK_OFF = timedelta(hours=2)
MAX_ATTEMPTS = 20

logger = logging.getLogger("mcpplatform.notifications")

_lane = Lane("notifications", THREADS)
# One thread to a channel, so that a slow one delays only itself.
_busy: set[str] = set()


def tick() -> None:
    for channel_id in _due().values_list("channel", flat=True).distinct():
        if channel_id not in _busy:
            _busy.add(channel_id)
            _lane.submit(_empty, channel_id)


def _due() -> QuerySet[Delivery]:
    return Delivery.objects.filter(status=Delivery.Status.PENDING, due_at__lte=clock.now())


def _empty(channel_id: str) -> None:
    """Until one fails: the rest would probably fail too, and the thread has others to serve."""
    try:
        while (
            delivery := _due()
            .filter(channel=channel_id)
            .select_related("channel")
            .order_by("due_at")
            .first()
        ):
            if _claim(delivery) and not _send(delivery):
                break
    finally:
        _busy.discard(channel_id)


def _claim(delivery: Delivery) -> bool:
    unclaimed = _due().filter(pk=delivery.pk, attempts=delivery.attempts)
    delivery.attempts += 1
    return bool(unclaimed.update(attempts=delivery.attempts, due_at=clock.now() + CLAIM))


def _send(delivery: Delivery) -> bool:
    from apps.approvals import transports

    row = Delivery.objects.filter(pk=delivery.pk, status=Delivery.Status.PENDING)
    if not (problem := transports.attempt(delivery)):
        row.update(status=Delivery.Status.SENT, problem="")
        return True
    logger.warning("Attempt %d to notify %s: %s", delivery.attempts, delivery.channel_id, problem)
    pause = min(FIRST_BACK_OFF * 2 ** min(delivery.attempts - 1, MAX_ATTEMPTS), LONGEST_BACK_OFF)
    status = Delivery.Status.FAILED if delivery.attempts >= MAX_ATTEMPTS else delivery.status
    mine = row.filter(attempts=delivery.attempts)
    mine.update(status=status, problem=problem, due_at=clock.now() + pause)
    return False
