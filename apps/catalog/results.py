"""From what a function returns to the result that the protocol wants."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, get_args, get_origin

from pydantic import TypeAdapter
from pydantic_core import PydanticSerializationError

from apps.authoring import EmbeddedResource, Handle, Message, ToolError, ToolResult
from apps.authoring.content import Content
from apps.catalog import schemas
from apps.protocol import replies, wire
from apps.protocol.wire import Json, JsonObject
from apps.runtime import storage

HANDLE_KEY = "workspaceHandle"
VALUE_KEY = "result"

_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)


class ErrorResult(ToolError):
    """A `ToolResult` with `is_error`: a `ToolError` that brings its own content."""

    def __init__(self, result: JsonObject) -> None:
        super().__init__(" ".join(block.get("text", "") for block in result["content"]))
        self.result = result


class ToolRenderer:
    """Structured content is always an object, since older clients accept nothing else."""

    def __init__(self, returns: Any) -> None:
        self.schema: JsonObject | None = None
        self.adapter: TypeAdapter[Any] | None = None
        self._key: str | None = None
        self._has_floats = False
        if returns in (Any, object, type(None)) or any(map(_is_content, _mentioned(returns))):
            return
        self.adapter = TypeAdapter(returns)
        self.schema = schemas.generate(self.adapter, "serialization")
        self._has_floats = any(part.get("type") == "number" for part in schemas.walk(self.schema))
        if self.schema.get("type") != "object":
            self._key = HANDLE_KEY if get_origin(returns) is Handle else VALUE_KEY
            properties = {self._key: self.schema}
            self.schema = {"type": "object", "properties": properties, "required": [self._key]}

    def __call__(self, value: Any, _subject: str) -> JsonObject:
        adapter = self.adapter
        if adapter is None:
            return _untyped(value)
        if isinstance(value, ToolResult):
            # Spelled out or not, a success must keep the promise of the output schema.
            return _spelled_out(value, {} if value.is_error else self(value.structured, _subject))
        checked = adapter.validator.validate_python(value, by_alias=True, by_name=True)
        try:
            plain = adapter.serializer.to_python(
                checked, mode="json", by_alias=True, warnings="error"
            )
        except PydanticSerializationError:
            if schemas.has_validators(adapter):
                raise
            # Defaults and dataclasses are not validated, so a Decimal field may hold a plain 0.
            fields = adapter.dump_python(checked, by_alias=False, round_trip=True, warnings=False)
            checked = adapter.validate_python(fields, by_name=True)
            plain = adapter.dump_python(checked, mode="json", by_alias=True, warnings="error")
        if self._has_floats and b"null" in wire.encode(plain):
            json.dumps(plain, allow_nan=False)  # Raises. Sent as null, NaN would break the schema.
        return _structured(plain, self._key)


def render_prompt(value: Any, _subject: str) -> JsonObject:
    items = value if isinstance(value, list | tuple) else [value]
    messages = [item if isinstance(item, Message) else Message(item) for item in items]
    return {"messages": [{"role": m.role, "content": _block(m.content)} for m in messages]}


def render_resource(value: Any, uri: str, mime_type: str | None) -> JsonObject:
    parts = value if isinstance(value, list) else [value]
    if not (parts and all(isinstance(part, EmbeddedResource) for part in parts)):
        if not isinstance(value, str | bytes):
            value, mime_type = wire.encode(_plain(value)).decode(), mime_type or "application/json"
        parts = [EmbeddedResource(uri, value, mime_type)]
    return {"contents": [part.contents() for part in parts]}


def _structured(plain: Json, key: str | None) -> JsonObject:
    structured = plain if key is None else {key: plain}
    shown = structured if key == HANDLE_KEY else plain
    text = shown if isinstance(shown, str) else wire.encode(shown).decode()
    return {"content": [{"type": "text", "text": text}], "structuredContent": structured}


def _untyped(value: Any) -> JsonObject:
    if isinstance(value, ToolResult):
        return _spelled_out(value, {})
    if value is None:
        return {"content": [replies.text("Done.")]}
    if isinstance(value, Handle):
        return _structured(value.handle, HANDLE_KEY)
    if isinstance(value, str | Content):
        return {"content": [_block(value)]}
    if isinstance(value, list | tuple) and any(isinstance(item, Content) for item in value):
        return {"content": [_block(item) for item in value]}
    plain = _plain(value)
    return _structured(plain, None if isinstance(plain, dict) else VALUE_KEY)


def _spelled_out(value: ToolResult, checked: JsonObject) -> JsonObject:
    items = [value.content] if isinstance(value.content, str | Content) else value.content
    result: JsonObject = checked or {"content": []}
    if value.structured is not None and not checked:
        plain = _plain(value.structured)
        result = _structured(plain, None if isinstance(plain, dict) else VALUE_KEY)
    if items:
        result["content"] = [_block(item) for item in items]
    if value.meta:
        result["_meta"] = _plain(value.meta)
    if value.is_error:
        raise ErrorResult({**result, "isError": True})
    return result


def _block(item: Any) -> JsonObject:
    if isinstance(item, Content):
        return item.to_wire()
    return replies.text(item if isinstance(item, str) else wire.encode(_plain(item)).decode())


def _plain(value: Any) -> Json:
    return _ANYTHING.dump_python(value, mode="json", by_alias=True, fallback=storage.handle_as_text)


def _is_content(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Content | ToolResult)


def _mentioned(hint: Any) -> Iterator[Any]:
    yield hint
    arguments = get_args(hint)
    for argument in arguments[:1] if get_origin(hint) is Annotated else arguments:
        yield from _mentioned(argument)
