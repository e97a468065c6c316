"""What a run that did not complete has done all the same, in words for its caller."""

from collections import Counter
from collections.abc import Iterable, Sequence

from mcpplatform.apps.runs.models import Entry, Run
from mcpplatform.apps.runs.states import EntryState, Kind
from mcpplatform.protocol import replies
from mcpplatform.protocol.errors import INTERNAL_ERROR, ProtocolError
from mcpplatform.protocol.versions import CALL_TOOL
from mcpplatform.protocol.wire import JsonObject

BODY = "body"  # The name of a plain tool's one step.
MAX_NAMED = 20
# In the value of an atomic step that is not done, and commits in a database of its own.
MAY_HAVE_COMMITTED = "may_have_committed"
MAY_HAVE_ACTED = "It may have taken effect, so check before calling it again."
STEPS = (Kind.STEP, Kind.IDEMPOTENT_STEP, Kind.ATOMIC_STEP)
ENDED = (EntryState.DONE, EntryState.FAILED)  # The states of a step that has an outcome.


def ending(run: Run, message: str) -> JsonObject:
    """The columns that end `run` with `message`, and with what its journal says stays done."""
    entries = list(Entry.objects.filter(run=run)) if run.took_effect else []
    message = " ".join(filter(None, [message, describe(entries)]))
    if run.method != CALL_TOOL:
        return {"error": ProtocolError(message, code=INTERNAL_ERROR).to_wire()}
    return {"result": replies.tool_error(message), "broke_off": any(map(broke_off, entries))}


def describe(entries: Sequence[Entry]) -> str:
    """For a run that took effect: what was undone, what stays done, and what may have happened."""
    steps = [entry for entry in entries if entry.kind in (*STEPS, Kind.CALL)]
    done, unknown = done_in(entries), [step.name for step in steps if broke_off(step)]
    if [*done, *unknown] == [BODY] and len(steps) == 1:
        return "What it had done by then stays done." if done else MAY_HAVE_ACTED
    undos = [entry for entry in reversed(entries) if entry.kind == Kind.UNDO]
    ran = {e.name: e.request["undoes"] for e in undos if e.state == EntryState.DONE}
    unpaired = [name for name, undoes in ran.items() if undoes not in done]
    stays = "Apart from what was undone, these" if unpaired else "These"
    lists = {
        "These steps were undone": [shown for name, shown in done.items() if name in ran.values()],
        "These undo steps ran": list(map(repr, unpaired)),
        "These undo steps failed, and a person must check": [
            repr(entry.name) for entry in undos if entry.state == EntryState.FAILED
        ],
        f"{stays} steps stay done": [s for name, s in done.items() if name not in ran.values()],
        "These steps may have taken effect": list(map(repr, unknown)),
    }
    return " ".join(f"{words}: {_joined(names)}." for words, names in lists.items() if names)


def done_in(entries: Iterable[Entry]) -> dict[str, str]:
    """By name, how to speak of each step that is done. Those side by side count as one."""
    done, groups, counts = {}, {}, Counter[int]()
    for entry in entries:
        if entry.kind == Kind.PARALLEL:
            groups[entry.position] = entry
        elif entry.state != EntryState.DONE:
            continue
        elif entry.part_of is not None:
            counts[entry.part_of] += 1
            group, count = groups[entry.part_of], counts[entry.part_of]
            done[group.name] = f"{group.name!r} ({count:,} of {group.request['count']:,})"
        elif entry.kind in STEPS or (entry.kind == Kind.CALL and entry.value["took_effect"]):
            done[entry.name] = repr(entry.name)
    return done


def broke_off(entry: Entry) -> bool:
    """Whether this is a step that began, and of which nobody can say that it did nothing."""
    if entry.kind == Kind.CALL and entry.state != EntryState.DONE:
        return bool(
            entry.value.get("took_effect") if entry.value else "run" in (entry.request or ())
        )
    if entry.kind == Kind.ATOMIC_STEP and entry.state != EntryState.DONE:
        return MAY_HAVE_COMMITTED in (entry.value or {})
    if entry.kind not in (Kind.STEP, Kind.IDEMPOTENT_STEP):
        return False
    if entry.state != EntryState.FAILED:
        return entry.state in (EntryState.STARTED, EntryState.AGAIN)
    was_repeated = entry.kind == Kind.IDEMPOTENT_STEP and entry.attempt > 1
    return was_repeated or bool(entry.value.get("unexpected"))


def _joined(names: list[str]) -> str:
    more = len(names) - MAX_NAMED
    return ", ".join(names[:MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")
