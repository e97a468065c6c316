"""A Python function as a `Backend`, and a `Toolset` as the catalog serves it."""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

from msgspec import Raw
from pydantic import ValidationError

from mcpplatform import affinity
from mcpplatform.authoring import Toolset
from mcpplatform.authoring.errors import InvalidArguments
from mcpplatform.authoring.handles import current_workspaces
from mcpplatform.authoring.options import Options, as_duration
from mcpplatform.authoring.toolset import Definition
from mcpplatform.backend import (
    APPROVAL,
    CONFIRM,
    NEEDS_CONFIRMATION,
    Arguments,
    ArgumentTypes,
    Backend,
    Gate,
    ToolSpec,
    fingerprint_of,
)
from mcpplatform.functions import checks, results, signatures
from mcpplatform.functions.arguments import Parser, invalid
from mcpplatform.functions.async_workflows import AsyncRunWorkflow
from mcpplatform.functions.contexts import CallContext
from mcpplatform.functions.leniency import Problem
from mcpplatform.functions.templates import Template
from mcpplatform.functions.workflows import RunWorkflow
from mcpplatform.protocol import ui, versions, wire
from mcpplatform.protocol.errors import RefusedState
from mcpplatform.protocol.replies import without_none
from mcpplatform.protocol.wire import Json, JsonObject
from mcpplatform.schemas import json_schema, sensitive_paths
from mcpplatform.serialization.results import bounded
from mcpplatform.sessions import DirectCall, RunSession, Session

MAX_COMPLETIONS = 100
MAY_NEED_APPROVAL = "It may need approval by a person, which can take a while."
METHODS = {
    "tool": versions.CALL_TOOL,
    "prompt": versions.GET_PROMPT,
    "resource": versions.READ_RESOURCE,
}


class FunctionBackend(Backend):
    def __init__(self, toolset: Toolset, definition: Definition) -> None:
        self._toolset, self.definition = toolset, definition
        self.function = definition.function
        self.options = options = definition.options
        self.signature = signature = signatures.read(self.function)
        checks.check_options(options, signature)
        self.name = public_name(toolset.prefix, options.name, self.function.__name__)
        self._profile = checks.profile_of(None, options.icons, options.meta)
        is_page = definition.uri.startswith(ui.SCHEME)
        self._mime_type = options.mime_type or (ui.MIME_TYPE if is_page else None)
        self.parser = Parser(signature, options.input_schema, options.idempotency_key)
        self._headers = json_schema.mirrored_headers(self.parser.schema)
        self._template = Template.of(definition.uri, self.parser.schema)
        self._has_context = bool(signature.context_name or self.parser.has_handles)
        self.completers: dict[str, Callable[..., Any]] = {}
        self.other_versions: list[FunctionBackend] = []  # It has their gates too.
        self.output: results.ToolRenderer | None = None
        self._render: Callable[[Any, str], JsonObject] = results.render_prompt
        if definition.kind == "tool":
            self._render = self.output = results.ToolRenderer(
                signature.returns, writes=not options.read_only, atomic=options.atomic
            )
        elif definition.kind == "resource":
            self._render = partial(
                results.render_resource, mime_type=self._mime_type, meta=self._profile.meta
            )

    @cached_property
    def spec(self) -> ToolSpec:  # type: ignore[override]
        """Made on first use, since compiling its toolset adds to its schemas."""
        options, signature, definition = self.options, self.signature, self.definition
        every = [each.options for each in (self, *self.other_versions)]
        gates = _merged(gate for each in every for gate in gates_of(each, self._toolset.team))
        approval = next((each.approval for each in every if each.approval), None)
        needs = {NEEDS_CONFIRMATION} if Gate(CONFIRM) in gates else set()
        needs |= {"tasks"} if options.task == "required" else set()
        if signature.is_workflow and signature.context_name:
            needs |= signatures.certain_needs(self.function, signature.context_name)
        waits = bool(gates or signature.is_workflow or options.task or options.queue)
        return ToolSpec(
            toolset=self._toolset.name,
            team=self._toolset.team,
            method=METHODS[definition.kind],
            name=self.name,
            uri=definition.uri,
            version=str(options.version),
            location=definition.location,
            listing=self._listing(gates),
            input_schema=self.parser.schema,
            headers=self._headers if self.output else {},
            sensitive=sensitive_paths.declared(signature.arguments),
            needs=frozenset(needs),
            read_only=options.read_only,
            atomic=options.atomic,
            idempotent=options.idempotent,
            is_workflow=signature.is_workflow,
            direct=options.read_only and not waits,
            cache=0 if self.parser.has_handles else options.cache.total_seconds(),
            timeout=_seconds(options.timeout),
            retries=options.retries,
            task=bool(options.task),
            queue=options.queue or "",
            gates=gates,
            approval_expires=approval.expires.total_seconds() if approval else 0,
            joins=(bool(gates) or not options.read_only) and not options.repeatable,
            guarded=bool(gates) or (signature.is_workflow and not options.read_only),
            repeatable=options.repeatable,
            key_scope=options.key_scope,
            dedupe=_seconds(options.dedupe),
            fingerprint=fingerprint_of(self.parser.schema, gates),
        )

    @property
    def has_atomic_work(self) -> bool:
        return self.options.atomic or "atomic_step" in self._used

    @property
    def _used(self) -> tuple[str, ...]:
        """The names in a workflow's code."""
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return code.co_names if code and self.signature.is_workflow else ()

    def decode(self, raw: Raw) -> JsonObject:
        return self.parser.decode(raw)

    def validate(self, given: JsonObject) -> Arguments:
        affinity.free()  # A runner's workflow may be calling this tool.
        return self.parser.validate(given)

    def match(self, uri: str) -> JsonObject | None:
        return self._template.match(uri) if self._template else None

    async def read(self, call: DirectCall) -> JsonObject:
        call.arguments = arguments = call.arguments or self.parser.validate(call.given)
        if call.request_state:
            raise RefusedState(f"{self.name} asks nothing, so no requestState is its own.")
        if not self.signature.is_async:
            return await call.in_thread(self.read_on_thread, call)
        if self.parser.has_handles:
            await call.in_thread(_check_workspaces, arguments, call)
        context = CallContext(call) if self._has_context else None
        with affinity.event_loop:
            return self._render(await self.function(**self._bind(arguments, context)), call.name)

    def read_on_thread(self, call: DirectCall) -> JsonObject:
        """`read`, for a function that is not `async`."""
        call.arguments = arguments = call.arguments or self.parser.validate(call.given)
        context = None
        if self._has_context:
            _check_workspaces(arguments, call)
            context = CallContext(call)
        return self._render(self.function(**self._bind(arguments, context)), call.name)

    def invoke(self, arguments: Arguments, session: RunSession) -> JsonObject:
        if not self.signature.is_workflow:
            return self._invoke(arguments, session, CallContext(session))
        workflow = RunWorkflow(session, getattr(self.function, "__module__", ""))
        if not session.is_undoing:
            return self._invoke(arguments, session, workflow)
        with suppress(BaseException):  # The engine knows why it stopped, if that matters.
            self._invoke(arguments, session, workflow)
        workflow.undo()
        return {"content": []}

    def _invoke(
        self, arguments: Arguments, session: RunSession, context: CallContext
    ) -> JsonObject:
        signature = self.signature
        keywords = self._bind(arguments, context)
        front = None
        if isinstance(context, RunWorkflow) and signature.is_async:
            front = keywords[str(signature.context_name)] = AsyncRunWorkflow(context)
        value = self.function(**keywords)
        try:
            if inspect.isawaitable(value):
                value = session.wait_for(value)
        except Exception:
            if front:  # A missing `await` may be its cause, or have left out an undo step.
                front.require_all_awaited()
            raise
        if front:
            front.require_all_awaited()
        if session.stop:
            raise session.stop
        # Measured here, so that a result which cannot be encoded fails inside its own call.
        return bounded(self._render(value, session.name), writes=self.spec.writes)

    def _bind(self, arguments: Arguments, context: CallContext | None) -> Any:
        """The function's keyword arguments. Its handles work through `context` from here on."""
        if context is None:
            return arguments.values
        current_workspaces.set(context)
        name = self.signature.context_name
        return {**arguments.values, name: context} if name else arguments.values

    def confirmation(self, arguments: Arguments, session: Session) -> str | None:
        confirm = self.options.confirm
        if callable(confirm):
            return str(confirm(_for_gate(arguments, session)))
        return confirm.format_map(arguments.values) if isinstance(confirm, str) else None

    def approval_message(self, arguments: Arguments, session: Session) -> str | None:
        if (approval := self.options.approval) and approval.message:
            return approval.message.format_map(arguments.values)
        return self.confirmation(arguments, session)

    def needs_approval(self, arguments: Arguments, session: Session) -> bool:
        """True if any version's `when` says so, or cannot be asked about these arguments."""
        demanding = [each for each in (self, *self.other_versions) if each._when]
        for version in demanding:
            assert version._when
            try:
                read = arguments if version is self else version._known_part_of(arguments)
            except InvalidArguments:
                return True
            if version._when(_for_gate(read, session)):
                return True
        return not demanding

    @property
    def _when(self) -> Callable[[Mapping[str, Any]], object] | None:
        return self.options.approval.when if self.options.approval else None

    def _known_part_of(self, arguments: Arguments) -> Arguments:
        """Another version's arguments, with its defaults, as this version reads them."""
        known = self.parser.schema["properties"]
        resolved = arguments.resolved.revealed | arguments.given  # So no validator applies twice.
        part = {name: value for name, value in resolved.items() if name in known}
        if known.keys() - part.keys() and resolved.keys() - part.keys():
            raise InvalidArguments("One of them may have been renamed.")
        return self.validate(wire.decode(wire.encode(part)))

    def result_from(self, value: Json, name: str) -> JsonObject:
        try:
            if adapter := self.output and self.output.adapter:
                value = adapter.validate_json(wire.encode(value), by_name=True)
        except ValidationError as error:
            raise invalid([Problem(e["loc"], e["msg"]) for e in error.errors()]) from None
        return self._render(value, name)

    def refit(self, result: JsonObject) -> JsonObject:
        return self.output.refitted(result) if self.output else result

    async def complete(self, session: Session, argument: JsonObject) -> JsonObject:
        name, typed = argument["argument"]["name"], argument["argument"]["value"]
        if completer := self.completers.get(name):
            known = argument.get("context", {}).get("arguments", {})
            offered = {"caller": session.caller, "arguments": known}
            wanted = offered.keys() & inspect.signature(completer).parameters
            ask = partial(completer, typed, **{key: offered[key] for key in wanted})
            if inspect.iscoroutinefunction(completer):
                with affinity.event_loop:
                    found = list(map(str, await ask()))
            else:
                found = await session.in_thread(lambda: list(map(str, ask())))
        else:
            choices = map(str, self.parser.schema["properties"].get(name, {}).get("enum", ()))
            found = [each for each in choices if each.casefold().startswith(typed.casefold())]
        more = len(found) > MAX_COMPLETIONS
        return {"values": found[:MAX_COMPLETIONS], "total": len(found), "hasMore": more}

    def argument_types(self) -> ArgumentTypes:
        signature, is_complete = self.signature, self.options.input_schema is None
        return ArgumentTypes(signature.arguments.core_schema, signature.wire_names, is_complete)

    def _listing(self, gates: tuple[Gate, ...]) -> JsonObject:
        options, schema = self.options, self.parser.schema
        description = options.description or self.signature.description or self.name
        entry: JsonObject = {"name": self.name, "title": options.title, "description": description}
        if self.output:
            hints = {
                "readOnlyHint": options.read_only,
                "destructiveHint": False if options.read_only else options.destructive,
                "idempotentHint": options.idempotent or options.read_only,
                "openWorldHint": options.open_world,
            }
            entry["description"] = with_gates_stated(description, gates, self._used)
            entry |= {"inputSchema": schema, "outputSchema": self.output.schema}
            entry["annotations"] = {name: bool(hint) for name, hint in without_none(hints).items()}
        elif self.definition.kind == "prompt":
            required = schema.get("required", ())
            entry["arguments"] = [
                without_none({"name": name, "description": part.get("description")})
                | {"required": name in required}
                for name, part in schema["properties"].items()
            ]
        else:
            entry["uriTemplate" if self._template else "uri"] = self.definition.uri
            entry["mimeType"] = self._mime_type
        entry["icons"] = self._profile.icons or None
        entry["_meta"] = ui.tool_meta(self._profile.meta, options.ui, options.visibility) or None
        return without_none(entry)


def _check_workspaces(arguments: Arguments, session: Session) -> None:
    for ref in arguments.workspaces:
        session.read_workspace(ref)


def _for_gate(arguments: Arguments, session: Session) -> Mapping[str, Any]:
    current_workspaces.set(CallContext(session))
    return MappingProxyType(arguments.values)


def _seconds(duration: float | timedelta | None) -> float | None:
    return as_duration(duration).total_seconds() if duration else None


def gates_of(options: Options, own_team: str) -> tuple[Gate, ...]:
    gates = [Gate(CONFIRM)] if options.confirm else []
    if approval := options.approval:
        gates.append(
            Gate(APPROVAL, approval.team or own_team, approval.quorum, bool(approval.when))
        )
    return tuple(gates)


def _merged(gates: Iterable[Gate]) -> tuple[Gate, ...]:
    """Each once, the confirmation first. An approval that is always demanded cannot be waived."""
    found = dict.fromkeys(gates)
    kept = [g for g in found if not (g.is_waivable and g._replace(is_waivable=False) in found)]
    return tuple(sorted(kept, key=lambda gate: gate.kind != CONFIRM))


def with_gates_stated(description: str, gates: tuple[Gate, ...], used: tuple[str, ...] = ()) -> str:
    """A description that says what the tool needs. `used` has the names in a workflow's code."""
    by_kind = {gate.kind: gate for gate in gates}
    sentences = []
    if CONFIRM in by_kind or CONFIRM in used:
        verb = "needs" if CONFIRM in by_kind else "may need"
        sentences.append(f"It {verb} the user's confirmation.")
    if gate := by_kind.get(APPROVAL):
        verb = "may need" if gate.is_waivable else "needs"
        sentences.append(f"It {verb} approval by the team {gate.team}, which can take a while.")
    elif APPROVAL in used:
        sentences.append(MAY_NEED_APPROVAL)
    return "\n\n".join(filter(None, [description, " ".join(sentences)]))


def public_name(prefix: str, chosen: str | None, function_name: str) -> str:
    name = "_".join(filter(None, [prefix, chosen or function_name]))
    if chosen or checks.PORTABLE_NAME.fullmatch(name):
        return name
    # The hash keeps two shortened names apart, and the same from one start to the next.
    mark = hashlib.sha256(name.encode()).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:53]}_{mark}"
