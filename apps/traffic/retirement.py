"""Changing what is allowed: previewed, audited and reversible."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Max, Sum
from django.utils.dateparse import parse_datetime

from apps.access import audit
from apps.access.errors import InvalidChange, NotAllowed
from apps.access.models import AuditEvent, Membership, Team
from apps.protocol.wire import JsonObject
from apps.runtime import clock
from apps.traffic import policy, reports
from apps.traffic.models import Bucket, Rule
from apps.traffic.policy import Mode
from apps.traffic.signals import SUBJECTS

PREVIEW_SPAN = timedelta(days=30)
ACTION = "traffic.rule_changed"

_SETTINGS = ("mode", "percent", "starts_at", "ends_at", "sunset", "except_teams", "except_clients")
_MOMENTS = ("starts_at", "ends_at", "sunset")


class Affected(NamedTuple):
    username: str
    teams: list[str]
    client_name: str
    client_version: str
    requests: int
    last_seen: datetime


def rules() -> list[Rule]:
    stored = Rule.objects.in_bulk()
    return [stored.get(subject) or policy.default(subject) for subject in SUBJECTS]


def propose(
    subject: str,
    mode: str,
    *,
    percent: int | None = None,
    starts_at: datetime | None = None,
    ends_at: datetime | None = None,
    sunset: datetime | None = None,
    except_teams: Iterable[str] = (),
    except_clients: Iterable[str] = (),
) -> Rule:
    """A checked rule, to preview or to apply. `percent` is the share of callers to refuse."""
    if subject not in SUBJECTS:
        raise InvalidChange(
            f"There is no {subject!r} to rule on. Choose from {', '.join(SUBJECTS)}."
        )
    if mode not in Mode.values:
        raise InvalidChange(f"There is no mode {mode!r}. Choose from {', '.join(Mode.values)}.")
    if (mode == Mode.PERCENT) != (percent is not None) or not 0 <= (percent or 0) <= 100:
        raise InvalidChange("The mode percent, and no other, takes a percentage from 0 to 100.")
    if mode == Mode.WINDOW and not (starts_at and ends_at and starts_at < ends_at):
        raise InvalidChange("A window needs a start, and an end after it.")
    if mode != Mode.WINDOW and (starts_at or ends_at):
        raise InvalidChange("Only the mode window takes a start and an end.")
    teams, clients = (
        sorted({n.strip() for n in names} - {""}) for names in (except_teams, except_clients)
    )
    if unknown := set(teams) - set(Team.objects.values_list("name", flat=True)):
        raise InvalidChange(f"There is no team {min(unknown)!r} to make an exception for.")
    return Rule(subject, mode, percent or 0, starts_at, ends_at, sunset, teams, clients)


def preview(rule: Rule) -> list[Affected]:
    """Whom `rule` would have refused lately, the busiest first. A window is taken as open."""
    seen = reports.using(
        rule.subject, Bucket.objects.filter(start__gte=reports.since(PREVIEW_SPAN))
    )
    by_client = seen.exclude(user_id=0).values_list("user_id", "client_name", "client_version")
    usernames = dict(User.objects.values_list("id", "username"))
    teams: dict[int, list[str]] = {}
    for user_id, team in Membership.objects.values_list("user_id", "team__name"):
        teams.setdefault(user_id, []).append(team)
    at = rule.starts_at or clock.now()
    return [
        Affected(usernames.get(user_id, ""), teams.get(user_id, []), name, version, count, last)
        for user_id, name, version, count, last in by_client.annotate(
            total=Sum("count"), last=Max("start")
        ).order_by("-total", "user_id")
        if policy.covers(rule, user_id, teams.get(user_id, ()), name, at)
    ]


@transaction.atomic
def apply(rule: Rule, *, by: User | None) -> Rule:
    """It takes a superuser, or (`by=None`) the operator's shell, since it binds every team."""
    if by and not by.is_superuser:
        raise NotAllowed("Only a superuser can change which revisions and features are served.")
    stored = Rule.objects.select_for_update().filter(subject=rule.subject).first()
    before = stored or policy.default(rule.subject)
    if before.mode != Mode.ALLOW:
        rule.since = before.since
    if describe(before) != describe(rule):
        rule.save()
        audit.record(ACTION, rule.subject, by=by, before=describe(before), after=describe(rule))
    return rule


def previous(subject: str) -> Rule:
    """The rule as it was before its last change. Applying it is the way back."""
    changes = AuditEvent.objects.filter(action=ACTION, subject=subject)
    last = changes.order_by("id").last() if subject in SUBJECTS else None
    if last is None:
        raise InvalidChange(f"The rule for {subject!r} has never been changed.")
    before: dict[str, Any] = last.detail["before"]
    moments = {name: before[name] and parse_datetime(before[name]) for name in _MOMENTS}
    return Rule(subject=subject, **before | moments)


def describe(rule: Rule) -> JsonObject:
    return {name: getattr(rule, name) for name in _SETTINGS}
