"""Checking what a runner sends during a call: results, questions and workspace types."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from mcpplatform.apps.runners.manifests import LONGEST_TIME
from mcpplatform.apps.upstreams import validation
from mcpplatform.backend import ALSO_SECRET, WorkspaceKind
from mcpplatform.functions import forms
from mcpplatform.protocol import content_blocks, replies, versions
from mcpplatform.protocol.wire import JsonObject
from mcpplatform.runner import messages
from mcpplatform.runner.connection import MAX_FRAME
from mcpplatform.schemas import json_schema
from mcpplatform.sessions import Question, Step

R = TypeVar("R")

_RESULT_FIELDS = {"content", "structuredContent", "isError", "messages", "description", "contents"}
_RESULT_FIELDS |= {"_meta", "ttlMs", "cacheScope"}
_METHODS = {
    "ask": "elicitation/create",
    "confirm": "elicitation/create",
    "sample": "sampling/createMessage",
    "roots": "roots/list",
}


class RunnerError(Exception):
    """An exception in a runner, or something that it sent which makes no sense."""


class _Form(Struct):
    type: Literal["object"]
    properties: dict[str, JsonObject]
    required: list[str] = []


class _Elicitation(Struct, rename="camel"):
    message: str
    requested_schema: _Form


class _Visit(Struct):
    message: str
    url: str


class _Request(Struct):
    params: JsonObject
    secret: list[str] = []
    also_secret: list[str] = []


def decode(body: msgspec.Raw, shape: type[R] | Any) -> R:
    try:
        found: R = messages.decode(body, shape)
    except (ValueError, RecursionError) as error:
        raise RunnerError(f"The runner sent a message that is not valid: {error}") from None
    return found


def checked_result(method: str, result: JsonObject) -> JsonObject:
    kept = {key: value for key, value in result.items() if key in _RESULT_FIELDS}
    if problem := validation.problem_with(method, {"resultType": "complete", **kept}):
        raise RunnerError(f"The runner sent a result that is not valid: {problem}")
    if method == versions.CALL_TOOL:
        kept["content"] = [content_blocks.well_formed(each) for each in kept.get("content") or ()]
    if kept.get("_meta"):
        kept["_meta"] = content_blocks.without_reserved(kept["_meta"])
    return kept


def checked_step(step: messages.Step, work: Callable[[], Any]) -> Step:
    without_patterns(step.schema)
    return Step(work=work, **msgspec.structs.asdict(step))


def without_patterns(schema: JsonObject | None) -> JsonObject | None:
    """A schema with its patterns taken out.

    A verdict is checked against it in the platform, where no team's patterns run.
    """
    for part in json_schema.walk(schema) if schema else ():
        part.pop("pattern", None)
        part.pop("patternProperties", None)
    return schema


def own_kind(runner_id: str, kind: WorkspaceKind) -> WorkspaceKind:
    """Marked as this runner's, so that it cannot pass for another toolset's model."""
    if not (kind.name.isprintable() and 0 < len(kind.name) <= 200 and 0 < kind.ttl <= LONGEST_TIME):
        raise RunnerError("The runner sent a workspace type that is not valid.")
    limit = kind.max_bytes and min(kind.max_bytes, MAX_FRAME // 4)
    return kind._replace(model=f"{runner_id} {kind.model}", max_bytes=limit)


def checked_question(question: messages.Question) -> Question:
    try:
        said = msgspec.convert(question.request, _Request)
        if question.kind == "visit":
            visit = msgspec.convert(said.params, _Visit)
            if problem := forms.problem_with_url(visit.url):
                raise RunnerError(problem)
            return Question("visit", replies.url_elicitation(visit.message, visit.url))
        if question.kind in ("ask", "confirm"):
            message = msgspec.convert(said.params, _Elicitation).message
    except msgspec.ValidationError as error:
        raise RunnerError(f"The runner sent a question that is not valid: {error}") from None
    if question.kind == "confirm":
        return Question("confirm", replies.confirmation(message))
    request: JsonObject = {"method": _METHODS[question.kind], "params": said.params}
    if question.kind == "ask":
        form = said.params["requestedSchema"]
        request = replies.elicitation(message, form) | {"secret": said.secret}
        if said.also_secret:
            request[ALSO_SECRET] = said.also_secret
        if (enforceable := validation.enforceable(form)) != form:
            request["checked_by"] = enforceable
    return Question(question.kind, request)
