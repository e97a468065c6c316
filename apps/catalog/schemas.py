"""JSON Schema in the plain subset that real clients accept."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Secret, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from apps.authoring.errors import DefinitionError
from apps.protocol.wire import Json, JsonObject

_ONE_SCHEMA = (
    *("items", "contains", "additionalProperties", "propertyNames", "contentSchema"),
    *("not", "if", "then", "else"),
)
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_HEADER_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_NULL = {"type": "null"}
_SECRET_SERIALIZER = dict(TypeAdapter(Secret[int]).core_schema)["serialization"]


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value

    def json_or_python_schema(self, schema: Any) -> JsonObject:
        # pydantic marks a SecretStr so, but not a Secret[T]. Answers are sealed by this mark.
        is_secret = schema.get("serialization") == _SECRET_SERIALIZER
        return super().json_or_python_schema(schema) | ({"writeOnly": True} if is_secret else {})

    def decimal_schema(self, schema: Any) -> JsonObject:
        # pydantic's pattern has a lookahead, which several model providers refuse.
        generated = super().decimal_schema(schema)
        for part in walk(generated):
            part.pop("pattern", None)
        return generated


def generate(
    adapter: TypeAdapter[Any],
    mode: Literal["validation", "serialization"],
    *,
    as_stored: bool = False,
) -> JsonObject:
    """A stored value has its fields by name, and its nulls spelled out."""
    is_input = mode == "validation" and not as_stored
    schema = adapter.json_schema(mode=mode, by_alias=not as_stored, schema_generator=_Generator)
    plain: JsonObject = _simplify(schema, schema.pop("$defs", {}), (), is_input)
    plain.pop("title", None)
    return plain


def walk(schema: Json) -> Iterator[JsonObject]:
    """The schema and every schema inside it."""
    if not isinstance(schema, dict):
        return
    yield schema
    inner = [schema.get(keyword) for keyword in _ONE_SCHEMA]
    inner += [part for keyword in _SCHEMA_LISTS for part in schema.get(keyword, ())]
    inner += [part for keyword in _SCHEMA_MAPS for part in schema.get(keyword, {}).values()]
    for part in inner:
        yield from walk(part)


def mirrored_headers(schema: JsonObject) -> dict[str, tuple[str, ...]]:
    """Each x-mcp-header name, with the path of its argument."""
    found = list(_reachable_headers(schema, ()))
    if len({name.lower() for name, _ in found}) < len(found):
        raise DefinitionError("Two parameters share one header name.")
    if len(found) < sum("x-mcp-header" in part for part in walk(schema)):
        raise DefinitionError("A header cannot mirror a value inside a list or a union.")
    return dict(found)


def _reachable_headers(
    schema: JsonObject, path: tuple[str, ...]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    for key, part in schema.get("properties", {}).items():
        if not isinstance(part, dict):
            continue
        if (name := part.get("x-mcp-header")) is not None:
            if not (isinstance(name, str) and _HEADER_TOKEN.fullmatch(name)):
                raise DefinitionError(f"{name!r} is not a valid header name.")
            if part.get("type") not in ("string", "integer", "boolean") or part.get("writeOnly"):
                raise DefinitionError(f"Only a str, int or bool can be a header; {key} is not.")
            yield name, (*path, key)
        yield from _reachable_headers(part, (*path, key))


def _simplify(schema: Json, defs: JsonObject, inside: tuple[str, ...], is_input: bool) -> Json:
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if reference := schema.pop("$ref", None):
        name = reference.rpartition("/")[2]
        # A recursive type is described once; validation still goes all the way down.
        if name in inside:
            return {key: defs[name][key] for key in ("type",) if key in defs[name]} | _items(
                defs[name].get("type"), []
            )
        return _simplify({**defs[name], **schema}, defs, (*inside, name), is_input)

    def inner(part: Json) -> Json:
        return _simplify(part, defs, inside, is_input)

    for keyword in schema.keys() & _ONE_SCHEMA:
        schema[keyword] = inner(schema[keyword])
    for keyword in schema.keys() & _SCHEMA_LISTS:
        schema[keyword] = [inner(part) for part in schema[keyword]]
    for keyword in schema.keys() & _SCHEMA_MAPS:
        schema[keyword] = {key: inner(part) for key, part in schema[keyword].items()}
    schema.pop("discriminator", None)
    if isinstance(schema.get("type"), list):
        schema["anyOf"] = [inner({"type": each}) for each in schema.pop("type")]
    schema = _items(schema.get("type"), schema.get("prefixItems", [])) | schema
    return _without_null(schema) if is_input else schema


def _items(kind: Json, members: list[Json]) -> JsonObject:
    return {"items": {"anyOf": members} if members else {}} if kind == "array" else {}


def _without_null(schema: JsonObject) -> JsonObject:
    """`x: int | None = None` is just an optional integer."""
    if schema.get("default", ...) is not None:
        return schema
    del schema["default"]
    options = [option for option in schema.pop("anyOf", ()) if option != _NULL]
    if len(options) == 1:
        return {**options[0], **schema}
    return {**schema, "anyOf": options} if options else schema


def has_validators(adapter: TypeAdapter[Any]) -> bool:
    """Whether validating runs code, which might change a value that is already valid."""
    kinds = (str(node.get("type")) for node in core_nodes(adapter.core_schema))
    return any(kind.startswith("function-") for kind in kinds)


def core_nodes(node: Any) -> Iterator[dict[str, Any]]:
    """Every dict in a pydantic core schema."""
    if isinstance(node, dict):
        yield node
        # A default value is the author's data, but a field may be named "default" too.
        holds_default = node.get("type") == "default"
        node = [value for key, value in node.items() if not (holds_default and key == "default")]
    if isinstance(node, list | tuple):
        for child in node:
            yield from core_nodes(child)
