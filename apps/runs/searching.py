"""Finding runs among millions. Each kind of term is resolved first, to what an index holds."""

from django.contrib.auth.models import User
from django.db.models import Q

from apps.access import people
from apps.catalog import registry
from apps.protocol.versions import CALL_TOOL
from apps.runs.models import Fault, IdempotencyKey, Run
from apps.runs.states import FINISHED, Status

MOST_BY_KEY = 1000
_UNFINISHED = [status for status in Status if status not in FINISHED]


def matching(term: str, viewer: User) -> Q:
    """By id or its start, error reference, idempotency key, caller, tool or status."""
    found = Q(id__in=_by_key(term, viewer))
    if term.startswith("run_"):
        found |= Q(id__startswith=term)
    if term.startswith("err_"):
        found |= Q(id__in=list(Fault.objects.filter(pk=term).values_list("run_id", flat=True)))
    if (status := term.lower().replace(" ", "_")) in Status.values:
        found |= Q(status=status)
    known = {each.name for each in registry.current().operations() if each.method == CALL_TOOL}
    names = [name for name in known if term.lower() in name.lower()]
    # The term itself may name a tool that is no longer deployed.
    return found | of_caller(term) | of_tools([term] if term in known else [term, *names], viewer)


def keys_matching(term: str, viewer: User) -> Q:
    """By the key's text if any has it, and otherwise by its run."""
    if runs := _by_key(term, viewer):
        return Q(text=term, run__in=runs)
    return Q(run__in=Run.objects.filter(matching(term, viewer)))


def of_caller(username: str) -> Q:
    return Q(user__in=list(User.objects.filter(username=username).values_list("pk", flat=True)))


def of_team(team: str, viewer: User) -> Q:
    # Saying whose they must be keeps the database from reading all of another team's runs.
    return Q(team=team) if people.decides_for(viewer, team) else Q(team=team, user=viewer)


def of_tools(names: list[str], viewer: User) -> Q:
    if viewer.is_superuser:
        return _named(names)
    teams, catalog = people.teams_of(viewer, deciding=True), registry.current()
    tools = filter(None, (catalog.find(CALL_TOOL, name, None) for name in names))
    foreign = {tool.name for tool in tools if tool.toolset.team not in teams}
    return _named(sorted({*names} - foreign)) | (_named(sorted(foreign)) & Q(user=viewer))


def _named(names: list[str]) -> Q:
    # The index by tool holds finished runs only, so that a call writes to it once.
    named = Q(method=CALL_TOOL, name__in=names)
    return (named & Q(finished_at__isnull=False)) | (named & Q(status__in=_UNFINISHED))


def _by_key(text: str, viewer: User) -> list[str]:
    keys = IdempotencyKey.objects.filter(text=text, run__in=Run.objects.visible_to(viewer))
    return list(keys.values_list("run_id", flat=True)[:MOST_BY_KEY])
