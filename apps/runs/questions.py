"""Journal entries as the requests that a client is to answer."""

from apps.protocol.wire import JsonObject
from apps.runs.models import Entry
from apps.runs.states import Kind

_CAPABILITY: dict[str, str] = {
    Kind.ASK: "elicitation",
    Kind.CONFIRM: "elicitation",
    Kind.SAMPLE: "sampling",
    Kind.ROOTS: "roots",
}


def capability(question: Entry) -> str:
    """What a client must have declared. Only an upstream sends a page to open, or tools."""
    params = question.request["params"]
    if question.kind == Kind.ASK and params.get("mode") == "url":
        return "elicitation.url"
    if question.kind == Kind.SAMPLE and (params.get("tools") or params.get("toolChoice")):
        return "sampling.tools"
    return _CAPABILITY[question.kind]


def as_request(question: Entry, problem: str | None = None) -> JsonObject:
    params = question.request["params"]
    if problem := problem or question.request.get("problem"):
        params = {**params, "message": f"{params['message']}\n\nThe last answer failed: {problem}."}
    return {"method": question.request["method"], "params": params}
