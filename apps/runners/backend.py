"""A runner's tool as a `Backend`. Each method is a request to one of the runner's replicas."""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from msgspec import Raw, structs

from mcpplatform.apps.catalog import registry
from mcpplatform.apps.concurrency import event_loop, thread_pool
from mcpplatform.apps.runners import manifests
from mcpplatform.apps.runners.calls import RunnerCall
from mcpplatform.apps.runners.checks import checked_result, own_kind
from mcpplatform.apps.runners.pool import Pool
from mcpplatform.apps.telemetry import tracing
from mcpplatform.authoring import ToolError
from mcpplatform.backend import (
    Arguments,
    Backend,
    Digests,
    Fingerprinter,
    Matcher,
    ServedToolset,
    Unavailable,
    Value,
    WorkspaceRef,
)
from mcpplatform.functions import arguments as parsing
from mcpplatform.functions.templates import Template
from mcpplatform.protocol.errors import RefusedState
from mcpplatform.protocol.wire import Json, JsonObject
from mcpplatform.runner import messages
from mcpplatform.sessions import DirectCall, RunSession, Session

R = TypeVar("R")

# How long a request waits for a runner that is away. A run waits in the database instead.
REQUEST_WAIT, RUN_WAIT = 20.0, 0.5
PAUSE, LONG_PAUSE = 0.05, 2.0
PAGE_WAIT = 5.0  # For an answer that a page of the console needs.
# More than one, for a replica that was just leaving. Few, since a call may be what kills them.
ATTEMPTS = 3


class RunnerBackend(Backend):
    is_remote = True

    def __init__(self, pool: Pool, offer: manifests.Offer) -> None:
        self.spec, self._pool = offer.spec, pool
        self.alternatives = [RunnerBackend(pool, each) for each in offer.alternatives]
        self._identity, self._is_exact = messages.identity(offer.tool.spec), offer.tool.is_exact
        self._template = Template(self.spec.uri) if self.spec.is_template else None
        self._output = manifests.output_of(offer.tool) if offer.tool.output_schema else None

    def decode(self, raw: Raw) -> JsonObject:
        return parsing.decode(raw, exact=self._is_exact)

    def validate(self, given: JsonObject) -> Arguments:
        call = messages.Call(self._identity, given)
        return self._arguments(given, self._send("validate", call, messages.Validated))

    async def avalidate(self, given: JsonObject) -> Arguments:
        call = messages.Call(self._identity, given)
        return self._arguments(given, await self._asend("validate", call, messages.Validated))

    def identify(self, given: JsonObject) -> messages.Identity:
        return self._send("identify", messages.Call(self._identity, given), messages.Identity)

    def match(self, uri: str) -> JsonObject | None:
        return self._template.match(uri) if self._template else None

    async def read(self, call: DirectCall) -> JsonObject:
        if call.request_state:
            raise RefusedState(f"{self.spec.name} asks nothing, so no requestState is its own.")
        # A policy has seen the validated arguments, so those are what must be used.
        resolved = call.arguments.resolved.revealed if call.arguments else None
        request = self._call(call, call.given, resolved)
        return self._result(await self._asend("read", request, JsonObject, call))

    def confirmation(self, arguments: Arguments, session: Session) -> str | None:
        return self._with("confirmation", arguments, session, str | None)

    def approval_message(self, arguments: Arguments, session: Session) -> str | None:
        return self._with("approval_message", arguments, session, str | None)

    def needs_approval(self, arguments: Arguments, session: Session) -> bool:
        return self._with("needs_approval", arguments, session, bool)

    def invoke(self, arguments: Arguments, session: RunSession) -> JsonObject:
        return self._result(self._with("invoke", arguments, session, JsonObject))

    def result_from(self, value: Json, name: str) -> JsonObject:
        try:
            call = messages.Call(self._identity, value, name=name)
            return self._result(self._send("result_from", call, JsonObject))
        except Unavailable as away:
            raise ToolError(f"It cannot be checked now. {away}") from None

    def refit(self, result: JsonObject) -> JsonObject:
        return self._output.refitted(result) if self._output else result

    async def complete(self, session: Session, argument: JsonObject) -> JsonObject:
        call = self._call(session, argument, None)
        return await self._asend("complete", call, JsonObject, session)

    def remote_matcher(self, conditions: Sequence[JsonObject]) -> Matcher:
        return RunnerMatcher(self, messages.Call(self._identity, conditions=list(conditions)))

    def _result(self, result: JsonObject) -> JsonObject:
        return self.refit(checked_result(self.spec.method, result))

    def _arguments(self, given: JsonObject, found: messages.Validated) -> Arguments:
        given.clear()
        given.update(found.given)
        runner_id = self._pool.runner.id
        refs = [WorkspaceRef(ref.handle, own_kind(runner_id, ref.kind)) for ref in found.workspaces]
        return RunnerArguments(self, given, found, refs)

    def _call(self, session: Session, given: Json, resolved: Json) -> messages.Call:
        trace = tracing.current() if tracing.tracer else None
        caller = replace(session.caller, teams=dict(session.caller.teams))
        about = session.name, session.id, caller, session.client
        return messages.Call(self._identity, given, resolved, *about, trace, [], session.is_undoing)

    def _with(self, op: str, arguments: Arguments, session: Session, shape: type[R] | Any) -> R:
        call = self._call(session, arguments.given, arguments.resolved.revealed)
        return self._send(op, call, shape, session)

    def _send(
        self, op: str, call: messages.Call, shape: type[R] | Any, session: Session | None = None
    ) -> R:
        away = None
        for attempt in self._attempts(session, RUN_WAIT):
            if attempt is None:
                time.sleep(PAUSE)
                continue
            try:
                return attempt.send(op, call, shape)
            except Unavailable as error:
                # A workflow's own code may be the cause, so each replica that it loses must count.
                is_suspect = error.is_crash and op == "invoke" and self.spec.is_workflow
                if attempt.has_begun or is_suspect:
                    raise
                away = error
        raise away or self._away()

    async def _asend(
        self, op: str, call: messages.Call, shape: type[R] | Any, session: Session | None = None
    ) -> R:
        away = None
        for attempt in self._attempts(session, REQUEST_WAIT):
            if attempt is None:
                await self._pool.wait(LONG_PAUSE)
                continue
            try:
                return await attempt.asend(op, call, shape)
            except Unavailable as error:
                away = error
        raise away or self._away()

    def _attempts(self, session: Session | None, seconds: float) -> Iterator[RunnerCall | None]:
        """None stands for a pause, while no replica is ready."""
        deadline, made = time.monotonic() + seconds, 0
        while made < ATTEMPTS:
            if replica := self._pool.choose(self._identity):
                made += 1
                yield RunnerCall(self._pool, replica, session)
            elif time.monotonic() < deadline:
                yield None
                if not self._pool.has(self._identity):  # A deploy has replaced it.
                    return
            else:
                return

    def _away(self) -> Unavailable:
        return Unavailable(f"The runner {self._pool.runner} is away.")


class RunnerMatcher(Matcher):
    """Asks the runner, since only it can read a value through the author's types and validators."""

    def __init__(self, tool: RunnerBackend, call: messages.Call) -> None:
        # A strong reference would keep every past version of the tool in the policies' cache.
        self._tool: RunnerBackend = weakref.proxy(tool)
        self._call = call
        self._misfit = self._asked = ""

    def misfit(self) -> str:
        tool = self._tool
        if not (replica := tool._pool.choose(tool._identity)):
            raise tool._away()
        if replica.name != self._asked:  # A deploy may change a validator and nothing else.
            asking: Awaitable[str] = tool._asend("misfit", self._call, str)
            try:
                self._misfit = event_loop.submit(asyncio.wait_for(asking, PAGE_WAIT)).result()
            except Exception:
                raise Unavailable(f"The runner {tool._pool.runner} gave no answer.") from None
            self._asked = replica.name
        return self._misfit

    def matches(self, arguments: Arguments) -> bool:
        try:
            return self._tool._send("matches", self._about(arguments), bool)
        except Exception:
            return True

    async def amatches(self, arguments: Arguments) -> bool:
        try:
            return await self._tool._asend("matches", self._about(arguments), bool)
        except Exception:
            return True

    def _about(self, arguments: Arguments) -> messages.Call:
        resolved = arguments.resolved.revealed
        return structs.replace(self._call, given=arguments.given, resolved=resolved)


class RunnerArguments(Arguments):
    """Its `values` are JSON, by their names on the wire."""

    def __init__(
        self,
        tool: RunnerBackend,
        given: JsonObject,
        found: messages.Validated,
        workspaces: list[WorkspaceRef],
    ) -> None:
        self.given, self.values = given, found.resolved.revealed
        self._tool, self._found, self._workspaces = tool, found, workspaces

    @property
    def resolved(self) -> Value:
        return self._found.resolved

    @property
    def secrets(self) -> list[object]:
        return self._found.secrets

    @property
    def workspaces(self) -> list[WorkspaceRef]:
        return self._workspaces

    def digests(self, fingerprint: Fingerprinter) -> Digests:
        return self._identity().digests

    def key(self, fingerprint: Fingerprinter) -> tuple[str, str] | None:
        return self._identity().key

    def _identity(self) -> messages.Identity:
        self._found.identity = self._found.identity or self._tool.identify(self.given)
        return self._found.identity


def toolsets_of(
    pool: Pool, served: list[tuple[str, list[messages.Toolset]]]
) -> list[ServedToolset]:
    runner, toolsets = pool.runner, {}
    for each in (toolset for _, manifest in served for toolset in manifest):
        thread_pool.of_toolset(each.name).runs_tools = each.name in registry.current().hosted
        toolsets[each.name] = ServedToolset(
            each.name,
            runner.team,
            each.prefix,
            f"the runner {runner.name}",
            workspace_models={
                name: f"{runner.id} {model}" for name, model in each.workspace_models.items()
            },
            workspace_makers=each.workspace_makers,
            profile=each.profile,
        )
    pool.serve(offers := manifests.merge(served))
    for offer in offers:
        toolset = toolsets[offer.spec.toolset]
        (toolset.tools if offer.is_listed else toolset.earlier).append(RunnerBackend(pool, offer))
    return list(toolsets.values())
