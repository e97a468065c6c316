"""Workspaces as people see them. Whoever sees one may revoke it."""

from django.contrib.auth.models import User
from django.db.models import Q, QuerySet

from apps.access import people
from apps.runs import searching
from apps.runtime import clock
from apps.workspaces.models import Revision, Workspace

EXPIRED = "expired"
STANDINGS = [*Workspace.Status.values, EXPIRED]


def visible_to(user: User) -> QuerySet[Workspace]:
    workspaces = Workspace.objects.select_related("user").defer("state", "sealed")
    if user.is_superuser:
        return workspaces
    return workspaces.filter(Q(user=user) | Q(team__in=people.teams_of(user, deciding=True)))


def standing(workspace: Workspace) -> str:
    lapsed = workspace.status == Workspace.Status.OPEN and workspace.expires_at <= clock.now()
    return EXPIRED if lapsed else workspace.status


def in_standing(wanted: str) -> Q:
    if wanted == EXPIRED:
        return Q(status=Workspace.Status.OPEN, expires_at__lte=clock.now())
    still = Q(expires_at__gt=clock.now()) if wanted == Workspace.Status.OPEN else Q()
    return Q(status=wanted) & still


def runs_matching(term: str, viewer: User) -> Q:
    """A search of runs, in which a handle finds those that made or changed its workspace."""
    found = searching.matching(term, viewer)
    if term.startswith("ws_"):
        changes = Revision.objects.filter(workspace=term).values_list("run_id", flat=True)
        found |= Q(id__in=list(changes))
    return found
