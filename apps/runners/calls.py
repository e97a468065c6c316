"""One request to a runner, and what the runner may ask of the platform as part of it.

It is given the session of that call and nothing else, so it can reach no other.
"""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from mcpplatform import affinity
from mcpplatform.apps.database import connections, encryption
from mcpplatform.apps.runners.checks import (
    RunnerError,
    checked_question,
    checked_result,
    checked_step,
    decode,
    own_kind,
    without_patterns,
)
from mcpplatform.apps.runners.manifests import LONGEST_TIME
from mcpplatform.apps.runners.pool import Pool, Replica
from mcpplatform.apps.runs import faults
from mcpplatform.apps.upstreams import validation
from mcpplatform.authoring import Completion, Decision, LlmError, ToolError
from mcpplatform.authoring.errors import ErrorResult, Halted, Misuse, Stop
from mcpplatform.backend import Draft, Unavailable, Value, WorkspaceKind, WorkspaceRef
from mcpplatform.protocol import versions, wire
from mcpplatform.protocol.errors import ProtocolError
from mcpplatform.protocol.requests import LogLevel
from mcpplatform.protocol.wire import Json, JsonObject
from mcpplatform.runner import messages
from mcpplatform.runner.connection import ERROR, OK, TICK, Disconnected, Frame, Inbox
from mcpplatform.schemas.shapes import Shape
from mcpplatform.serialization import exceptions
from mcpplatform.sessions import EventWait, Parallel, RunSession, Session, StepOutcome

R = TypeVar("R")

# A failure is searched for each secret, perhaps on the event loop.
MAX_SECRETS, MAX_SECRET_BYTES, MAX_FAILURE_BYTES = 1000, 1 << 20, 1 << 20
# Seconds. A call may take as long as it likes, but not while it holds locks or has no run.
LOCK_TIMEOUT, SHORT_REQUEST_TIMEOUT = 60.0, 30.0
# Seconds for which a step's outcome waits to share a commit with the next step or the run's end.
# A workflow that crashes meanwhile cannot lose it, since its code is in another process.
SAVE_WITHIN = 0.02
MAX_FAILURES_KEPT = 1000
MAX_MODEL_CALLS = 256  # At once, in one call.

_Seconds = Annotated[float, Meta(ge=-LONGEST_TIME, le=LONGEST_TIME)]


class RunnerCall:
    def __init__(self, pool: Pool, replica: Replica, session: Session | None) -> None:
        self._runner, self._replica, self._peer = pool.runner, replica, replica.peer
        self._maybe_session = session
        self.has_begun = False  # After that, the request cannot simply be made again.
        self._may_have_run = False
        self._raised: dict[int, BaseException] = {}
        self._failures = self._secret_bytes = 0
        self._secrets: set[bytes] = set()
        self._deadline = math.inf if session else time.monotonic() + SHORT_REQUEST_TIMEOUT
        self._edits: list[tuple[AbstractContextManager[Draft], Draft]] = []
        self._model_calls: dict[int, Future[Completion]] = {}
        self._told = (False, False)
        self._is_invocation = False
        self._save_by: float | None = None

    def send(self, op: str, call: messages.Call, shape: type[R] | Any) -> R:
        """It blocks, and this thread serves what the runner asks meanwhile."""
        self._inbox, self._is_invocation = Inbox(self._peer), op == "invoke"
        try:
            value: R = affinity.stay(self._exchange, op, call, shape)
            return value
        except BaseException:
            self._save_step()
            raise
        finally:
            self._drop_model_calls()

    async def asend(self, op: str, call: messages.Call, shape: type[R] | Any) -> R:
        try:
            frame = await self._peer.exchange(op, call, self._serve_from_loop)
        except Disconnected:
            raise self._lost() from None
        finally:
            self._drop_model_calls()
        return self._value(frame, shape)

    def _exchange(self, op: str, body: object, shape: type[R] | Any, to: int = 0) -> R:
        depth = len(self._edits)
        try:
            frame = self._inbox.exchange(op, body, self._serve, to=to, tick=self._tick)
        except Disconnected:
            raise self._lost() from None
        finally:
            while len(self._edits) > depth:
                self._end_edit(0, None)
        return self._value(frame, shape)

    def _lost(self, how: str = "") -> Unavailable:
        message = f"The runner {self._runner} {how or 'went away'}."
        lost = Unavailable(message, was_sent=True, may_have_run=self._may_have_run)
        lost.is_crash = not (how or self._replica.is_draining)
        return lost

    def _save_step(self) -> None:
        if self._save_by is not None:
            self._save_by = None
            self._run.save_steps()

    def _tick(self) -> float:
        """End an overdue request, pass on a cancel, save a step, and say when to look again."""
        if time.monotonic() > self._deadline:
            self._deadline = math.inf
            raise self._lost("did not answer in time")
        if session := self._maybe_session:
            limit = min(self._deadline, time.monotonic() + LOCK_TIMEOUT)
            self._deadline = limit if connections.in_transaction() else math.inf
            state = session.should_stop, session.is_interrupted
            if state[0] and state != self._told:
                self._told = state
                self._peer.send("cancel", (self._inbox.first_id, state[1]))
        if self._save_by is not None and (left := self._save_by - time.monotonic()) > 0:
            return left
        self._save_step()
        return TICK

    def _drop_model_calls(self) -> None:
        for future in list(self._model_calls.values()):
            future.cancel()

    # Failures, in both directions.

    def _value(self, frame: Frame, shape: type[R] | Any) -> R:
        if frame.op == OK:
            value: R = decode(frame.body, shape)
            return value
        if len(frame.body) > MAX_FAILURE_BYTES:
            raise RunnerError(f"The runner sent an error of {len(frame.body):,} bytes.")
        failure: messages.Failure = decode(frame.body, messages.Failure)
        known = None if failure.origin is None else self._raised.get(failure.origin)
        error = known or self._rebuilt(failure)
        if isinstance(error, Misuse) and isinstance(failure.detail, str):
            error.reported_place = failure.detail
        raise error

    def _rebuilt(self, failure: messages.Failure) -> BaseException:
        """Only of the platform's own classes. A workflow gets its own back, from the journal."""
        kind, message = messages.KINDS.get(failure.kind), failure.described.message
        session = self._maybe_session
        error: BaseException
        if kind is Unavailable:
            return self._lost(f"cannot take the call. {message.rstrip('.'):.200}")
        if kind is Misuse and isinstance(session, RunSession):
            return session.refuse(message)
        if kind is Halted and isinstance(session, RunSession):
            return Halted(message)
        if kind is ErrorResult and isinstance(failure.detail, dict):
            error = ErrorResult(checked_result(versions.CALL_TOOL, failure.detail))
        elif kind is ProtocolError:
            said: validation.Error = decode(
                msgspec.Raw(wire.encode(failure.detail)), validation.Error
            )
            error = ProtocolError(said.message, code=said.code, data=said.data)
        elif kind and issubclass(kind, Exception) and kind is not ErrorResult:
            error = kind(message)
        elif kind is asyncio.CancelledError and session and session.should_stop:
            error = asyncio.CancelledError()
        else:
            error = RunnerError(message)
            error.add_note(f"In the runner {self._runner}:\n{failure.traceback}")
        if failure.described.fault:
            vars(error)[exceptions.FAULT_MARK] = failure.described.fault
        if session and session.spec.is_workflow:
            vars(error)[exceptions.DESCRIBED] = msgspec.to_builtins(failure.described)
        return error

    def _fail(self, request_id: int, error: BaseException) -> None:
        self._failures += 1
        self._raised[self._failures] = error
        self._raised.pop(self._failures - MAX_FAILURES_KEPT, None)
        shown = error
        if not isinstance(error, Exception | Misuse):
            shown = Stop("The platform has stopped the run, for now or for good.")
        elif not isinstance(
            error, ToolError | ProtocolError | LlmError | Misuse | RuntimeError | RunnerError
        ):
            shown = RuntimeError(f"The platform failed with {type(error).__name__}.")
        failure = messages.failure_of(shown)
        failure.origin = self._failures
        self._peer.send(ERROR, failure, to=request_id)

    # What the runner may ask.

    def _serve_from_loop(self, frame: Frame) -> None:
        if frame.op in ("progress", "log", "hide", "saw_cancel", "llm", "drop_llm"):
            self._serve(frame)
            return
        try:
            self._session.in_thread(self._serve, frame)
        except (ProtocolError, RunnerError) as error:
            self._fail(frame.id, error)

    def _serve(self, frame: Frame) -> None:
        try:
            if frame.op not in _SERVED:
                raise RunnerError(f"Upgrade the platform, which has no {frame.op[:50]!r}.")
            handler, shape = _SERVED[frame.op]
            if frame.op != "step":
                self._save_step()
            value = handler(self, frame.id, decode(frame.body, shape))
            if frame.id and frame.op != "llm":
                self._peer.send(OK, value, to=frame.id)
        except BaseException as error:
            if frame.id:
                self._fail(frame.id, error)

    @property
    def _session(self) -> Session:
        if self._maybe_session is None:
            raise RunnerError("That cannot be asked outside a call.")
        return self._maybe_session

    @property
    def _run(self) -> RunSession:
        """Not for a gate's `when=` or message, which come before the run is approved."""
        if not (self._is_invocation and isinstance(session := self._session, RunSession)):
            raise RunnerError("That can be asked only by the body of a run's tool.")
        return session

    @property
    def _flow(self) -> RunSession:
        """The session, for a workflow's next step or wait."""
        run = self._run
        if self._replica.is_draining and not run.busy_with:
            raise Unavailable(f"The runner {self._runner} is restarting.")
        self.has_begun = True
        return run

    def _begin(self, _: int, __: None) -> None:
        if self._run.timed_out:
            raise Halted("It timed out before it began.")
        self.has_begun = self._may_have_run = True

    def _step(self, request_id: int, step: messages.Step) -> StepOutcome:
        checked = checked_step(step, partial(self._work, request_id, None))
        checked.is_saved_later = True
        try:
            return self._flow.step(checked)
        finally:
            self._may_have_run = False
            self._save_by = self._save_by or time.monotonic() + SAVE_WITHIN

    def _work(self, request_id: int, index: int | None) -> Value:
        self._may_have_run = True
        self._save_by = None  # The step before has been committed with this one's intent.
        value: Value = self._exchange("work", index, Value, request_id)
        if stop := self._run.stop:
            raise stop
        return value

    def _parallel(self, request_id: int, terms: messages.Parallel) -> None:
        def work(index: int) -> Value:
            """On a thread of its own."""
            if self._replica.is_draining or self._peer.is_closed:
                raise Unavailable(f"The runner {self._runner} is restarting.")
            try:
                frame = Inbox(self._peer).exchange(
                    "work", index, self._refuse, to=request_id, tick=self._tick
                )
            except Disconnected:
                self._may_have_run = True
                raise self._lost() from None
            value: Value = self._value(frame, Value)
            return value

        flow = self._flow
        steps = [checked_step(each, partial(work, i)) for i, each in enumerate(terms.steps)]
        if any(step.kind not in ("step", "idempotent_step") for step in steps):
            raise RunnerError("Such a step cannot run beside others.")
        schemas = list(map(without_patterns, terms.schemas))
        self._inbox.divert = self._serve_from_loop
        try:
            group = Parallel(terms.name, steps, schemas, terms.concurrency, terms.keep_going)
            outcomes = flow.parallel(group)
        finally:
            self._inbox.divert, self._may_have_run = None, False
        for outcome in outcomes:
            self._peer.send("outcome", outcome, to=request_id)

    def _refuse(self, frame: Frame) -> None:
        raise RunnerError(f"The runner sent {frame.op[:50]!r} out of turn.")

    def _on_failure(self, _: int, step: messages.Step) -> None:
        # Not `_flow`: a runner that is restarting must still register it.
        self.has_begun = True
        self._run.on_failure(checked_step(step, int))

    def _undo(self, request_id: int, steps: list[messages.Step]) -> None:
        works = (partial(self._work, request_id, index) for index in range(len(steps)))
        self._flow.undo(list(map(checked_step, steps, works)))

    def _ask(self, request_id: int, asked: dict[str, messages.Question]) -> dict[str, Json]:
        def check(name: str, answer: Json) -> JsonObject:
            return self._exchange("check", (name, answer), JsonObject, request_id)

        return self._flow.ask({name: checked_question(each) for name, each in asked.items()}, check)

    def _approval(self, _: int, terms: tuple[Any, str, Any, float, Any]) -> Decision:
        return self._flow.approval(*terms)

    def _event(self, request_id: int, terms: tuple[Any, Shape | None, str | None, float]) -> Value:
        def check(body: Json) -> Value:
            value: Value = self._exchange("check", body, Value, request_id)
            return value

        return self._flow.event(EventWait(*terms), check)

    def _hide(self, _: int, secrets: list[Json]) -> None:
        for secret in secrets:
            if (text := wire.encode(secret)) not in self._secrets:
                self._secret_bytes += len(text)
                if len(self._secrets) < MAX_SECRETS and self._secret_bytes < MAX_SECRET_BYTES:
                    self._secrets.add(text)
                    self._session.hide([secret])

    def _fingerprint(self, _: int, secret: Json) -> str:
        return (self._maybe_session or encryption).fingerprint(secret)

    def _encrypt(self, _: int, value: Json) -> str:
        return encryption.encrypt(["receipt", self._run.id, value])

    def _decrypt(self, _: int, token: str) -> Json:
        match encryption.decrypt(token):
            case ["receipt", run_id, value] if run_id == self._run.id:
                return value
        raise RunnerError("That is not a receipt of this run.")

    def _fault(self, _: int, message: str) -> None:
        run = self._run
        faults.report(RunnerError(message), run.name, team=run.spec.team, run_id=run.id)

    def _llm(self, request_id: int, request: JsonObject) -> None:
        def reply(future: "Future[Completion]") -> None:
            del self._model_calls[request_id]
            if future.cancelled():
                self._fail(request_id, LlmError("The model call was dropped."))
            elif error := future.exception():
                self._fail(request_id, error)
            else:
                self._peer.send(OK, future.result(), to=request_id)

        if len(self._model_calls) >= MAX_MODEL_CALLS or request_id in self._model_calls:
            raise LlmError(f"A call can ask the model {MAX_MODEL_CALLS} things at once.")
        self._model_calls[request_id] = future = self._session.ask_llm(request)
        future.add_done_callback(reply)

    def _drop_llm(self, _: int, request_id: int) -> None:
        self._model_calls[request_id].cancel()

    def _create_workspace(self, _: int, body: tuple[WorkspaceKind, Value, str | None, str]) -> str:
        return self._session.create_workspace(own_kind(self._runner.id, body[0]), *body[1:])

    def _begin_edit(self, _: int, ref: WorkspaceRef) -> Value:
        editing = self._session.edit_workspace(self._own(ref))
        self._edits.append((editing, draft := editing.__enter__()))
        return draft.state

    def _end_edit(self, _: int, changed: Value | None) -> None:
        editing, draft = self._edits.pop()
        if changed is None:
            with suppress(RunnerError):
                editing.__exit__(RunnerError, RunnerError(), None)
        else:
            draft.changed = changed
            editing.__exit__(None, None, None)

    def _own(self, ref: WorkspaceRef) -> WorkspaceRef:
        return WorkspaceRef(ref.handle, own_kind(self._runner.id, ref.kind))


# Each with the type of its body.
_SERVED: dict[str, tuple[Callable[[RunnerCall, int, Any], object], Any]] = {
    "begin": (RunnerCall._begin, None),
    "step": (RunnerCall._step, messages.Step),
    "parallel": (RunnerCall._parallel, messages.Parallel),
    "on_failure": (RunnerCall._on_failure, messages.Step),
    "undo": (RunnerCall._undo, list[messages.Step]),
    "call": (lambda call, _, body: call._flow.call(*body), tuple[Any, str, Value]),
    "commit": (lambda call, *_: call._run.allow_commit(), None),
    "ask": (RunnerCall._ask, dict[str, messages.Question]),
    "approval": (RunnerCall._approval, tuple[Any, str, Any, _Seconds, Any]),
    "sleep": (lambda call, _, body: call._flow.sleep(*body), tuple[Any, _Seconds]),
    "event_url": (lambda call, _, body: call._run.event_url(*body), tuple[Any, Shape | None]),
    "event": (RunnerCall._event, tuple[Any, Shape | None, str | None, _Seconds]),
    "detach": (lambda call, *_: call._flow.detach(), None),
    "progress": (
        lambda call, _, body: call._session.progress(*body),
        tuple[int | float, int | float | None, str | None],
    ),
    "log": (lambda call, _, body: call._session.log(*body), tuple[Any, LogLevel]),
    "saw_cancel": (lambda call, *_: call._session.cancelled, None),
    "hide": (RunnerCall._hide, list[Any]),
    "encrypt": (RunnerCall._encrypt, Any),
    "decrypt": (RunnerCall._decrypt, str),
    "fault": (RunnerCall._fault, str),
    "fingerprint": (RunnerCall._fingerprint, Any),
    "llm": (RunnerCall._llm, JsonObject),
    "drop_llm": (RunnerCall._drop_llm, int),
    "read_workspace": (
        lambda call, _, ref: call._session.read_workspace(call._own(ref)),
        WorkspaceRef,
    ),
    "create_workspace": (
        RunnerCall._create_workspace,
        tuple[WorkspaceKind, Value, str | None, str],
    ),
    "begin_edit": (RunnerCall._begin_edit, WorkspaceRef),
    "end_edit": (RunnerCall._end_edit, Value | None),
    "close_workspace": (
        lambda call, _, ref: call._session.close_workspace(call._own(ref)),
        WorkspaceRef,
    ),
}
