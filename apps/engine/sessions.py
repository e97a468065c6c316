"""What the platform does for a backend in any call, and the session of a call with no run."""

import threading
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Set
from concurrent.futures import Future
from typing import Any, TypeVar

from mcpplatform.apps.catalog.sensitive import paths_of
from mcpplatform.apps.concurrency import event_loop, thread_pool
from mcpplatform.apps.database import encryption, randomness
from mcpplatform.apps.llm import gateway
from mcpplatform.apps.runs.models import Run
from mcpplatform.apps.runs.states import KeySource
from mcpplatform.apps.telemetry import tracing
from mcpplatform.apps.workspaces.store import Store
from mcpplatform.authoring import Caller, Client, Completion
from mcpplatform.backend import Arguments, Backend, ToolSpec, Value, WorkspaceRef
from mcpplatform.lazy import cached_property
from mcpplatform.protocol import sizes
from mcpplatform.protocol.requests import LogLevel
from mcpplatform.protocol.wire import Json, JsonObject
from mcpplatform.serialization.sensitive import SensitiveValues, mask
from mcpplatform.sessions import DirectCall, Session

R = TypeVar("R")

# For the watchdog: by thread, the read that it is doing and when that began.
on_threads: dict[int, tuple[ToolSpec, float]] = {}


class Channel:
    """The way back to the request that waits for a call. This one leads nowhere."""

    gone = False
    trace: tracing.Carrier | None = None  # The span of the request.
    signals: Set[str] = frozenset()  # To be counted with the request.
    pauses_run = True  # Whether a run that has not begun to write waits once this is gone.
    progressed_at = 0.0  # When progress last went out, by `time.monotonic`.
    run_id = ""  # Of the run that the request started, joined or answered.
    weight = 0  # The memory that serving the request may take.
    is_poll = False  # Whether the request only asks after another call's run.

    def arrived_at(self) -> float:
        """When the request reached this host, by `time.monotonic`."""
        return time.monotonic()

    def has_hung_up(self) -> bool:
        return self.gone

    def deliver(self, run: Run) -> None:
        """The reply is about to tell how `run` stands."""

    def progress(self, progress: float, total: float | None, message: str | None) -> None:
        """Report progress to the caller. May be called from any thread."""

    def log(self, data: Json, level: LogLevel, source: str) -> None:
        """Send the caller a log message. May be called from any thread."""


NOBODY = Channel()


class PlatformSession(Session):
    tool: Backend
    channel: Channel
    arguments: Arguments | None = None

    @cached_property
    def store(self) -> Store:
        return Store(self.caller, self.spec.toolset, self.spec.team)

    @cached_property
    def _hidden(self) -> list[object]:
        return []

    @property
    def hidden(self) -> list[object]:
        """The secrets that the call has handled, to be kept out of every message."""
        secrets = self.arguments.secrets if self.arguments else ()
        return [*secrets, *self._hidden, *filter(None, [self.sensitive_values])]

    @property
    @abstractmethod
    def sensitive_values(self) -> SensitiveValues | None: ...

    def hide(self, secrets: list[object]) -> None:
        self._hidden += secrets

    def fingerprint(self, secret: Json) -> str:
        return encryption.fingerprint(secret)

    def progress(self, progress: float, total: float | None, message: str | None) -> None:
        message = message and sizes.shortened(message, sizes.MAX_PROGRESS_LENGTH)
        self.channel.progress(progress, total, message)

    def log(self, data: Json, level: LogLevel) -> None:
        self.channel.log(sizes.log_data(data), level, self.spec.name)

    def ask_llm(self, request: JsonObject) -> "Future[Completion]":
        return gateway.start(request, self.spec, self.caller)

    def read_workspace(self, ref: WorkspaceRef) -> Value:
        return self.store.read(ref)

    def in_thread(self, function: Callable[..., R], *args: Any) -> Awaitable[R]:
        pool = thread_pool.of_toolset(self.spec.toolset)
        return pool.run(self._on_thread, function, args)

    def _on_thread(self, function: Callable[..., R], args: tuple[Any, ...]) -> R:
        on_threads[thread_id := threading.get_ident()] = self.spec, time.monotonic()
        try:
            if not self.channel.trace:
                return function(*args)
            # A thread starts with no span in progress.
            with tracing.span(f"execute {self.spec.name}", {}, self.channel.trace):
                return function(*args)
        finally:
            del on_threads[thread_id]

    def on_loop(self, function: Callable[[], Awaitable[R]]) -> R:
        return event_loop.wait_for(function)


class Call(PlatformSession, DirectCall):
    """One request to call something. It can read workspaces, and change nothing."""

    request_state: str | None = None
    responses: JsonObject | None = None
    keys: dict[KeySource, str] = {}

    def __init__(
        self,
        tool: Backend,
        name: str,
        caller: Caller,
        client: Client,
        channel: Channel,
        given: JsonObject,
    ) -> None:
        self.tool, self.spec, self.name = tool, tool.spec, name
        self.caller, self.client, self.channel = caller, client, channel
        self.given = given

    @cached_property
    def id(self) -> str:
        return f"call_{randomness.hex_digits(32)}"

    @property
    def sensitive_values(self) -> SensitiveValues | None:
        return mask(self.given, paths_of(self.spec))[1]

    @property
    def cancelled(self) -> bool:
        return self.channel.gone or self.timed_out
