"""Output schemas that every client can compile, and checking a result against one.

The TypeScript SDK compiles all listed schemas in one Ajv, as draft 7 with formats on. One that it
cannot compile costs the caller every tool, and a result that does not fit looks like a failed
call. So a listed schema has only keywords that mean the same to all validators, and leaving any
other out only ever allows more.
"""

import re
from collections.abc import Callable
from urllib.parse import unquote

import jsonschema_rs

from mcpplatform.protocol import fractions, replies, sizes, wire
from mcpplatform.protocol.wire import Json, JsonObject

# Structured content has only this key when the tool's own did not fit its schema, or was not kept.
UNVALIDATED_KEY = "unvalidatedResult"
UNVALIDATED_NOTE = (
    "The call completed, so do not repeat it. Its result did not fit the tool's output schema, "
    "and may be incomplete."
)
# Limits on writing references out, which can otherwise double a schema's size at each level.
MAX_DEPTH = 20
MAX_COPIED_BYTES = 200_000

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_NULL = {"type": "null"}
# JavaScript finds these on every object, so Ajv checks them even when they are absent.
_INHERITED = {
    *("constructor", "hasOwnProperty", "isPrototypeOf", "propertyIsEnumerable", "toLocaleString"),
    *("toString", "valueOf", "__proto__", "__defineGetter__", "__defineSetter__"),
    *("__lookupGetter__", "__lookupSetter__"),
}
_COMMON_FORMATS = ("date", "date-time", "uuid", "ipv4")
# Anchored literals and ASCII classes. Dialects differ on \d, \w, the dot, flags and most escapes.
_COMMON_PATTERN = re.compile(
    r"\^(?:(?:[\w @:/#,-]|\\\.|\[(?:\w(?:-\w)?|[ .@:/])+-?\])"
    r"(?:[*+?]|\{\d{1,3}(?:,\d{0,3})?\})?)*\$",
    re.ASCII,
)


def _is_scalar(value: Json) -> bool:
    return value is None or isinstance(value, str | int | float)


def _is_bound(value: Json) -> bool:
    return type(value) in (int, float) and abs(value) < 2**53  # JavaScript rounds larger ones.


def _is_count(value: Json) -> bool:
    return type(value) is int and 0 <= value < 2**53


# The keywords that are listed as they are, each with the test of a well-formed value.
_KEPT: dict[str, Callable[[Json], bool]] = {
    **dict.fromkeys(("title", "description"), lambda value: isinstance(value, str)),
    **dict.fromkeys(("deprecated", "readOnly", "writeOnly"), lambda value: type(value) is bool),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_bound),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), _is_count),
    "default": lambda _: True,
    "examples": lambda value: isinstance(value, list),
    "const": _is_scalar,
    "enum": lambda value: isinstance(value, list) and bool(value) and all(map(_is_scalar, value)),
}


def _refuse_to_fetch(uri: str) -> Json:
    raise ValueError("A schema cannot refer to another document.")


class OutputSchema:
    """What is listed for a tool whose results are objects."""

    def __init__(self, schema: JsonObject, *, allow_unvalidated: bool) -> None:
        """`schema` comes from `portable`. The other argument makes room for `unvalidated`."""
        self.schema = schema
        self._validator = jsonschema_rs.Draft202012Validator(
            schema, validate_formats=True, retriever=_refuse_to_fetch
        )
        self.listed = _allowing_unvalidated(schema) if allow_unvalidated else schema

    def fits(self, structured: Json) -> bool:
        return self._is_valid(structured) or self._is_valid(fractions.rounded(structured))

    def _is_valid(self, structured: Json) -> bool:
        try:
            return self._validator.is_valid(structured)
        except ValueError:  # Not JSON, as with half of a surrogate pair.
            return False

    def refitted(self, result: JsonObject) -> JsonObject:
        """`result`, with structured content that does not fit moved to where clients allow it."""
        value = result.get("structuredContent")
        if self.fits(value):
            return result
        if result.get("isError"):  # Clients hold even an error's to the schema.
            return result if value is None else _without_structure(result)
        if value is None and sizes.is_done_without_result(result):  # Its text says why.
            return result | {"structuredContent": {UNVALIDATED_KEY: text_of(result)}}
        if value is None:
            return unvalidated(result, text_of(result))
        is_done = isinstance(value, dict) and value.keys() == {UNVALIDATED_KEY}
        return result if is_done else unvalidated(result, value)

    def problem_with(self, structured: Json) -> str:
        """Names the rule that is broken, and not the value, which may be a secret."""
        error = next(self._validator.iter_errors(fractions.rounded(structured)))
        return f"It breaks the output schema at {'/'.join(map(str, error.schema_path))}."


def unvalidated(result: JsonObject, value: Json) -> JsonObject:
    """A success that validating clients accept, though `value` does not fit the schema."""
    content = [*result["content"], replies.text(UNVALIDATED_NOTE)]
    return result | {"content": content, "structuredContent": {UNVALIDATED_KEY: value}}


def text_of(result: JsonObject) -> str:
    return "\n".join(block["text"] for block in result["content"] if block["type"] == "text")


def _without_structure(result: JsonObject) -> JsonObject:
    """Moves structured content into the text."""
    rest = dict(result)
    block = replies.text(wire.encode(rest.pop("structuredContent")).decode())
    return rest if block in rest["content"] else rest | {"content": [*rest["content"], block]}


def portable(schema: Json, *, trust_strings: bool) -> JsonObject:
    """As much of any schema as all validators read alike, with its references written out.

    Formats and patterns become words in the description. With `trust_strings`, which says that
    results keep to them, those that all validators agree on stay keywords.
    """
    return _Rewriter(schema, trust_strings).rewrite(schema, (), 0)


class _Rewriter:
    def __init__(self, root: Json, trust_strings: bool) -> None:
        self._root = root
        self._trust_strings = trust_strings
        self._budget = MAX_COPIED_BYTES

    def rewrite(self, schema: Json, inside: tuple[int, ...], depth: int) -> JsonObject:
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return {}
        inside = (*inside, id(schema))

        def inner(part: Json) -> JsonObject:
            return self.rewrite(part, inside, depth + 1)

        kept = _types(schema) | {
            keyword: value for keyword, value in schema.items() if _is_kept(keyword, value)
        }
        kept |= self._strings(schema, kept.get("description"))
        kept |= _fields(schema, inner) | _items(schema, inner) | _unions(schema, inner)
        if isinstance(target := self._resolve(schema.get("$ref")), dict):
            kept = (_types(target) if self._must_stop(target, inside) else inner(target)) | kept
        return {"anyOf": [kept, _NULL]} if schema.get("nullable") is True else kept

    def _strings(self, schema: JsonObject, description: str | None) -> JsonObject:
        kept, sentences = {}, []
        for keyword, is_common in (
            ("format", _COMMON_FORMATS.__contains__),
            ("pattern", _is_common_pattern),
        ):
            if isinstance(value := schema.get(keyword), str):
                if self._trust_strings and is_common(value):
                    kept[keyword] = value
                else:
                    sentences.append(f"({keyword}: {value})")
        if sentences:
            kept["description"] = " ".join(filter(None, [description, *sentences]))
        return kept

    def _resolve(self, reference: Json) -> Json:
        if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
            return None
        found = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            if not isinstance(found, dict):
                return None
            found = found.get(step.replace("~1", "/").replace("~0", "~"))
        return found

    def _must_stop(self, target: JsonObject, inside: tuple[int, ...]) -> bool:
        if id(target) in inside or self._budget < 0:
            return True
        self._budget -= len(wire.encode(target))
        return False


def _is_kept(keyword: str, value: Json) -> bool:
    if keyword.startswith("x-"):
        return _is_scalar(value)
    return keyword in _KEPT and _KEPT[keyword](value)


def _is_common_pattern(pattern: str) -> bool:
    return bool(_COMMON_PATTERN.fullmatch(pattern))


def _types(schema: JsonObject) -> JsonObject:
    declared = schema.get("type")
    kinds = declared if isinstance(declared, list) else [declared]
    if not kinds or any(kind not in _TYPES for kind in kinds):
        return {}
    kinds = list(dict.fromkeys(kinds))
    return {"type": kinds[0] if len(kinds) == 1 else kinds}


def _fields(schema: JsonObject, inner: Callable[[Json], JsonObject]) -> JsonObject:
    kept: JsonObject = {}
    if isinstance(properties := schema.get("properties"), dict):
        kept["properties"] = {
            name: inner(part) for name, part in properties.items() if name not in _INHERITED
        }
    if isinstance(required := schema.get("required"), list):
        names = (name for name in required if isinstance(name, str) and name not in _INHERITED)
        kept["required"] = list(dict.fromkeys(names))
    # `false` is left out: it tells a reader nothing, and servers often add a field.
    others = schema.get("additionalProperties", False)
    knows_all = "patternProperties" not in schema and not (
        isinstance(properties, dict) and properties.keys() & _INHERITED
    )
    if others and knows_all:
        kept["additionalProperties"] = inner(others) or True
    return kept


def _items(schema: JsonObject, inner: Callable[[Json], JsonObject]) -> JsonObject:
    members, rest = schema.get("prefixItems"), schema.get("items")
    if isinstance(rest, list):  # A tuple, as draft 7 writes it.
        members, rest = rest, schema.get("additionalItems")
    if not (isinstance(members, list) and members):
        return {"items": inner(rest)} if "items" in schema or schema.get("type") == "array" else {}
    # Draft 7 knows no prefixItems, and holds every member to `items`.
    members = [inner(member) for member in members]
    longest: Json = schema.get("maxItems")
    is_closed = rest is False or (_is_count(longest) and longest <= len(members))
    kinds = [_types(member) for member in (members if is_closed else [*members, inner(rest)])]
    return {"prefixItems": members, "items": {"anyOf": kinds} if all(kinds) else {}}


def _unions(schema: JsonObject, inner: Callable[[Json], JsonObject]) -> JsonObject:
    # Branches that have lost a keyword may overlap, which oneOf would refuse.
    return {
        listed: [inner(part) for part in parts]
        for given, listed in (("oneOf", "anyOf"), ("anyOf", "anyOf"), ("allOf", "allOf"))
        if isinstance(parts := schema.get(given), list) and parts
    }


def _allowing_unvalidated(schema: JsonObject) -> JsonObject:
    """Fields stay where readers look for them. What an `unvalidated` result lacks is under else."""
    listed = dict(schema)
    demands = {
        keyword: listed.pop(keyword)
        for keyword in ("required", "anyOf", "allOf", "enum", "const")
        if keyword in listed
    }
    properties = listed.get("properties", {})
    if UNVALIDATED_KEY in properties or isinstance(listed.get("additionalProperties"), dict):
        listed["properties"] = properties | {UNVALIDATED_KEY: {}}
    return listed | {"if": {"required": [UNVALIDATED_KEY]}, "else": demands} if demands else listed
