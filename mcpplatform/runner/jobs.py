"""What a runner does for each request of the platform's, and the threads that it does it on."""

import contextvars
import logging
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any, TypeVar

from mcpplatform import threads
from mcpplatform.authoring.errors import Halted
from mcpplatform.backend import Arguments, Matcher
from mcpplatform.functions.backend import FunctionBackend
from mcpplatform.protocol import wire
from mcpplatform.runner import messages
from mcpplatform.runner.connection import OK, Peer
from mcpplatform.runner.host import Host
from mcpplatform.runner.session import RunnerSession, as_json
from mcpplatform.serialization import stored_arguments
from mcpplatform.serialization.results import bounded

R = TypeVar("R")

MAX_MATCHERS = 1024

logger = logging.getLogger("mcpplatform.runner")


class HostThreads(threads.Threads[Callable[[], object]]):
    """Does each job in a context of its own, as one request of the host's."""

    def __init__(self, name: str, size: int, host: Host) -> None:
        super().__init__(name, size)
        self._host = host

    def submit(self, job: Callable[[], R]) -> "Future[R]":
        """`add`, for a job whose outcome is wanted."""
        future: Future[R] = Future()
        super().add(partial(threads.settle, future, partial(self._as_request, job)))
        return future

    def add(self, job: Callable[[], object]) -> None:
        super().add(partial(self._as_request, job))

    def _do(self, job: Callable[[], object]) -> None:
        try:
            contextvars.Context().run(job)
        except BaseException:
            logger.exception("A %s job failed.", self.name)

    def _as_request(self, job: Callable[[], R]) -> R:
        with self._host.request():
            return job()


class Job:
    """One request of the platform's. Each of `OPERATIONS` is a method."""

    def __init__(
        self,
        peer: Peer,
        request_id: int,
        sessions: dict[int, RunnerSession],
        tool: FunctionBackend,
        call: messages.Call,
        host: Host,
    ) -> None:
        self._peer, self._id, self._sessions = peer, request_id, sessions
        self.tool, self._call, self._host = tool, call, host
        self._session = sessions[request_id]

    def run(self, op: str) -> None:
        with self._replying():
            if not self._peer.is_closed:
                self._peer.send(OK, getattr(self, op)(), to=self._id)

    async def arun(self, op: str) -> None:
        tool, session = self.tool, self._session
        with self._replying():
            if self._call.resolved is not None:
                self._arguments()
            async with self._host.arequest():
                work = tool.read(session) if op == "read" else tool.complete(session, session.given)
                result = bounded(await session.interruptible(work), writes=False)
                self._peer.send(OK, result, to=self._id)

    @contextmanager
    def _replying(self) -> Iterator[None]:
        with _span(self.tool.spec.name, self._call.trace):
            try:
                yield
            except BaseException as error:
                self._session.fail(self._id, error)
            finally:
                del self._sessions[self._id]

    def validate(self) -> messages.Validated:
        arguments = self._session.arguments = self.tool.validate(self._call.given)
        return messages.Validated(
            arguments.given,
            arguments.resolved,
            as_json(arguments.secrets),
            arguments.workspaces,
            None if arguments.secrets else self._identity(arguments),
        )

    def identify(self) -> messages.Identity:
        return self._identity(self.tool.validate(self._call.given))

    def read(self) -> object:
        if self._call.resolved is not None:
            self._arguments()
        return bounded(self.tool.read_on_thread(self._session), writes=False)

    def confirmation(self) -> object:
        return self.tool.confirmation(self._arguments(), self._session)

    def approval_message(self) -> object:
        return self.tool.approval_message(self._arguments(), self._session)

    def needs_approval(self) -> object:
        return self.tool.needs_approval(self._arguments(), self._session)

    def misfit(self) -> str:
        return _matcher(self.tool, wire.encode(self._call.conditions)).misfit()

    def matches(self) -> bool:
        return _matcher(self.tool, wire.encode(self._call.conditions)).matches(self._arguments())

    def result_from(self) -> object:
        return self.tool.result_from(self._call.given, self._call.name)

    def invoke(self) -> object:
        tool, session, arguments = self.tool, self._session, self._arguments()
        if tool.spec.is_workflow:
            with self._host.workflow(session):
                return tool.invoke(arguments, session)
        session.begin()
        if tool.spec.atomic:
            return session.invoke_atomically(partial(tool.invoke, arguments, session))
        return tool.invoke(arguments, session)

    def _arguments(self) -> Arguments:
        """Exactly as the platform has them, whichever replica validated them for it."""
        try:
            arguments = stored_arguments.restore(self.tool, self._call.given, self._call.resolved)
        except Halted as halt:
            self._session.stop = halt
            raise
        self._session.arguments = arguments
        return arguments

    def _identity(self, arguments: Arguments) -> messages.Identity:
        fingerprint = self._session.fingerprint
        return messages.Identity(arguments.digests(fingerprint), arguments.key(fingerprint))


OPERATIONS = {
    *("validate", "identify", "read", "invoke", "complete", "result_from"),
    *("confirmation", "approval_message", "needs_approval", "misfit", "matches"),
}


@lru_cache(maxsize=MAX_MATCHERS)
def _matcher(tool: FunctionBackend, conditions: bytes) -> Matcher:
    from mcpplatform.schemas.matchers import LocalMatcher  # Most runners have no policy.

    return LocalMatcher(wire.decode(conditions), tool)


def _span(name: str, parent: dict[str, str] | None) -> AbstractContextManager[Any]:
    """Go on with the platform's trace, in a project that uses OpenTelemetry."""
    if not (parent and "opentelemetry.trace" in sys.modules):
        return nullcontext()
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    context, tracer = TraceContextTextMapPropagator().extract(parent), trace.get_tracer(__name__)
    return tracer.start_as_current_span(f"runner {name}", context, trace.SpanKind.SERVER)
