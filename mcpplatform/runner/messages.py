"""What the platform and a runner say to each other. Both sides decode into these types."""

import asyncio
import traceback
from functools import cache
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, json

from mcpplatform.authoring import Caller, Client, errors
from mcpplatform.authoring.steps import MAX_CONCURRENCY, MAX_ITEMS
from mcpplatform.backend import Digests, ToolSpec, Unavailable, Value, WorkspaceRef
from mcpplatform.protocol.errors import ProtocolError
from mcpplatform.protocol.profiles import Profile
from mcpplatform.protocol.wire import Json, JsonObject
from mcpplatform.serialization import exceptions
from mcpplatform.sessions import StepKind, UnusableAnswer

Digest = Annotated[str, Meta(pattern=r"^[\w=:.-]{0,64}\Z")]
Line = Annotated[str, Meta(max_length=200, pattern=r"^[^\x00-\x1f]*\Z")]

# The exceptions that mean something to the other side. A subclass comes before its base.
KINDS: dict[str, type[BaseException]] = {
    cls.__name__: cls
    for cls in (
        errors.InvalidArguments,
        errors.ErrorResult,
        errors.Declined,
        errors.Rejected,
        errors.Expired,
        errors.ToolError,
        errors.StepTimeout,
        errors.LlmError,
        errors.Misuse,
        errors.Halted,
        Unavailable,
        errors.Stop,
        ProtocolError,
        UnusableAnswer,
        asyncio.CancelledError,
    )
}


class Tool(Struct):
    spec: ToolSpec
    is_exact: bool = False  # Whether its numbers must be read without rounding.
    output_schema: JsonObject | None = None


class Toolset(Struct):
    name: str
    team: str
    prefix: str
    tools: list[Tool]
    workspace_models: dict[str, str]
    workspace_makers: dict[str, list[str]]
    profile: Profile = Profile()


class Description(Struct):
    """A replica's answer to `describe`."""

    manifest: Raw  # A list of `Toolset`.
    host: Line
    sdk: Line


class Call(Struct, omit_defaults=True):
    """The body of every request that is about one tool."""

    tool: tuple[str, str, str, str]  # See `identity`.
    given: Json = None
    resolved: Json = None  # What validation must come to again, with its generated defaults.
    name: str = ""
    id: str = ""
    caller: Caller | None = None
    client: Client | None = None
    trace: dict[str, str] | None = None
    conditions: list[JsonObject] = []  # A policy's.
    is_undoing: bool = False


def identity(spec: ToolSpec) -> tuple[str, str, str, str]:
    """Equal only if the platform may treat a call of one as a call of the other."""
    promises = spec.read_only, spec.atomic, spec.idempotent, spec.is_workflow, spec.direct
    terms = spec.fingerprint + "".join(str(int(each)) for each in promises)
    return spec.method, spec.uri or spec.name, spec.version, terms


class Identity(Struct):
    """What tells whether two calls are the same call."""

    digests: Digests
    key: tuple[Digest, str] | None


class Validated(Struct):
    given: JsonObject
    resolved: Value
    secrets: list[Json]
    workspaces: list[WorkspaceRef]
    identity: Identity | None  # None if there are secrets, which the platform must fingerprint.


class Step(Struct):
    kind: StepKind
    name: Any  # The journal says what is wrong with one.
    inputs: Digest
    schema: JsonObject | None
    is_numbered: bool
    only_looks: bool
    closes: str
    item: str = ""
    undoes: str = ""


class Parallel(Struct, array_like=True):
    name: Any
    steps: Annotated[list[Step], Meta(max_length=MAX_ITEMS)]
    schemas: list[JsonObject | None]
    concurrency: Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY)]
    keep_going: bool


class Question(Struct):
    kind: Literal["ask", "confirm", "sample", "roots", "visit"]
    request: JsonObject


class Described(Struct):
    """An exception as a journal stores it."""

    types: list[str]
    message: str
    args: list[Json]
    attributes: dict[str, tuple[str, Json]]
    fault: Annotated[str, Meta(pattern=r"^(err_[0-9a-f]{16})?\Z")]


class Failure(Struct):
    kind: str  # One of KINDS, or "".
    described: Described
    traceback: str = ""
    detail: Json = None  # An error's result, a JSON-RPC error, or the place of a misuse.
    origin: int | None = None  # If the platform raised it: which of its failures in this call.


_decoder = cache(json.Decoder)


def decode(body: Raw, shape: Any) -> Any:
    return _decoder(shape).decode(body)


def failure_of(error: BaseException, *, with_traceback: bool = False) -> Failure:
    kind = next((name for name, cls in KINDS.items() if isinstance(error, cls)), "")
    fault = getattr(error, exceptions.FAULT_MARK, "")
    failure = Failure(kind, Described(**exceptions.describe(error, fault, ())))
    if isinstance(error, errors.ErrorResult):
        failure.detail = error.result
    elif isinstance(error, ProtocolError):
        failure.detail = error.to_wire()
    elif isinstance(error, errors.Misuse):
        failure.described.message, failure.detail = error.args[0], error.place
    elif with_traceback and not kind:
        text = "".join(traceback.format_exception(error))
        failure.traceback = text.encode(errors="backslashreplace").decode()
    return failure
