"""Bytes to a checked request."""

import re
from typing import Any, Literal, TypeAlias, get_args

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType, field

from mcpplatform.protocol import errors, wire
from mcpplatform.protocol.client import Client
from mcpplatform.protocol.errors import ProtocolError
from mcpplatform.protocol.wire import JsonObject

_LEADING_ID = re.compile(
    rb'\s*\{(?:\s*"(?:jsonrpc|method)"\s*:\s*"[^"\\]*"\s*,){0,2}\s*"id"\s*:\s*(\d+|"[^"\\]*")\s*,'
)

RequestId: TypeAlias = int | str
LogLevel: TypeAlias = Literal[
    "debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"
]
SEVERITY = {level: rank for rank, level in enumerate(get_args(LogLevel))}

_RESERVED = "io.modelcontextprotocol/"
_NO_FIELDS = Raw(b"{}")


class Envelope(Struct):
    jsonrpc: Literal["2.0"]
    method: str
    id: RequestId | UnsetType = UNSET
    params: Raw = _NO_FIELDS


class Implementation(Struct, frozen=True):
    name: str = ""
    version: str = ""


class Meta(Struct):
    version: str | None = field(default=None, name=_RESERVED + "protocolVersion")
    capabilities: JsonObject | None = field(default=None, name=_RESERVED + "clientCapabilities")
    info: Implementation | None = field(default=None, name=_RESERVED + "clientInfo")
    log_level: LogLevel | None = field(default=None, name=_RESERVED + "logLevel")
    progress_token: int | str | None = field(default=None, name="progressToken")
    traceparent: Any = None
    tracestate: Any = None
    idempotency_key: str | int | None = field(default=None, name="mcpplatform/idempotencyKey")


class Reference(Struct):
    type: Literal["ref/prompt", "ref/resource"]
    name: str = ""
    uri: str = ""


class PartialArgument(Struct):
    name: str
    value: str = ""


class CompletionContext(Struct):
    arguments: dict[str, str] | None = None


class Filter(Struct, rename="camel"):
    tools_list_changed: bool | None = None
    prompts_list_changed: bool | None = None
    resources_list_changed: bool | None = None
    resource_subscriptions: list[str] | None = None
    task_ids: list[str] | None = None


class Params(Struct, rename="camel"):
    """The parameters of every method; each handler takes the ones that it knows."""

    meta: Meta | None = field(default=None, name="_meta")
    name: str | None = None
    uri: str | None = None
    arguments: Raw = _NO_FIELDS
    cursor: str | None = None
    request_state: str | None = None
    input_responses: JsonObject | None = None
    task_id: str | None = None
    ref: Reference | None = None
    argument: PartialArgument | None = None
    context: CompletionContext | None = None
    notifications: Filter | None = None


class Request(Struct):
    id: RequestId
    method: str
    params: Params
    meta: Meta
    client: Client


_decode_envelope = msgspec.json.Decoder(Envelope).decode
_decode_params = msgspec.json.Decoder(Params).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_ANONYMOUS = Implementation()


def read_envelope(body: bytes) -> Envelope:
    wire.check_depth(body)
    try:
        return _decode_envelope(body)
    except msgspec.ValidationError as error:
        raise _wrong_shape(body, error) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise not_json(body, error) from None


def salvage_id(body: bytes) -> RequestId | None:
    """The id of a message that is otherwise wrong or is cut off, so that its error is matched."""
    try:
        leading = _LEADING_ID.match(body)
        found: Any = wire.decode(leading[1] if leading else _decode_fields(body)["id"])
    except (KeyError, ValueError, RecursionError):
        return None
    return found if type(found) in (int, str) else None


def read_params(envelope: Envelope) -> Params:
    try:
        return _decode_params(envelope.params)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise errors.malformed(f"Invalid params: {error}.") from None


def read_request(request_id: RequestId, method: str, params: Params) -> Request:
    meta = params.meta
    if meta is None or meta.version is None or meta.capabilities is None:
        missing = "protocolVersion" if not meta or meta.version is None else "clientCapabilities"
        raise errors.malformed(f'params._meta must hold "{_RESERVED}{missing}".')
    info = meta.info or _ANONYMOUS
    client = Client(meta.version, info.name, info.version, meta.capabilities)
    return Request(request_id, method, params, meta, client)


def not_json(body: bytes, error: Exception) -> ProtocolError:
    message = f"The body is not valid JSON: {wire.explain(error, body)}."
    return ProtocolError(message, code=errors.PARSE_ERROR)


def _wrong_shape(body: bytes, error: Exception) -> ProtocolError:
    # The typed decoder stops at the first surprise, which can hide broken JSON further on.
    try:
        msgspec.json.decode(body, type=Raw)
    except msgspec.DecodeError as broken:
        return not_json(body, broken)
    if body.lstrip().startswith(b"["):
        return errors.refused(400, "Batches are not supported: send one request in each POST.")
    return errors.refused(400, f"The body is not a JSON-RPC 2.0 request: {error}.")
