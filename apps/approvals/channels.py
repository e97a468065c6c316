"""Adding and removing the places that are notified."""

import secrets
from base64 import b64encode
from contextlib import suppress
from urllib.parse import urlsplit

from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db import transaction

from apps.access import audit, people
from apps.access.errors import InvalidChange, NotAllowed
from apps.approvals import outbox
from apps.approvals.models import Channel, Delivery
from apps.runtime import sealing

SECRET_PREFIX = "whsec_"
MAX_ADDRESS = 2000
MAX_HOST = 260
DELIVERIES_SHOWN = 20


@transaction.atomic
def add(team: str, kind: str, address: str, *, by: User) -> tuple[Channel, str]:
    """Returns the signing secret too, which is never shown again."""
    _require_admin(team, by)
    is_email = kind == Channel.Kind.EMAIL
    if not is_email:  # The platform would send requests there from inside its own network.
        people.require_superuser(by, "set the address of a webhook")
    secret = "" if is_email else SECRET_PREFIX + b64encode(secrets.token_bytes(32)).decode()
    channel = Channel.objects.create(
        team=people.find_team(team).name,
        kind=Channel.Kind(kind),
        label=_mailbox(address) if is_email else _host(address),
        sealed=sealing.seal([address, secret]),
        created_by=by.username,
    )
    _record("channel.added", channel, by)
    return channel, secret


@transaction.atomic
def remove(channel: Channel, *, by: User) -> None:
    """With whatever it has not been sent yet."""
    _require_admin(channel.team, by)
    if Channel.objects.filter(pk=channel.pk).delete()[0]:
        _record("channel.removed", channel, by)


@transaction.atomic
def send_test(channel: Channel, *, by: User) -> Delivery:
    _require_admin(channel.team, by)
    _record("channel.tested", channel, by)
    return outbox.note_test(channel)


def latest_deliveries(channel: Channel) -> list[Delivery]:
    return list(channel.deliveries.order_by("-created_at")[:DELIVERIES_SHOWN])


def _require_admin(team: str, user: User) -> None:
    if not people.is_admin(user, team):
        raise NotAllowed("Only an admin of a team can change where it is notified.")


def _mailbox(address: str) -> str:
    if not settings.MCP_EMAIL_URL:
        raise InvalidChange("No mail server is set up. An operator must set MCP_EMAIL_URL first.")
    with suppress(ValidationError):
        validate_email(address)
        if address.isascii() and address.isprintable():
            return address
    raise InvalidChange("Give one email address, such as approvers@example.com.")


def _host(address: str) -> str:
    with suppress(ValueError):
        url = urlsplit(address)
        plain = address.isascii() and address.isprintable() and " " not in address
        located = url.hostname and url.port != 0 and len(url.netloc) <= MAX_HOST
        if plain and located and url.scheme in ("https", "http") and "@" not in url.netloc:
            return url.netloc
    raise InvalidChange("Give an https:// or http:// address, in ASCII and with no user name.")


def _record(action: str, channel: Channel, by: User) -> None:
    detail = {"kind": str(channel.kind), "to": channel.label}
    audit.record(action, channel.id, by=by, team=channel.team, **detail)
