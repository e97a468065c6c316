"""Adding and removing policies."""

from collections.abc import Sequence
from datetime import timedelta

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Max
from django.db.models.functions import Coalesce

from apps.access import audit, people
from apps.access.errors import InvalidChange, NotAllowed
from apps.approvals import conditions as language
from apps.approvals import in_force
from apps.approvals.models import Policy
from apps.authoring.options import APPROVAL_EXPIRY, MAX_QUORUM
from apps.catalog import builtin, registry
from apps.catalog.operations import Operation
from apps.protocol.errors import quote
from apps.protocol.versions import CALL_TOOL
from apps.protocol.wire import JsonObject
from apps.runs.admission import UNDELIVERED_WINDOW
from apps.runtime import clock

MAX_NOTE = 500
MAX_HOURS = 24 * 90
DEFAULT_HOURS = APPROVAL_EXPIRY // timedelta(hours=1)


def tools_run_by(user: User) -> dict[str, Operation]:
    """Those on which `user` may put a policy."""
    teams = people.teams_run_by(user)
    return {
        each.name: each
        for each in registry.current().operations()
        if each.method == CALL_TOOL and each.toolset is not builtin.platform
        if user.is_superuser or each.toolset.team in teams
    }


def may_remove(policy: Policy, user: User) -> bool:
    return people.is_admin(user, policy.owner)


@transaction.atomic
def add(
    tool: str,
    *,
    by: User,
    conditions: Sequence[JsonObject] = (),
    team: str = "",
    quorum: int = 1,
    expires_hours: int = DEFAULT_HOURS,
    note: str = "",
) -> Policy:
    operation = tools_run_by(by).get(tool)
    if operation is None:  # One answer, so that it tells nobody which tools other teams have.
        raise NotAllowed(f"There is no tool {quote(tool)} in a team of which you are an admin.")
    if not (1 <= quorum <= MAX_QUORUM and 1 <= expires_hours <= MAX_HOURS):
        raise InvalidChange(f"The quorum is 1 to {MAX_QUORUM}, the expiry 1 to {MAX_HOURS} hours.")
    policy = Policy.objects.create(
        tool=tool,
        owner=operation.toolset.team,
        conditions=language.checked(conditions, operation.parser.schema),
        team=people.find_team(team).name if team else operation.toolset.team,
        quorum=quorum,
        expires=timedelta(hours=expires_hours),
        note=note,
        created_by=by.username,
    )
    _record("policy.added", policy, by)
    return policy


@transaction.atomic
def remove(policy: Policy, *, by: User) -> Policy:
    """What it has already stopped goes on waiting for a decision."""
    if not may_remove(policy, by):
        raise NotAllowed(f"Only an admin of the team {policy.owner} can remove this policy.")
    last = policy.approvals.aggregate(end=Max(Coalesce("decided_at", "expires_at")))["end"]
    ending = {"removed_at": clock.now(), "guards_until": last and last + UNDELIVERED_WINDOW}
    if not Policy.objects.active().filter(pk=policy.pk).update(**ending):
        raise InvalidChange("This policy is already removed.")
    _record("policy.removed", policy, by)
    policy.refresh_from_db()
    return policy


def _record(action: str, policy: Policy, by: User) -> None:
    terms: JsonObject = {
        "tool": policy.tool,
        "when": language.describe(policy.conditions),
        "approvers": policy.team,
        "quorum": policy.quorum,
    }
    audit.record(action, policy.id, by=by, team=policy.owner, **terms)
    transaction.on_commit(in_force.load, robust=True)
