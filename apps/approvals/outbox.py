"""Notifications, written in the transaction of what they tell of. `sending` takes them out."""

from collections.abc import Iterable

from apps.approvals import links
from apps.approvals.models import ApprovalRequest, Channel, Delivery
from apps.protocol.wire import JsonObject
from apps.runtime import clock

REQUESTED, TEST = "approval.requested", "test"
MAX_MESSAGE = 500


def note_request(approval: ApprovalRequest, message: str) -> None:
    """`message` is the approval's, without the run's secrets. Arguments are never sent."""
    shown = message if len(message) <= MAX_MESSAGE else f"{message[: MAX_MESSAGE - 1]}…"
    _put(Channel.objects.filter(team=approval.team), approval, REQUESTED, message=shown)


def note_end(approval: ApprovalRequest) -> None:
    """Only programs are told: a person has nothing left to do."""
    channels = Channel.objects.filter(team=approval.team, kind=Channel.Kind.WEBHOOK)
    decided_by = approval.decided_by.username if approval.decided_by else None
    _put(channels, approval, f"approval.{approval.status}", decided_by=decided_by)


def note_test(channel: Channel) -> Delivery:
    data = {"team": channel.team, "url": links.to_page("notifications", channel.id)}
    return Delivery.objects.create(channel=channel, event=_event(TEST, data))


def _put(
    channels: Iterable[Channel], approval: ApprovalRequest, kind: str, **more: str | None
) -> None:
    if not (channels := list(channels)):
        return
    data = {
        "id": approval.id,
        "url": links.to_page("approvals", approval.id),
        "run": approval.run_id,
        "tool": approval.tool,
        "requester": approval.requester.username,
        "team": approval.team,
        "quorum": approval.quorum,
        "expires_at": approval.expires_at.isoformat(timespec="seconds"),
    }
    event = _event(kind, data | more)
    Delivery.objects.bulk_create(
        Delivery(channel=channel, approval=approval, event=event) for channel in channels
    )


def _event(kind: str, data: JsonObject) -> JsonObject:
    return {"type": kind, "timestamp": clock.now().isoformat(timespec="seconds"), "data": data}
