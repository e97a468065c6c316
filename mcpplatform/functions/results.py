"""From what a function returns to the result that the protocol wants."""

import logging
import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_json

from mcpplatform import time_slices
from mcpplatform.authoring import EmbeddedResource, Handle, Message, ToolResult
from mcpplatform.authoring.content import Content
from mcpplatform.authoring.errors import ErrorResult
from mcpplatform.protocol import content_blocks, replies, wire
from mcpplatform.protocol.wire import Json, JsonObject
from mcpplatform.schemas import json_schema, output_schemas
from mcpplatform.schemas.output_schemas import OutputSchema
from mcpplatform.serialization import canonical
from mcpplatform.serialization.values import handle_as_text

HANDLE_KEY = "workspaceHandle"
VALUE_KEY = "result"

_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any, config=ConfigDict(ser_json_inf_nan="constants"))
_ANY_BYTES: TypeAdapter[Any] = TypeAdapter(
    Any, config=ConfigDict(ser_json_bytes="base64", ser_json_inf_nan="constants")
)

logger = logging.getLogger("mcpplatform.catalog")


class UnfitResult(ValueError):
    """A value that pydantic let through, and that the tool's output schema does not allow."""

    def __init__(self, problem: str, plain: Json) -> None:
        super().__init__(problem)
        self.plain = plain


class ToolRenderer:
    """Structured content is always an object, since older clients accept nothing else."""

    def __init__(self, returns: Any, *, writes: bool = False, atomic: bool = False) -> None:
        self.schema: JsonObject | None = None
        self.adapter: TypeAdapter[Any] | None = None
        self.checker: OutputSchema | None = None
        # Then no value is refused, since an error would have the call repeated. An atomic
        # tool's writes are rolled back instead.
        self._has_effect = writes and not atomic
        self._key: str | None = None
        if returns in (Any, object, type(None)) or any(map(_is_content, _mentioned(returns))):
            return
        self.adapter = TypeAdapter(returns)
        self._declared = json_schema.generate(self.adapter, "serialization")
        self._may_hold_floats = any(map(_admits_floats, json_schema.walk(self._declared)))
        schema = output_schemas.portable(self._declared, trust_strings=True)
        if schema.keys() <= {"description"} and _has_fields(returns):  # It serializes itself.
            schema["type"] = "object"
        if schema.get("type") != "object":
            self._key = HANDLE_KEY if get_origin(returns) is Handle else VALUE_KEY
            schema = {"type": "object", "properties": {self._key: schema}, "required": [self._key]}
        self.checker = OutputSchema(schema, allow_unvalidated=writes)
        self.schema = self.checker.listed

    def __call__(self, value: Any, subject: str) -> JsonObject:
        if isinstance(value, ToolResult) and value.is_error:
            raise ErrorResult(self._failure(value))
        try:
            if isinstance(value, list) and wire.is_long(value):
                return time_slices.run(len(value), self._success, value)
            return self._success(value)
        except Exception as error:
            if not self._has_effect:
                raise
            logger.error("%s completed with a result that cannot be sent. %s", subject, _why(error))
            return self._unvalidated(value, error)

    def refitted(self, result: JsonObject) -> JsonObject:
        """A result that the listed schema allows, from one such as an earlier version recorded."""
        return self.checker.refitted(result) if self.checker else result

    def _success(self, value: Any) -> JsonObject:
        if not isinstance(value, ToolResult):
            return self._typed(value) if self.adapter else _untyped(value)
        # Spelled out or not, a success must keep the promise of the output schema.
        structure = self._typed if self.adapter else _any_structure
        return _spelled_out(value, structure(value.structured))

    def _failure(self, value: ToolResult) -> JsonObject:
        return self.refitted(
            _spelled_out(value, _any_structure(value.structured)) | {"isError": True}
        )

    def _typed(self, value: Any) -> JsonObject:
        adapter, checker = self.adapter, self.checker
        assert adapter and checker
        checked = adapter.validator.validate_python(value, by_alias=True, by_name=True)
        try:
            plain = adapter.serializer.to_python(
                checked, mode="json", by_alias=True, warnings="error"
            )
        except PydanticSerializationError:
            if json_schema.has_validators(adapter):
                raise
            # Defaults and dataclasses are not validated, so a Decimal field may hold a plain 0.
            fields = adapter.dump_python(checked, by_alias=False, round_trip=True, warnings=False)
            checked = adapter.validate_python(fields, by_name=True)
            plain = adapter.dump_python(checked, mode="json", by_alias=True, warnings="error")
        encoded = time_slices.encode(plain) if wire.is_long(plain) else wire.encode(plain)
        if self._may_hold_floats and b"null" in encoded:
            plain = _keeping_non_finite(plain, adapter, checked)
            encoded = wire.encode(plain)
        result = _structured(plain, self._key, encoded)
        # pydantic takes an instance on trust, whatever has been assigned to its fields.
        if not checker.fits(structured := result["structuredContent"]):
            raise UnfitResult(checker.problem_with(structured), plain)
        return result

    def _unvalidated(self, value: Any, error: Exception) -> JsonObject:
        """As much of the value as can be sent."""
        result: JsonObject = {"content": []}
        plain = None
        with suppress(Exception):  # Such as a list that holds itself.
            given = value.structured if isinstance(value, ToolResult) else value
            plain = error.plain if isinstance(error, UnfitResult) else self._salvaged(given)
            result = {"content": [] if plain is None else [_block(plain)]}
            if isinstance(value, ToolResult):
                result = _spelled_out(value, result)
        return output_schemas.unvalidated(result, plain)

    def _salvaged(self, value: Any) -> Json:
        """An annotation also keeps fields from the caller, and must do so when it does not fit."""
        if self.adapter is None:
            return _loosely(value)
        if json_schema.runs_authors_code(self.adapter):  # It might have masked anything.
            return None
        hides = any(
            part.keys() & {"properties", "writeOnly"} for part in json_schema.walk(self._declared)
        )
        return _declared_part(_loosely(value), [self._declared]) if hides else _loosely(value)


def render_prompt(value: Any, _subject: str) -> JsonObject:
    items = value if isinstance(value, list | tuple) else [value]
    messages = [item if isinstance(item, Message) else Message(item) for item in items]
    return {"messages": [{"role": m.role, "content": _block(m.content)} for m in messages]}


def render_resource(value: Any, uri: str, mime_type: str | None, meta: JsonObject) -> JsonObject:
    parts = value if isinstance(value, list) else [value]
    if not (parts and all(isinstance(part, EmbeddedResource) for part in parts)):
        if not isinstance(value, str | bytes):
            value, mime_type = _as_json(value)[1].decode(), mime_type or "application/json"
        parts = [EmbeddedResource(uri, value, mime_type)]
    # A host reads a page's security policy from its contents, not from the list.
    return {"contents": [part.contents() | ({"_meta": meta} if meta else {}) for part in parts]}


def _structured(plain: Json, key: str | None, encoded: bytes) -> JsonObject:
    structured = plain if key is None else {key: plain}
    if key == HANDLE_KEY:
        text = wire.encode(structured).decode()
    else:
        text = plain if isinstance(plain, str) else encoded.decode()
    return {"content": [{"type": "text", "text": text}], "structuredContent": structured}


def _any_structure(value: Any) -> JsonObject:
    if value is None:
        return {"content": []}
    plain, encoded = _as_json(value)
    return _structured(plain, None if isinstance(plain, dict) else VALUE_KEY, encoded)


def _untyped(value: Any) -> JsonObject:
    if value is None:
        return {"content": [replies.text("Done.")]}
    if isinstance(value, Handle):
        return _structured(value.handle, HANDLE_KEY, b"")
    if isinstance(value, str | Content):
        return {"content": [_block(value)]}
    if isinstance(value, list | tuple) and any(isinstance(item, Content) for item in value):
        return {"content": [_block(item) for item in value]}
    return _any_structure(value)


def _spelled_out(value: ToolResult, result: JsonObject) -> JsonObject:
    items = [value.content] if isinstance(value.content, str | Content) else value.content
    if items:
        result = result | {"content": [_block(item) for item in items]}
    if value.meta:
        result = result | {"_meta": content_blocks.without_reserved(_as_json(value.meta)[0])}
    return result


def _block(item: Any) -> JsonObject:
    if isinstance(item, Content):
        return content_blocks.well_formed(_as_json(item.to_wire())[0])
    return replies.text(_encodable(item) if isinstance(item, str) else _as_json(item)[1].decode())


def _as_json(value: Any) -> tuple[Json, bytes]:
    """Any value as JSON, and that encoded."""
    plain = _ANYTHING.dump_python(value, mode="json", by_alias=True, fallback=handle_as_text)
    try:
        encoded = wire.encode(plain)
    except UnicodeEncodeError:  # Half of a surrogate pair, as in a file's name.
        encoded = wire.encode(plain := _encodable(plain))
    if b"null" in encoded:
        plain = _keeping_non_finite(plain, _ANYTHING, value)
        encoded = wire.encode(plain)
    return plain, encoded


def _keeping_non_finite(plain: Json, adapter: TypeAdapter[Any], value: Any) -> Json:
    """`plain` with NaN and infinities as text. JSON has no such numbers, and they become null."""
    try:
        # A model writes null for them, so they are looked for in its Python form too.
        is_plain = plain == value
        original = None if is_plain else adapter.dump_python(value, by_alias=True, warnings=False)
        # Searching encoded text is several times quicker than visiting each value.
        text = to_json([plain, original], bytes_mode="hex", serialize_unknown=True)
    except (TypeError, ValueError):  # Some values dump only as JSON, such as a set of models.
        plain = _encodable(plain)
        if canonical.has_non_finite(value) and b"null" in wire.encode(plain):
            raise ValueError("It holds NaN or an infinity that would be sent as null.") from None
        return plain
    return _encodable(plain, original) if b"NaN" in text or b"Infinity" in text else plain


def _encodable(plain: Json, original: Any = None) -> Json:
    """With words for NaN and infinities, also where only `original` has them, and valid text."""
    number = original if plain is None else plain
    if isinstance(number, float) and not math.isfinite(number):
        return to_json(number).decode()
    if isinstance(plain, str):
        return plain.encode(errors="backslashreplace").decode()
    if not isinstance(plain, dict | list):
        return plain
    twins = original.values() if isinstance(original, dict) else original
    if not (isinstance(twins, Collection) and len(twins) == len(plain)):
        twins = [None] * len(plain)
    if isinstance(plain, list):
        return list(map(_encodable, plain, twins))
    return dict(zip(map(_encodable, plain), map(_encodable, plain.values(), twins), strict=True))


def _loosely(value: Any) -> Json:
    """As JSON, with the name of its type for each thing that has no such form."""

    def stand_in(thing: object) -> str:
        return thing.handle if isinstance(thing, Handle) else f"<{type(thing).__name__}>"

    plain = _ANY_BYTES.dump_python(
        value, mode="json", by_alias=True, fallback=stand_in, warnings=False
    )
    return _keeping_non_finite(_encodable(plain), _ANY_BYTES, value)


def _declared_part(plain: Json, declared: list[Json]) -> Json:
    """`plain` without the fields that none of the `declared` schemas has, and without secrets."""
    options = [option for schema in declared for option in json_schema.branches(schema)]
    if any(part.get("writeOnly") for part in (*declared, *options) if isinstance(part, dict)):
        return canonical.MASK
    if any("type" not in option for option in options):
        return plain
    if isinstance(plain, list):
        items = [option.get("items", option) for option in options]
        return [_declared_part(item, items) for item in plain]
    if not isinstance(plain, dict):
        return plain
    # A recursive model's inner levels are bare objects, whose fields are not known here.
    objects = [each for each in options if each.keys() & {"properties", "additionalProperties"}]
    fields = {key: [json_schema.field(each, key) for each in objects] for key in plain}
    return {
        key: _declared_part(plain[key], parts)
        for key, parts in fields.items()
        if any(part is not False for part in parts)
    }


def _why(error: Exception) -> str:
    """For the log, so without the value."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"It does not fit the annotation at {list(first['loc'])}: {first['type']}."
    return str(error) if isinstance(error, UnfitResult) else f"It raised {type(error).__name__}."


def _admits_floats(schema: JsonObject) -> bool:
    if schema.get("type") == "object":
        return json_schema.field(schema, "") is True
    return schema.get("type") == "number" or not schema.keys() & {"type", "anyOf", "oneOf"}


def _has_fields(hint: Any) -> bool:
    return isinstance(hint, type) and (issubclass(hint, BaseModel) or is_dataclass(hint))


def _is_content(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Content | ToolResult)


def _mentioned(hint: Any) -> Iterator[Any]:
    yield hint
    arguments = get_args(hint)
    for argument in arguments[:1] if get_origin(hint) is Annotated else arguments:
        yield from _mentioned(argument)
