"""From the arguments that were sent to the values that a function takes."""

import re
from collections.abc import Callable
from itertools import islice
from typing import Any

from msgspec import Raw
from pydantic import BaseModel, ValidationError

from mcpplatform.authoring import Handle
from mcpplatform.authoring.errors import InvalidArguments
from mcpplatform.authoring.handles import SCHEMA_MARK, workspace_type
from mcpplatform.backend import (
    Arguments,
    Digests,
    Fingerprinter,
    Value,
    WorkspaceKind,
    WorkspaceRef,
)
from mcpplatform.functions import leniency
from mcpplatform.functions.leniency import Problem
from mcpplatform.functions.signatures import Signature
from mcpplatform.lazy import cached_property
from mcpplatform.protocol import errors, wire
from mcpplatform.protocol.errors import quote
from mcpplatform.protocol.wire import Json, JsonObject
from mcpplatform.schemas import json_schema
from mcpplatform.serialization import canonical

MAX_REPAIRS = 8
MAX_PROBLEMS_SHOWN = 10
# A body can hold two million mistakes, and describing each would stall the event loop.
MAX_PROBLEMS_READ = 50_000
MAX_MESSAGE = 300

_HUGE_AS_TEXT = re.compile(rb'"(?:[-+.\d_ ]|\\[nrt])+[eE][-+]?[0_]*+[1-9][\d_]{3}[^"]*+"')


def invalid(problems: list[Problem]) -> InvalidArguments:
    lines = [
        f"{quote('.'.join(map(str, path))) if path else 'arguments'}: {message[:MAX_MESSAGE]}"
        for path, message in problems[:MAX_PROBLEMS_SHOWN]
    ]
    if (more := len(problems) - len(lines)) > 0:
        lines.append(f"and {more} more")
    return InvalidArguments(f"Invalid arguments. {'; '.join(lines)}.")


def decode(raw: Raw, *, exact: bool) -> JsonObject:
    """Parse a call's arguments. If `exact`, a number that a float would round goes on as text."""
    return decode_with(leniency.decode_exactly if exact else wire.decode, raw)


def decode_with(parse: Callable[[Any], Json], raw: Raw) -> JsonObject:
    try:
        given = parse(raw)
    except (ValueError, ArithmeticError) as error:
        raise invalid([Problem((), str(error))]) from None
    if type(given) is not dict:
        given = {} if given in (None, "") else leniency.open_with(parse, given)
        if not isinstance(given, dict):
            raise errors.malformed("params.arguments must be an object.")
    return given


class Parser:
    def __init__(
        self, signature: Signature, raw_schema: JsonObject | None, key: str | None = None
    ) -> None:
        """`key` is the parameter whose value is the idempotency key."""
        self.key = key
        self.wire_names = signature.wire_names
        self._fields = signature.fields
        self._generated = json_schema.generate(signature.arguments, "validation")
        self.schema = (
            self._generated
            if raw_schema is None
            else json_schema.with_object_properties(raw_schema)
        )
        self._validate = signature.arguments.validator.validate_json
        self._raw_validator = None if raw_schema is None else _compile(raw_schema)
        nodes = list(json_schema.core_nodes(signature.arguments.core_schema))
        kinds = {node["type"] for node in nodes if isinstance(node.get("type"), str)}
        self.is_exact = "decimal" in kinds
        self._has_models = "model" in kinds
        self._has_fractions = self.is_exact or "float" in kinds
        formats = (part.get("format") for part in json_schema.walk(self._generated))
        self._has_ratios = "fraction" in formats
        self._has_numbers = self._has_fractions or "int" in kinds
        self.has_handles = any(SCHEMA_MARK in node for node in nodes)
        # Validation then runs no code of the author's, and so cannot block.
        self.is_plain = raw_schema is None and not any(
            "pattern" in node or any(map(callable, node.values())) for node in nodes
        )
        # A nested model drops unknown fields by default. Only its author may choose that.
        chosen = any(node.get("extra_fields_behavior") in ("allow", "ignore") for node in nodes)
        self._extra: Any = None if chosen else "forbid"

    def decode(self, raw: Raw) -> JsonObject:
        return decode(raw, exact=self.is_exact)

    def validate(self, given: JsonObject) -> "Parsed":
        """`given` is repaired in place along the way."""
        for _ in range(MAX_REPAIRS):
            values, problems = self._attempt(given)
            if not problems:
                return Parsed(self, given, values)
            is_raw = self._raw_validator is not None
            reread = leniency.reread_text(given, problems, self.schema, by_type=is_raw)
            if not (reread or leniency.repair(given, problems, exact=self.is_exact)):
                break
            wire.check_depth(wire.encode(given))
        raise invalid(problems)

    def by_wire_name(self, values: dict[str, Any]) -> dict[str, Any]:
        return {self.wire_names.get(name, name): value for name, value in values.items()}

    def digests(
        self, given: JsonObject, values: dict[str, Any], fingerprint: Fingerprinter
    ) -> Digests:
        """They cover what was supplied, so a generated default cannot make a retry look new."""
        properties = self._generated["properties"]
        sent, meant = {}, {}
        for parameter, value in values.items():
            name = self.wire_names.get(parameter, parameter)
            if name in given and (value is not None or "default" in properties.get(name, ())):
                sent[name] = value
                field = self._fields.get(parameter)
                if not (field and canonical.is_default(value, field, given[name])):
                    meant[name] = value
        if self._raw_validator:
            meant = _without_defaults(meant, self.schema)
        as_sent = canonical.digest(sent, fingerprint, given)
        if not self._has_models and meant == sent:
            return Digests(as_sent, as_sent)
        return Digests(canonical.digest_without_defaults(meant, fingerprint, given), as_sent)

    def _attempt(self, given: JsonObject) -> tuple[dict[str, Any], list[Problem]]:
        if self._raw_validator and (problems := self._against_raw_schema(given)):
            return {}, problems
        text = wire.encode(given)
        if self._has_ratios and _HUGE_AS_TEXT.search(text):  # Validating it would take minutes.
            return {}, [Problem((), canonical.HUGE_EXPONENT)]
        try:
            values = self._validate(text, extra=self._extra)
        except ValidationError as error:
            if (count := error.error_count()) > MAX_PROBLEMS_READ:
                return {}, [Problem((), f"{count:,} values do not fit the tool's schema")]
            found = error.errors(include_url=False, include_input=False, include_context=False)
            unknown = "extra_forbidden", "unexpected_keyword_argument"
            return {}, [
                Problem(each["loc"], leniency.UNKNOWN if each["type"] in unknown else each["msg"])
                for each in found
            ]
        problems = []
        if self._has_numbers and (b"true" in text or b"false" in text):
            problems += leniency.booleans_for_numbers(given, [self._generated])
        if self._has_fractions:
            problems += _unusable_numbers(self.by_wire_name(values))
        return values, problems

    def _against_raw_schema(self, given: JsonObject) -> list[Problem]:
        assert self._raw_validator
        found = islice(self._raw_validator.iter_errors(given), 10 * MAX_PROBLEMS_SHOWN)
        return [Problem(list(error.absolute_path), error.message) for error in found]


class Parsed(Arguments):
    """Validated arguments, whose `values` are the function's keyword arguments."""

    values: dict[str, Any]

    def __init__(self, parser: Parser, given: JsonObject, values: dict[str, Any]) -> None:
        self._parser, self.given, self.values = parser, given, values

    @cached_property
    def resolved(self) -> Value:
        named = self._parser.by_wire_name(self.values)
        shown = canonical.masked(named)
        has_secrets = canonical.MASK.encode() in wire.encode(shown) and self.secrets
        return Value(shown, canonical.revealed(named) if has_secrets else None)

    @cached_property
    def secrets(self) -> list[object]:
        return canonical.secrets_in(self.values)

    @property
    def workspaces(self) -> list[WorkspaceRef]:
        leaves = canonical.leaves(self.values) if self._parser.has_handles else ()
        return [reference_to(leaf) for leaf in leaves if isinstance(leaf, Handle)]

    def digests(self, fingerprint: Fingerprinter) -> Digests:
        return self._parser.digests(self.given, self.values, fingerprint)

    def key(self, fingerprint: Fingerprinter) -> tuple[str, str] | None:
        if (value := self.values.get(self._parser.key or "")) in (None, ""):
            return None
        identity = str(value) if type(value) is int else value  # 5 is "5".
        return canonical.digest(identity, fingerprint), str(canonical.masked(value))


def reference_to(handle: Handle[Any]) -> WorkspaceRef:
    return WorkspaceRef(handle.handle, kind_of(handle.model))


def kind_of(model: type[BaseModel]) -> WorkspaceKind:
    declared = workspace_type(model)
    identity = f"{model.__module__}:{model.__qualname__}"
    return WorkspaceKind(declared.name, identity, declared.ttl.total_seconds(), declared.max_bytes)


def _without_defaults(value: Json, schema: Json) -> Json:
    """`value` without the members that equal the `default` which a raw schema gives them."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_without_defaults(item, schema.get("items")) for item in value]
    if not (isinstance(value, dict) and isinstance(parts := schema.get("properties"), dict)):
        return value
    return {
        name: _without_defaults(item, part)
        for name, item in value.items()
        if not (
            isinstance(part := parts.get(name), dict)
            and "default" in part
            and canonical.is_same(item, part["default"])
        )
    }


def _unusable_numbers(values: dict[str, Any]) -> list[Problem]:
    return [
        Problem([name], problem)
        for name, value in values.items()
        if (problem := canonical.number_problem(value))
    ]


def _compile(schema: JsonObject) -> Any:
    from mcpplatform.schemas import validators

    return validators.compile_checked(schema)
