"""A caller's own runs. Anyone else's id looks unknown."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from mcpplatform.apps.access import people, scopes, service_accounts
from mcpplatform.apps.catalog import registry
from mcpplatform.apps.database.batcher import Reader
from mcpplatform.apps.database.encryption import Undecryptable
from mcpplatform.apps.runs import links
from mcpplatform.apps.runs.models import RUN_ID, Entry, Run
from mcpplatform.apps.runs.states import Awaiting, EntryState, Kind, RunStatus
from mcpplatform.authoring import Caller
from mcpplatform.protocol.client import Client
from mcpplatform.protocol.versions import CALL_TOOL

_is_run_id = re.compile(RUN_ID).fullmatch
_runs = Reader(Run)


def load(run_id: str) -> Run | None:
    return _runs.get(run_id)


def load_many(run_ids: Sequence[str]) -> dict[str, Run]:
    return {run.id: run for run in _runs.get_many(run_ids) if run}


def find(caller: Caller, run_id: str) -> Run | None:
    run = load(run_id) if _is_run_id(run_id) else None
    if run is None or (run.user_id, run.client_id) != (caller.user_id, caller.client_id):
        return None
    if not caller.may_use(run.toolset, run.team):
        return None
    # Looking at a run can answer it or move it on, so that takes the scope that started it.
    tool = registry.current().find(run.method, run.name, None)
    scopes.require(
        caller, run.toolset, writes=tool.spec.writes if tool else run.method == CALL_TOOL
    )
    return with_questions(run)


def with_questions(run: Run) -> Run:
    """The run with its open questions loaded.

    They have their sensitive values, so they are for the run's own caller.
    """
    if run.awaiting == Awaiting.INPUT:
        run.questions = tuple(_open_questions(run.id, run.round))
        for question in run.questions:
            with suppress(Undecryptable):
                question.open(run)
        if on_pages := list(filter(links.is_on_page, run.questions)):
            run.note = links.waiting_note(on_pages)
            if not people.can_sign_in(run.user):
                run.note = f"{links.cannot_sign_in(run)} {run.note}"
        elif belongs_in_console(run) and not service_accounts.can_confirm(run.user_id):
            run.lacks_sign_in = run.user.username
    return run


def belongs_in_console(run: Run) -> bool:
    """Whether a tool's call waits only for confirmations, which its client cannot show."""
    only_confirms = all(question.kind == Kind.CONFIRM for question in run.questions)
    is_unable = only_confirms and not Client(**run.client).supports("elicitation")
    return is_unable and run.method == CALL_TOOL


def on_pages(user_id: int, limit: int) -> list[Entry]:
    """The questions that wait for this person on a page, oldest first."""
    runs = Run.objects.filter(user=user_id, status=RunStatus.WAITING, awaiting=Awaiting.INPUT)
    waiting = Entry.objects.filter(
        run__in=runs, state=EntryState.WAITING, kind__in=[Kind.ASK, Kind.VISIT]
    )
    return list(islice(filter(links.is_on_page, waiting.order_by("pk").iterator()), limit))


def _open_questions(run_id: str, last_round: int) -> Iterator[Entry]:
    """A child's are only to be shown: each has the call's round, and its name before its own."""
    # The run was read first, so it may have moved on: leave a later round to a later look.
    waiting = Entry.objects.filter(run=run_id, state=EntryState.WAITING, round__lte=last_round)
    for entry in waiting.exclude(kind=Kind.EVENT):
        if entry.kind != Kind.CALL:
            yield entry
            continue
        for question in _open_questions(entry.request["run"], entry.request.get("round", 0)):
            question.name, question.round = f"{entry.name}/{question.name}", entry.round
            yield question
