"""Ending a run that did not complete. If it has something to undo, that comes first."""

from collections.abc import Iterable, Sequence
from typing import Any

from mcpplatform.apps.catalog import registry
from mcpplatform.apps.runs import effects, transitions
from mcpplatform.apps.runs.models import Entry, Run
from mcpplatform.apps.runs.states import Awaiting, EntryState, Kind, RunStatus
from mcpplatform.protocol import replies
from mcpplatform.protocol.wire import JsonObject

_OUT_OF_REACH = (Awaiting.WORKER, Awaiting.PERSON)
_OPEN = (EntryState.READY, EntryState.STARTED, EntryState.AGAIN)


def end(run: Run, status: RunStatus, message: str, *, at: Entry | None = None) -> None:
    """End a run, or queue it to be undone first.

    `run` must be locked, and held by no process. `at` is the step that has just been failed.
    """
    entries = list(Entry.objects.filter(run=run))
    is_cut_short = at is None and _may_register_more(run, entries)
    at = at or next(filter(_is_open_wait, entries), None)
    transitions.close_waits(run, EntryState.WITHDRAWN)
    if not (is_cut_short or has_open_undo_or_call(entries)):
        transitions.move(run, status, **effects.ending(run, message))
        return
    changes = postponed(status, replies.tool_error(message), at=at)
    if run.status == RunStatus.QUEUED:
        # A claim names the epoch that was read, and one that was read before this must not count.
        run.update(changes | {"epoch": run.epoch + 1})
        transitions.announce(run)
    else:
        transitions.move(run, RunStatus.QUEUED, **changes)


def postponed(
    status: RunStatus,
    result: JsonObject | None,
    error: JsonObject | None = None,
    fault: str = "",
    *,
    at: Entry | None = None,
) -> dict[str, Any]:
    """The columns of a run that will end so, once it is undone. Its replay stops short of `at`."""
    ending = {"status": status.value, "result": result, "error": error, "fault": fault}
    return {"ending": ending | {"at": at and at.position}, "cancel_requested": False}


def has_open_undo_or_call(entries: Sequence[Entry]) -> bool:
    return bool(open_undos(entries) or open_call(entries))


def open_undos(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.kind == Kind.UNDO and entry.state in _OPEN]


def open_call(entries: Iterable[Entry]) -> Entry | None:
    return next((e for e in entries if e.kind == Kind.CALL and e.state == EntryState.WAITING), None)


def _is_open_wait(entry: Entry) -> bool:
    return entry.state == EntryState.WAITING and entry.kind != Kind.CALL and not entry.is_gate


def _may_register_more(run: Run, entries: Sequence[Entry]) -> bool:
    """Whether it may have stopped between a step and the `on_failure` that follows that step."""
    own = [entry for entry in entries if not entry.is_gate]
    if not (own and run.took_effect and own[-1].state in effects.ENDED):
        return False
    tool = registry.current().at_version(run.method, run.name, run.version)
    is_authors_workflow = bool(tool and tool.spec.is_workflow and tool.spec.names_steps)
    is_work = own[-1].kind in (*effects.STEPS, Kind.CALL, Kind.PARALLEL)
    return is_authors_workflow and is_work and run.awaiting not in _OUT_OF_REACH
