"""Calling a tool, getting a prompt, reading a resource, and completing an argument."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from django.conf import settings

from mcpplatform import time_slices
from mcpplatform.apps.access import scopes
from mcpplatform.apps.approvals import policy_cache
from mcpplatform.apps.catalog import registry, switches
from mcpplatform.apps.concurrency import event_loop, thread_pool
from mcpplatform.apps.concurrency.hedge import Hedge
from mcpplatform.apps.database import connections
from mcpplatform.apps.endpoint import repeats, resource_cache, run_results
from mcpplatform.apps.endpoint.exchange import Exchange
from mcpplatform.apps.endpoint.listings import cache_hints
from mcpplatform.apps.endpoint.run_requests import RunRequest
from mcpplatform.apps.engine import outcomes, watchdog
from mcpplatform.apps.engine.sessions import Call
from mcpplatform.apps.limits import memory
from mcpplatform.apps.runs import questions
from mcpplatform.apps.runs.models import IdempotencyKey
from mcpplatform.apps.runs.states import KeySource
from mcpplatform.apps.traffic.models import Outcome
from mcpplatform.apps.traffic.signals import Health
from mcpplatform.authoring import Caller, ToolError
from mcpplatform.authoring.errors import InvalidArguments
from mcpplatform.backend import Arguments, Backend, Digests, NeedsRun, ToolSpec, Unavailable
from mcpplatform.protocol import headers, replies, ui, versions
from mcpplatform.protocol.errors import ProtocolError, malformed, quote, unavailable
from mcpplatform.protocol.requests import Request
from mcpplatform.protocol.wire import JsonObject
from mcpplatform.serialization.results import bounded

R = TypeVar("R")

MAX_KEY = 255
# A backend learns that it is replaced just before the catalog does.
REMOUNT_PAUSE = 0.2
# Seconds. With the hold of a repeat, it stays under 4.
SLOW_VALIDATION = 0.25
# Seconds more, since looking for a large call among the earlier ones is slow too.
VALIDATION_A_BYTE = 1e-6


def find_tool(exchange: Exchange, caller: Caller, name: str) -> Backend | None:
    """By its name or else, where a proxied page may be calling, by the name that it knows."""
    catalog, viewer = registry.current(), exchange.selection.narrow(caller)
    tool = catalog.find(versions.CALL_TOOL, name, viewer)
    if tool is None and (exchange.selection.sole or ui.is_declared(exchange.client.capabilities)):
        return catalog.find_alias(name, viewer)
    return tool


async def call_tool(exchange: Exchange, caller: Caller, request: Request) -> JsonObject:
    name = request.params.name or ""
    tool = find_tool(exchange, caller, name)
    if tool is None:
        exchange.refusal = Outcome.UNKNOWN
        raise ProtocolError(f"Unknown tool {quote(name)}.")
    name = tool.spec.name
    if not switches.cache.is_loaded:
        await thread_pool.query(switches.cache.refresh)
    if notice := (name in switches.cache.value and switches.notice(name)) or tool.spec.notice:
        exchange.refusal = Outcome.REFUSED
        return replies.tool_error(f"{notice} This request started nothing.")
    try:
        if exchange.weight < memory.LARGE:
            given = tool.decode(request.params.arguments)
        else:
            given = await _on_thread(exchange, tool, tool.decode, request.params.arguments)
        return await _serve(Call(tool, name, caller, request.client, exchange, given), request)
    except ToolError as error:
        is_invalid = isinstance(error, InvalidArguments)
        exchange.refusal = Outcome.INVALID_ARGUMENTS if is_invalid else Outcome.REFUSED
        return replies.tool_error(str(error))


async def get_prompt(exchange: Exchange, caller: Caller, request: Request) -> JsonObject:
    name = request.params.name or ""
    tool = registry.current().find(request.method, name, exchange.selection.narrow(caller))
    if tool is None:
        exchange.refusal = Outcome.UNKNOWN
        raise ProtocolError(f"Unknown prompt {quote(name)}.")
    try:
        fields = tool.spec.input_schema["properties"]
        given = {
            key: value
            for key, value in tool.decode(request.params.arguments).items()
            # A person fills in a prompt's arguments, as a form.
            if value != "" or not questions.is_left_out(value, fields.get(key))
        }
        return await _serve(Call(tool, name, caller, request.client, exchange, given), request)
    except InvalidArguments as error:
        exchange.refusal = Outcome.INVALID_ARGUMENTS
        raise ProtocolError(str(error)) from None


async def read_resource(exchange: Exchange, caller: Caller, request: Request) -> JsonObject:
    uri = request.params.uri or ""
    catalog, viewer = registry.current(), exchange.selection.narrow(caller)
    found = catalog.resolve(request.method, uri, viewer)
    # A proxied page knows only its own server's URIs.
    sole = None if found else catalog.toolsets.get(exchange.selection.sole)
    if sole and sole.uri_prefix:
        uri = sole.uri_prefix + uri
        found = catalog.resolve(request.method, uri, viewer)
    if found is None:
        exchange.refusal = Outcome.UNKNOWN
        raise ProtocolError(f"Resource not found: {quote(uri)}.", data={"uri": uri})
    tool, given = found
    try:
        result = await _serve(Call(tool, uri, caller, request.client, exchange, given), request)
    except InvalidArguments as error:
        exchange.refusal = Outcome.INVALID_ARGUMENTS
        raise ProtocolError(str(error), data={"uri": uri}) from None
    return cache_hints(timedelta()) | result if "contents" in result else result


async def complete(exchange: Exchange, caller: Caller, request: Request) -> JsonObject:
    ref, argument, context = request.params.ref, request.params.argument, request.params.context
    if ref is None or argument is None:
        raise malformed("completion/complete needs params.ref and params.argument.")
    is_prompt, catalog = ref.type == "ref/prompt", registry.current()
    method, name = (
        (versions.GET_PROMPT, ref.name) if is_prompt else (versions.READ_RESOURCE, ref.uri)
    )
    viewer = exchange.selection.narrow(caller)
    # One backend may stand for many templates.
    tool = (
        catalog.find(method, name, viewer) or (catalog.resolve(method, name, viewer) or [None])[0]
    )
    if tool is None:
        raise ProtocolError(f"Unknown {'prompt' if is_prompt else 'resource'} {quote(name)}.")
    scopes.require(caller, tool.spec.toolset, writes=False)
    exchange.enter_toolset(tool.spec.toolset)
    asked: JsonObject = {"argument": {"name": argument.name, "value": argument.value}}
    if context and context.arguments:
        asked["context"] = {"arguments": context.arguments}
    event_loop.toolset_threads.set(event_loop.of_toolset(tool.spec.toolset))
    try:
        call = Call(tool, name, caller, request.client, exchange, {})
        return {"completion": await tool.complete(call, asked)}
    except ToolError as error:
        raise ProtocolError(str(error)) from None
    except Unavailable as away:
        raise unavailable(str(away)) from None


async def validate(exchange: Exchange, tool: Backend, given: JsonObject) -> Arguments:
    try:
        if exchange.weight >= memory.LARGE and not tool.is_remote:
            return await _on_thread(exchange, tool, tool.validate, given)
        return await tool.avalidate(given)
    finally:
        # After validation has opened any strings of JSON, and ahead of its own complaints.
        _check_headers(exchange, tool, given)


def _on_thread(
    exchange: Exchange, tool: Backend, function: Callable[[Any], R], arguments: Any
) -> Awaitable[R]:
    """For work on large arguments, which would hold the event loop."""
    pool = thread_pool.of_toolset(tool.spec.toolset)
    objects = exchange.weight // memory.OBJECT_WEIGHT
    return pool.run(time_slices.run, objects, function, arguments)


def _check_headers(exchange: Exchange, tool: Backend, given: JsonObject) -> None:
    if mirrored := tool.spec.headers:
        # A client cannot know what a tool that it calls through another wants mirrored.
        required = not (exchange.is_old or exchange.wrapper)
        headers.check_arguments(exchange.headers, mirrored, given, required=required)


async def _serve(call: Call, request: Request) -> JsonObject:
    try:
        return await _answer(call, request)
    except InvalidArguments:
        # Told to mend its arguments, a model would make a second call of what is one.
        if call.spec.version and (result := await _as_other_version(call, request)):
            return result
        raise
    except Unavailable as away:
        await asyncio.sleep(REMOUNT_PAUSE)
        found = registry.current().resolve(call.spec.method, call.name, call.caller)
        if found and found[0].spec != call.spec:  # A deploy has replaced it meanwhile.
            call = Call(found[0], call.name, call.caller, call.client, call.channel, call.given)
            return await _serve(call, request)
        message = (
            f"{away} This request started nothing, but if you have made this call before, that one "
            "may still go on. Send the very same call again in a minute."
        )
        if call.request_state:
            message = f"{away} The call may go on when it is back. Send the very same call again."
        if call.spec.is_tool:
            assert isinstance(call.channel, Exchange)
            call.channel.refusal = Outcome.UNAVAILABLE
            return replies.tool_error(message)
        raise unavailable(message) from None


async def _answer(call: Call, request: Request) -> JsonObject:
    """Answer with no run if the tool allows it and no policy stops the call, or else as a run."""
    tool, spec, params, exchange = call.tool, call.spec, request.params, call.channel
    assert isinstance(exchange, Exchange)
    exchange.spec = spec
    call.request_state, call.responses = params.request_state or None, params.input_responses
    if not spec.is_public:
        if exchange.wrapper or scopes.EVERYTHING not in call.caller.scopes:
            _require_allowed(exchange, call.caller, spec)
        # An old client's later round has its place already.
        if not (exchange.toolset or (exchange.is_old and call.request_state)):
            exchange.enter_toolset(spec.toolset)
    is_revised = spec.version and _reads_arguments_anew(spec)
    if is_revised and (result := await _as_other_version(call, request)):
        return result
    # An answer is taken even while the backend is away: an old client's is recorded already.
    is_answer = call.request_state and tool.is_remote
    if is_answer and (digests := await thread_pool.query(run_results.known_digests, call)):
        _check_headers(exchange, tool, call.given)
        return await RunRequest(call, digests).call()
    if spec.direct and policy_cache.is_stale():
        await thread_pool.query(policy_cache.load_if_stale)
    is_large = exchange.weight >= memory.LARGE and not tool.is_remote
    if not spec.direct or spec.headers or is_large or policy_cache.guards(tool):
        if not (tool.is_remote and spec.is_tool) or call.request_state:
            call.arguments = await validate(exchange, tool, call.given)
        elif key := await _validate_or_join(call, exchange, request):
            return await RunRequest(call, Digests(key.run.digest, key.run.digest)).repeat(key)
    if spec.direct and not (call.arguments and await _is_stopped(exchange, tool, call.arguments)):
        try:
            return await (resource_cache.read(call, _read) if spec.cache else _read(call))
        except NeedsRun:
            pass
    call.keys = _idempotency_keys(exchange, request)
    call.arguments = call.arguments or await tool.avalidate(call.given)
    return await RunRequest(call, call.arguments).call()


async def _is_stopped(exchange: Exchange, tool: Backend, arguments: Arguments) -> bool:
    if exchange.weight >= memory.LARGE and not tool.is_remote and policy_cache.guards(tool):
        return bool(
            await _on_thread(exchange, tool, partial(policy_cache.binding, tool), arguments)
        )
    return await policy_cache.stops(tool, arguments)


def _reads_arguments_anew(spec: ToolSpec) -> bool:
    """Whether a run of an earlier version may hold the same call under another digest."""
    earlier = registry.current().earlier_than(spec)
    return bool(earlier) and any(
        each.spec.fingerprint != spec.fingerprint and not each.spec.direct for each in earlier
    )


async def _as_other_version(call: Call, request: Request) -> JsonObject | None:
    """The reply, if the call repeats or answers one that another version of its tool accepted."""
    assert isinstance(call.channel, Exchange)
    if call.request_state:
        digests = await thread_pool.query(run_results.known_digests, call)
        return await RunRequest(call, digests).call() if digests else None
    if not call.spec.is_tool:
        return None
    call.keys = _idempotency_keys(call.channel, request)
    if key := await thread_pool.query(repeats.join_other_version, call):
        return await RunRequest(call, Digests(key.run.digest, key.run.digest)).repeat(key)
    return None


async def _validate_or_join(
    call: Call, exchange: Exchange, request: Request
) -> IdempotencyKey | None:
    """Set `call.arguments`, unless the backend is slow to answer and the call is a repeat."""

    async def join() -> IdempotencyKey | None:
        given = repeats.mended(call.given, call.spec.input_schema)
        _check_headers(exchange, call.tool, given)
        call.keys = _idempotency_keys(exchange, request)
        return await thread_pool.query(repeats.join, call, given)

    usual = SLOW_VALIDATION + exchange.body_size * VALIDATION_A_BYTE
    async with Hedge(usual, join) as hedge:
        try:
            call.arguments = await validate(exchange, call.tool, call.given)
        except Unavailable:
            hedge.start()
            raise
    return hedge.found


def _require_allowed(exchange: Exchange, caller: Caller, spec: ToolSpec) -> None:
    if spec.writes and scopes.is_reading_key(caller):
        raise ToolError(f"{scopes.READING_KEY} This request started nothing.")
    if spec.writes and exchange.wrapper == replies.READ_TOOL:
        raise ToolError(
            f"{spec.name} may make changes, so call it with {replies.WRITE_TOOL}. "
            "This request started nothing."
        )
    scopes.require(caller, spec.toolset, writes=spec.writes)


async def _read(call: Call) -> JsonObject:
    spec = call.spec
    if watchdog.stuck_tools:
        watchdog.require_unstuck(spec)
    before = event_loop.toolset_threads.set(event_loop.of_toolset(spec.toolset))
    try:
        if spec.timeout:
            return bounded(await _read_within(spec.timeout, call), writes=False)
        if call.tool.has_own_timeout:
            return bounded(await call.tool.read(call), writes=False)
        task = watchdog.reads[call] = asyncio.current_task()  # type: ignore[assignment]
        try:
            return bounded(await call.tool.read(call), writes=False)
        except asyncio.CancelledError:
            if not call.timed_out or task.uncancel():  # type: ignore[union-attr]
                raise
            raise _timed_out(call, settings.MCP_READ_TIMEOUT.total_seconds()) from None
        finally:
            watchdog.reads.pop(call, None)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if connections.is_outage(error) or _cancels_request(error):
            raise
        if isinstance(error, InvalidArguments) and call.arguments is None:
            raise
        if isinstance(error, ProtocolError):
            raise outcomes.redacted_error(error, call.hidden) if call.hidden else error from None
        return outcomes.deliver(outcomes.of_error(error, spec, call.name, hidden=call.hidden))
    finally:
        event_loop.toolset_threads.reset(before)


async def _read_within(seconds: float, call: Call) -> JsonObject:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await call.tool.read(call)
    except TimeoutError:
        if not limit.expired():
            raise
        raise _timed_out(call, seconds) from None


def _timed_out(call: Call, seconds: float) -> ToolError:
    call.timed_out = True
    call.channel.signals = {*call.channel.signals, Health.TIMEOUT.value}
    return ToolError(f"{call.spec.name} timed out after {seconds:g} s.")


def _cancels_request(error: BaseException) -> bool:
    """Any other CancelledError is the tool's own failure."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())


def _idempotency_keys(exchange: Exchange, request: Request) -> dict[KeySource, str]:
    # The header's draft standard has it quoted, and most clients send it bare.
    header = exchange.headers.get(b"idempotency-key", b"").strip().strip(b'"')
    in_meta = request.meta.idempotency_key
    sent = {
        KeySource.HEADER: header.decode(errors="backslashreplace"),
        KeySource.META: "" if in_meta is None else str(in_meta).strip(),
    }
    if any(len(key) > MAX_KEY for key in sent.values()):
        raise malformed(f"An idempotency key can have at most {MAX_KEY} characters.")
    return {source: key for source, key in sent.items() if key}
