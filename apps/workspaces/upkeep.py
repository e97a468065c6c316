"""Ending workspaces from outside a tool."""

from django.contrib.auth.models import User
from django.db import transaction

from apps.access import audit, people
from apps.access.errors import NotAllowed
from apps.runs import retention
from apps.runtime import clock
from apps.workspaces.models import Workspace


@transaction.atomic
def revoke(workspace: Workspace, *, by: User | None) -> None:
    """For its owner, an approver of its toolset's team, or (`by=None`) the operator's shell."""
    if by and by.pk != workspace.user_id and not people.decides_for(by, workspace.team):
        raise NotAllowed(f"It takes the workspace's owner or an approver of {workspace.team}.")
    still_open = Workspace.objects.filter(pk=workspace.pk, status=Workspace.Status.OPEN)
    if still_open.update(status=Workspace.Status.REVOKED, expires_at=clock.now()):
        audit.record("workspace.revoked", workspace.handle, by=by, team=workspace.team)


def purge_batch() -> int:
    return retention.delete_batch(Workspace.objects.filter(expires_at__lt=retention.cutoff()))
