"""A call's session in a runner. It relays each step and wait to the platform's engine."""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from pydantic_core import to_jsonable_python

from mcpplatform import coroutines
from mcpplatform.authoring import Completion, Decision, LlmError, ToolError
from mcpplatform.authoring.errors import Halted, Misuse, Stop
from mcpplatform.backend import Arguments, Draft, ToolSpec, Value, WorkspaceKind, WorkspaceRef
from mcpplatform.protocol import wire
from mcpplatform.protocol.requests import LogLevel
from mcpplatform.protocol.wire import Json, JsonObject
from mcpplatform.runner import messages
from mcpplatform.runner.connection import ERROR, OK, Disconnected, Frame, Inbox, Peer
from mcpplatform.schemas.shapes import Shape
from mcpplatform.serialization import exceptions, sensitive, values
from mcpplatform.serialization.redaction import redact
from mcpplatform.sessions import (
    DirectCall,
    EventWait,
    Parallel,
    Question,
    RunSession,
    Step,
    StepOutcome,
    UnusableAnswer,
)

if TYPE_CHECKING:
    from mcpplatform.runner.server import Runner

R = TypeVar("R")

logger = logging.getLogger("mcpplatform.runner")


def as_json(secrets: list[object]) -> list[Json]:
    plain = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in secrets]
    return list(to_jsonable_python(plain, fallback=str))


class RunnerSession(RunSession, DirectCall):
    request_state = responses = None
    arguments: Arguments | None = None

    def __init__(
        self, runner: "Runner", peer: Peer, request_id: int, spec: ToolSpec, call: messages.Call
    ) -> None:
        self._runner, self._peer, self._request_id, self._call = runner, peer, request_id, call
        self.spec, self.name, self.given = spec, call.name, call.given
        if call.caller and call.client:
            self.caller, self.client = call.caller, call.client
        self._should_stop = self._is_interrupted = False
        self.is_undoing = call.is_undoing
        self._raised: list[tuple[BaseException, int | None]] = []  # By the platform.
        self._writes: list[Json] | None = None  # To workspaces, during an atomic step.
        self._editing = threading.RLock()
        self._hidden: list[object] = []
        self._unsaved_note = ""  # Set if a recovered step's change to a workspace no longer fits.

    @property
    def id(self) -> str:
        return self._call.id

    @property
    def cancelled(self) -> bool:
        if self._should_stop:
            self._notify("saw_cancel", None)
        return self._should_stop

    @property
    def is_interrupted(self) -> bool:
        return self._is_interrupted

    def cancel(self, *, interrupt: bool) -> None:
        self._is_interrupted |= interrupt
        self._should_stop = True
        self.interrupt()

    def progress(self, progress: float, total: float | None, message: str | None) -> None:
        self._notify("progress", (progress, total, message))

    def log(self, data: Json, level: LogLevel) -> None:
        self._notify("log", (data, level))

    def hide(self, secrets: list[object]) -> None:
        if secrets:
            self._hidden += secrets
            self._notify("hide", as_json(secrets))

    def fingerprint(self, secret: Json) -> str:
        return self._ask("fingerprint", secret, str)

    def ask_llm(self, request: JsonObject) -> "Future[Completion]":
        is_atomic = self._writes is not None  # A coroutine cannot see its thread's transaction.
        if is_atomic or (not coroutines.is_on_loop() and self._runner.host.is_in_transaction()):
            raise RuntimeError("llm was called inside a transaction. Call it before that.")
        future: Future[Completion] = Future()

        def receive(frame: Frame | None) -> None:
            with suppress(InvalidStateError):
                if frame is None or not frame.is_reply:
                    future.set_exception(LlmError("The connection to the platform was lost."))
                elif frame.op == ERROR:
                    future.set_exception(self._error(frame))
                else:
                    future.set_result(msgspec.json.decode(frame.body, type=Completion))

        def end(_: object) -> None:
            self._peer.forget(request_id)
            if future.cancelled():
                self._notify("drop_llm", request_id)

        try:
            request_id = self._peer.request("llm", request, receive, to=self._request_id)
        except Disconnected:
            receive(None)
        else:
            future.add_done_callback(end)
        return future

    def in_thread(self, function: Callable[..., R], *args: Any) -> Awaitable[R]:
        return asyncio.wrap_future(self._runner.reads.submit(partial(function, *args)))

    def on_loop(self, function: Callable[[], Awaitable[R]]) -> R:
        return coroutines.wait_for(function, self._runner.tools_loop)

    # Workspaces.

    def read_workspace(self, ref: WorkspaceRef) -> Value:
        return self._ask("read_workspace", ref, Value)

    def create_workspace(
        self, kind: WorkspaceKind, state: Value, team: str | None, handle: str = ""
    ) -> str:
        handle = self._ask("create_workspace", (kind, state, team, handle), str)
        self._note_write("create", WorkspaceRef(handle, kind), state, team)
        return handle

    @contextmanager
    def edit_workspace(self, ref: WorkspaceRef) -> Iterator[Draft]:
        with self._editing:  # The platform keeps a call's edits in one transaction.
            draft = Draft(self._ask("begin_edit", ref, Value))
            try:
                yield draft
            except BaseException:
                with suppress(Stop):
                    self._ask("end_edit", None, type(None))
                raise
            self._ask("end_edit", draft.changed or draft.state, type(None))
            self._note_write("edit", ref, draft.changed or draft.state, draft.state)

    def close_workspace(self, ref: WorkspaceRef) -> None:
        self._ask("close_workspace", ref, type(None))
        self._note_write("close", ref, Value(None), None)

    def _note_write(self, action: str, ref: WorkspaceRef, state: Value, more: Json) -> None:
        if self._writes is not None:
            self._writes.append((action, ref, state, more))

    # Steps and waits.

    def begin(self) -> None:
        """Ask before a plain tool's body, so that the platform knows whether it may have run."""
        self._ask("begin", None, type(None))

    def step(self, step: Step) -> StepOutcome:
        self._require_own_turn(step.name)
        outcome = self._ask("step", _described(step), StepOutcome, lambda _: self._work(step))
        self._take_in(outcome)
        if self._unsaved_note:  # The rest of the workflow would count on the change.
            self.stop = Halted(self._unsaved_note)
            raise self.stop
        return outcome

    def _work(self, step: Step) -> Value:
        self.busy_with = step.name
        try:
            is_atomic = step.kind == "atomic_step"
            return self._atomically(step.name, step.work) if is_atomic else step.work()
        finally:
            self.busy_with = None

    def _take_in(self, outcome: StepOutcome) -> None:
        if outcome.failure:
            outcome.failure.pop(exceptions.FOREIGN, None)
        if outcome.value:
            self._hidden += values.secrets_of(outcome.value)

    def parallel(self, group: Parallel) -> list[StepOutcome]:
        self._require_own_turn(group.name)
        context, outcomes, working = contextvars.copy_context(), [], set[Future[None]]()

        def serve(frame: Frame) -> None:
            if frame.op == "outcome":  # One by one, since together they may not fit a message.
                outcomes.append(msgspec.json.decode(frame.body, type=StepOutcome))
                self._take_in(outcomes[-1])
                return
            work = group.steps[wire.decode(frame.body)].work
            job = self._runner.items.submit(partial(context.copy().run, self.reply, frame.id, work))
            working.add(job)
            job.add_done_callback(working.discard)

        self.busy_with = group.name
        try:
            request = group._replace(steps=list(map(_described, group.steps)))  # type: ignore[arg-type]
            self._exchange("parallel", request, type(None), serve)
        finally:
            if self._peer.is_closed:  # A drain must still wait for the steps that have begun.
                futures.wait(working.copy())
            self.busy_with = None
        return outcomes

    def on_failure(self, step: Step) -> None:
        self._require_own_turn(step.name)
        self._ask("on_failure", _described(step), type(None))

    def undo(self, steps: Sequence[Step]) -> None:
        def work(index: int) -> Value:
            self.stop = None
            return self._work(steps[index])

        self.stop = None
        self._ask("undo", list(map(_described, steps)), type(None), work)

    def call(self, name: str, tool: str, arguments: Value) -> JsonObject:
        self._require_own_turn(name)
        return self._ask("call", (name, tool, arguments), dict[str, Any])

    def invoke_atomically(self, work: Callable[[], JsonObject]) -> JsonObject:
        """The result of a plain tool that is atomic."""
        result: JsonObject = self._atomically("", lambda: Value(work())).shown
        if self._unsaved_note:
            result["content"].append({"type": "text", "text": self._unsaved_note})
        return result

    def _atomically(self, name: str, work: Callable[[], Value]) -> Value:
        """Commit the work with a receipt, in the team's database, unless one is there already."""

        def recorded() -> Json:
            self._writes = []
            try:
                receipt = wire.decode(wire.encode((value := work(), self._writes)))
                is_plain = value.whole is None and not self._writes
                return receipt if is_plain else self._ask("encrypt", receipt, str)
            finally:
                self._writes = None

        may_commit = partial(self._ask, "commit", None, type(None))
        receipt, is_old = self._runner.host.atomically(self, name, recorded, may_commit)
        if isinstance(receipt, str):  # Secrets and workspaces are kept as the platform keeps them.
            receipt = self._ask("decrypt", receipt, list)
        value, writes = msgspec.convert(
            receipt, tuple[Value, list[tuple[str, WorkspaceRef, Value, Any]]]
        )
        problems: dict[str, str] = {}  # By handle.
        for action, ref, state, more in writes if is_old else ():
            try:
                if action == "close" or ref.handle not in problems:
                    self._write_again(action, ref, state, more)
            except ToolError as error:  # The step has happened, whatever became of its workspace.
                problems.setdefault(ref.handle, str(error))
        if problems:
            self._unsaved_note = (
                f"{f'Step {name!r}' if name else 'The call'} took effect, so do not repeat it. "
                "But it was interrupted, and its change to a workspace was not saved. "
                f"{' '.join(problems.values())} Tell the user."
            )
            self._notify("fault", self._unsaved_note)
        return value

    def _write_again(self, action: str, ref: WorkspaceRef, state: Value, more: Json) -> None:
        """The platform rolled these back when it lost the step, but the step itself stands."""
        if action == "create":
            self.create_workspace(ref.kind, state, more, ref.handle)
        elif action == "close":
            self.close_workspace(ref)
        else:
            with self.edit_workspace(ref) as draft:
                if draft.state != Value(*more):
                    raise ToolError(f"Another call had changed {ref.handle[:11]}… in the meantime.")
                draft.changed = state

    def ask(
        self, questions: dict[str, Question], check: Callable[[str, Json], JsonObject]
    ) -> dict[str, Json]:
        self._require_own_turn(next(iter(questions), ""))

        def checked(body: Json) -> JsonObject:
            name, answer = body
            _match_patterns(questions[name].request["params"].get("requestedSchema"), answer)
            return check(name, answer)

        asked = {name: messages.Question(*question) for name, question in questions.items()}
        return self._ask("ask", asked, dict[str, Any], checked)

    def approval(
        self, name: str, message: str, team: str | None, expires: float, quorum: int
    ) -> Decision:
        self._require_own_turn(name)
        return self._ask("approval", (name, message, team, expires, quorum), Decision)

    def sleep(self, name: str, seconds: float) -> None:
        self._require_own_turn(name)
        self._ask("sleep", (name, seconds), type(None))

    def event_url(self, name: str, shape: Shape | None) -> str:
        return self._ask("event_url", (name, shape), str)

    def event(self, event: EventWait, check: Callable[[Json], Value]) -> Value:
        self._require_own_turn(event.name)
        return self._ask("event", event, Value, check)

    def detach(self) -> None:
        self._require_own_turn("detach")
        self._ask("detach", None, type(None))

    def _require_own_turn(self, name: str) -> None:
        self.require_turn(name, in_transaction=self._runner.host.is_in_transaction())

    # The connection.

    def reply(self, to: int, work: Callable[[], object]) -> None:
        try:
            self._peer.send(OK, work(), to=to)
        except BaseException as error:
            self.fail(to, error)

    def fail(self, to: int, error: BaseException) -> None:
        error = self.stop or error
        failure = messages.failure_of(error, with_traceback=True)
        failure.origin = next((origin for each, origin in self._raised if each is error), None)
        self.hide(self.arguments.secrets if self.arguments else [])
        if found := sensitive.mask(self.given, sensitive.parse(self.spec.sensitive))[1]:
            self.hide([found])
        # Not what the platform raised, nor a step's error again as it leaves the workflow.
        if failure.traceback and failure.origin is None and not failure.described.fault:
            trace = redact(failure.traceback, self._hidden).rstrip()
            logger.error("%s failed in %s.\n%s", self.spec.name, self.id or "validation", trace)
        try:
            self._peer.send(ERROR, failure, to=to)
        except (TypeError, ValueError) as problem:
            self._peer.send(ERROR, messages.failure_of(problem, with_traceback=True), to=to)

    def _notify(self, op: str, body: object) -> None:
        self._peer.send(op, body, to=self._request_id)

    def _ask(
        self, op: str, body: object, returns: type[R], inner: Callable[[Json], object] | None = None
    ) -> R:
        """`inner` serves the one kind of request that the platform may make as part of this."""

        def serve(frame: Frame) -> None:
            assert inner
            self.reply(frame.id, partial(inner, wire.decode(frame.body)))

        return self._exchange(op, body, returns, serve)

    def _exchange(
        self, op: str, body: object, returns: type[R], serve: Callable[[Frame], None]
    ) -> R:
        try:
            frame = Inbox(self._peer).exchange(op, body, serve, to=self._request_id)
        except Disconnected:
            self.stop = self.stop or Stop("The connection to the platform was lost.")
            raise self.stop from None
        if frame.op == ERROR:
            raise self._error(frame)
        value: R = messages.decode(frame.body, returns)
        return value

    def _error(self, frame: Frame) -> BaseException:
        failure = msgspec.json.decode(frame.body, type=messages.Failure)
        error: BaseException
        if issubclass(kind := messages.KINDS.get(failure.kind, Exception), Stop):
            error = (Misuse if kind is Misuse else Stop)(failure.described.message)
            self.stop = self.stop or error
        else:
            error = exceptions.rebuild(msgspec.to_builtins(failure.described), "")
        self._raised.append((error, failure.origin))
        return error


def _described(step: Step) -> messages.Step:
    return messages.Step(*(getattr(step, name) for name in messages.Step.__struct_fields__))


def _match_patterns(form: JsonObject | None, answer: Json) -> None:
    """The platform checks all the rest of a form, but runs no team's regular expressions."""
    if form and b'"pattern":' in wire.encode(form):
        from mcpplatform.schemas import validators

        for error in validators.compile_schema(form).iter_errors(answer):
            if error.validator == "pattern":
                field = ".".join(map(str, error.absolute_path))
                raise UnusableAnswer(f"{field}: it must match {error.validator_value}")
