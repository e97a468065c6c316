"""What the platform does for a backend during one call: its steps, waits and workspaces."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from mcpplatform.authoring import Caller, Client, Completion, Decision
from mcpplatform.authoring.errors import Misuse
from mcpplatform.backend import Arguments, Draft, ToolSpec, Value, WorkspaceKind, WorkspaceRef
from mcpplatform.protocol.requests import LogLevel
from mcpplatform.protocol.wire import Json, JsonObject
from mcpplatform.schemas.shapes import Shape

R = TypeVar("R")
StepKind: TypeAlias = Literal["step", "idempotent_step", "atomic_step", "workspace", "llm"]
QuestionKind: TypeAlias = Literal["ask", "confirm", "sample", "roots", "visit"]

is_write = re.compile(r"\s*(INSERT|UPDATE|DELETE|REPLACE|MERGE|TRUNCATE)\b", re.I).match


@dataclass(slots=True)
class Step:
    kind: StepKind
    name: str
    work: Callable[[], Any]  # Gives a `Value`, by the time that it reaches a session.
    inputs: str = ""  # A digest, which replay holds it to.
    schema: JsonObject | None = None  # Of its value, to check what a person gives in its place.
    is_numbered: bool = False  # Its position in the journal is added to its name.
    only_looks: bool = False  # It changes nothing.
    closes: str = ""  # The handle of the workspace that it closes.
    item: str = ""  # Among steps side by side: what this one acts on, for people.
    undoes: str = ""  # Of an undo step: the step that it reverses.
    # Its outcome may share the next commit. The backend then calls `save_steps` in good time.
    is_saved_later: bool = False


class Parallel(NamedTuple):
    """Steps that run side by side."""

    name: str
    steps: Sequence[Step]
    schemas: Sequence[JsonObject | None]  # Of their values: one for each, or one for all.
    concurrency: int
    keep_going: bool  # Whether more start after one has failed.


class StepOutcome(NamedTuple):
    value: Value | None
    failure: JsonObject | None = None  # An exception, as `serialization.exceptions` describes it.


class Question(NamedTuple):
    kind: QuestionKind
    request: JsonObject  # Its method and params, and the names of its `secret` fields.


class EventWait(NamedTuple):
    name: str
    shape: Shape | None  # Of its model.
    key: str | None  # By which the team's own receiver may deliver it.
    expires: float


class UnusableAnswer(Exception):
    """Well-formed, but no answer to this question. The text says what to change."""


class Session(ABC):
    """What the platform does for a backend during one call."""

    spec: ToolSpec
    name: str  # As the client gave it: for a template, the URI.
    caller: Caller
    client: Client
    stop: BaseException | None = None  # What is ending the run, even if its code swallows that.
    timed_out = False
    is_undoing = False  # The run is ending, and its workflow is replayed only for its undo steps.
    _coroutine: "asyncio.Task[Any] | None" = None

    @property
    @abstractmethod
    def id(self) -> str:
        """The same on every attempt of the call."""

    @property
    @abstractmethod
    def cancelled(self) -> bool:
        """Whether the author's code should stop. Code that is told yes is taken to have stopped."""

    @property
    def should_stop(self) -> bool:
        """Like `cancelled`, but asking has no effect."""
        return self.cancelled

    @property
    def is_interrupted(self) -> bool:
        """Whether its coroutines are cancelled. A write is only asked, until it times out."""
        return self.should_stop and (self.timed_out or self.spec.read_only)

    @abstractmethod
    def progress(self, progress: float, total: float | None, message: str | None) -> None: ...

    @abstractmethod
    def log(self, data: Json, level: LogLevel) -> None: ...

    @abstractmethod
    def ask_llm(self, request: JsonObject) -> "Future[Completion]":
        """From any thread or loop. Cancelling the future drops the request."""

    @abstractmethod
    def fingerprint(self, secret: Json) -> str: ...

    @abstractmethod
    def hide(self, secrets: list[object]) -> None:
        """Keep these out of every message about the call."""

    @abstractmethod
    def read_workspace(self, ref: WorkspaceRef) -> Value: ...

    def create_workspace(
        self, kind: WorkspaceKind, state: Value, team: str | None, handle: str = ""
    ) -> str:
        """`handle` makes one again whose creation was rolled back."""
        raise self._cannot_write()

    def edit_workspace(self, ref: WorkspaceRef) -> AbstractContextManager[Draft]:
        """Locks it, and saves `Draft.changed` if the block ends without an error."""
        raise self._cannot_write()

    def close_workspace(self, ref: WorkspaceRef) -> None:
        raise self._cannot_write()

    def _cannot_write(self) -> Exception:
        return RuntimeError(f"{self.spec.name} cannot change a workspace here: it only reads.")

    @abstractmethod
    def in_thread(self, function: Callable[..., R], *args: Any) -> Awaitable[R]:
        """Call a blocking function on one of the toolset's threads."""

    @abstractmethod
    def on_loop(self, function: Callable[[], Awaitable[R]]) -> R:
        """Run a coroutine on the event loop, while this thread serves its blocking calls."""

    def wait_for(self, work: Awaitable[R]) -> R:
        return self.on_loop(partial(self.interruptible, work))

    async def interruptible(self, work: Awaitable[R]) -> R:
        """Await an author's coroutine where `interrupt` can reach it."""
        outer, self._coroutine = self._coroutine, asyncio.current_task()
        try:
            if self.is_interrupted:  # Before there was a coroutine for `interrupt` to find.
                if isinstance(work, Coroutine):
                    work.close()
                raise asyncio.CancelledError
            return await work
        finally:
            self._coroutine = outer

    def interrupt(self) -> None:
        """Cancel the coroutine in progress, if the call `is_interrupted`. From any thread."""
        if self.is_interrupted and (task := self._coroutine):
            self._coroutine = None
            task.get_loop().call_soon_threadsafe(task.cancel)


class RunSession(Session):
    """The session of a call that has a run. Each step and wait goes through the run's journal."""

    busy_with: str | None = None  # The step or wait in progress.

    @property
    def approvers(self) -> tuple[str, ...]:
        """The usernames of all who have approved the run so far."""
        raise NotImplementedError

    @property
    def upcoming(self) -> str | None:
        """The kind of the entry that replay meets next. None once the journal is caught up."""
        raise NotImplementedError

    @abstractmethod
    def step(self, step: Step) -> StepOutcome:
        """Its recorded outcome, or else that of doing its work now."""

    @abstractmethod
    def parallel(self, group: Parallel) -> list[StepOutcome]:
        """The outcomes of those that started, which are the first. Each works on a thread."""

    @abstractmethod
    def on_failure(self, step: Step) -> None:
        """Journal an undo step. Its work is not done now."""

    @abstractmethod
    def undo(self, steps: Sequence[Step]) -> None:
        """Once the replay of a run that `is_undoing` has stopped: all that it registered."""

    @abstractmethod
    def call(self, name: str, tool: str, arguments: Value) -> JsonObject:
        """The other tool's `result`, and the id of its `run`."""

    @abstractmethod
    def ask(
        self, questions: dict[str, Question], check: Callable[[str, Json], JsonObject]
    ) -> dict[str, Json]:
        """The answers of one round. `check` raises `UnusableAnswer`, or returns fields to add."""

    def relay(self, questions: dict[str, Question]) -> dict[str, JsonObject]:
        """Like `ask`, but gives the client's whole responses, a declined form included."""
        raise NotImplementedError

    def visit(
        self, name: str, message: str, url: str, *, key: str, is_finished: Callable[[], bool]
    ) -> None:
        """Send the caller's person to `url`, and wait for `questions.finish_visits` with `key`.

        That page must check who opens it. `is_finished` is asked once the wait is stored, in
        case they were quicker.
        """
        raise NotImplementedError

    def save_steps(self) -> None:
        """Commit the outcome of a step that `is_saved_later`, unless that has been done."""
        raise NotImplementedError

    def allow_commit(self) -> None:
        """Returns only if the atomic step in progress may commit, in a database of its own."""
        raise NotImplementedError

    @abstractmethod
    def approval(
        self, name: str, message: str, team: str | None, expires: float, quorum: int
    ) -> Decision: ...

    @abstractmethod
    def sleep(self, name: str, seconds: float) -> None: ...

    @abstractmethod
    def event_url(self, name: str, shape: Shape | None) -> str: ...

    @abstractmethod
    def event(self, event: EventWait, check: Callable[[Json], Value]) -> Value:
        """What `check` makes of the first body for which it does not raise `UnusableAnswer`."""

    @abstractmethod
    def detach(self) -> None: ...

    def refuse(self, problem: str) -> Misuse:
        """The error for a broken rule of replay. It ends the run even if it is swallowed."""
        misuse = Misuse(problem)
        self.stop = self.stop or misuse
        return misuse

    def require_turn(self, name: str, *, in_transaction: bool) -> None:
        """Raise unless a step or wait may begin here."""
        if self.stop:
            raise self.stop
        if self.busy_with:
            raise self.refuse(
                f"{name!r} was reached inside {self.busy_with!r}. Steps and waits go one at "
                "a time, in the workflow's own body: never inside a step or edit()."
            )
        if in_transaction:
            raise self.refuse(
                f"{name!r} was reached inside a transaction, whose rollback would erase it "
                "from the journal. Use flow.atomic_step(...) for that."
            )

    def refuse_stray_writes(self, execute: Callable[..., Any], sql: str, *rest: Any) -> Any:
        """A wrapper for Django's `execute_wrapper`, around a workflow's body."""
        if not self.busy_with and is_write(str(sql)):
            raise self.refuse(
                "A database write outside a step would be repeated on replay. "
                "Move it into flow.atomic_step(...)."
            )
        return execute(sql, *rest)


class DirectCall(Session):
    """The session of a call that may be answered with no run."""

    given: JsonObject
    arguments: Arguments | None  # Set if the platform had to validate them first.
    request_state: str | None
    responses: JsonObject | None
