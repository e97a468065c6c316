"""What a client's response to one question amounts to."""

from typing import Literal

import msgspec

from apps.protocol.errors import malformed, quote
from apps.protocol.wire import Json, JsonObject
from apps.runs.models import Entry
from apps.runs.states import Kind, State
from apps.runtime import canonical, sealing
from apps.runtime.storage import Stored

CONFIRM_FIELD = "confirm"


class Unusable(Exception):
    """Well-formed, but no answer to this question. The text says what to change."""


class _Elicited(msgspec.Struct):
    action: Literal["accept", "decline", "cancel"]
    content: JsonObject | None = None


class _Sampled(msgspec.Struct):
    role: Literal["user", "assistant"]
    content: JsonObject | list[JsonObject]


class _Root(msgspec.Struct):
    uri: str


class _Roots(msgspec.Struct):
    roots: list[_Root]


_SHAPES: dict[str, type] = {Kind.SAMPLE: _Sampled, Kind.ROOTS: _Roots}


def read(question: Entry, response: Json) -> tuple[State, Stored]:
    # Only a form has a way to say no, so the other requests borrow it.
    says_no = isinstance(response, dict) and response.get("action") in ("decline", "cancel")
    shape = _Elicited if says_no else _SHAPES.get(question.kind, _Elicited)
    try:
        shaped: object = msgspec.convert(response, shape)
    except msgspec.ValidationError as error:
        raise malformed(f"inputResponses[{quote(question.name)}] is not valid: {error}.") from None
    if not isinstance(shaped, _Elicited):
        return State.DONE, Stored(response, "")
    if shaped.action != "accept":
        return State.DECLINED, Stored({"action": shaped.action}, "")
    # An upstream may send the user to a page, which is a question with no form.
    form = question.request["params"].get("requestedSchema", {})
    content = _checked(form, question.request.get("checked_by", form), shaped.content or {})
    if question.kind == Kind.CONFIRM and not content[CONFIRM_FIELD]:
        return State.DECLINED, Stored({"action": "no"}, "")
    return State.DONE, for_storage(question, content)


def for_storage(question: Entry, content: JsonObject) -> Stored:
    secret = content.keys() & set(question.request.get("secret", ()))
    masked = {**content, **dict.fromkeys(secret, canonical.MASK)}
    return Stored(masked, sealing.seal(content) if secret else "")


def _checked(form: JsonObject, schema: JsonObject, content: JsonObject) -> JsonObject:
    from apps.runtime import raw_schemas

    fields = form.get("properties", {})
    known = {
        name: value
        for name, value in content.items()
        if name in fields and not is_left_out(value, fields[name])
    }
    # The validator's own messages repeat the value, which may be a secret.
    problems = [
        f"{error.absolute_path[0]} must have {error.validator} {error.validator_value!r}"
        if error.absolute_path
        else error.message
        if error.validator == "required"
        else f"it breaks {error.validator}"
        for error in raw_schemas.compile_schema(schema).iter_errors(known)
    ]
    if problems:
        raise Unusable("; ".join(dict.fromkeys(problems)))
    return known


def is_left_out(value: Json, field: Json) -> bool:
    """Forms send an untouched field as null or as "", which only free text can mean."""
    if value != "" or not isinstance(field, dict):
        return value is None
    choices = field.get("enum") or [each.get("const") for each in field.get("oneOf", ())]
    if choices:
        return "" not in choices
    return field.get("type", "string") != "string" or "format" in field or "minLength" in field
