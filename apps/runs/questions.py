"""Journal entries as the requests that a client is to answer."""

from apps.protocol.wire import JsonObject
from apps.runs.models import Entry
from apps.runs.states import Kind

CAPABILITY: dict[str, str] = {
    Kind.ASK: "elicitation",
    Kind.CONFIRM: "elicitation",
    Kind.SAMPLE: "sampling",
    Kind.ROOTS: "roots",
}


def as_request(question: Entry, problem: str | None = None) -> JsonObject:
    params = question.request["params"]
    if problem := problem or question.request.get("problem"):
        params = {**params, "message": f"{params['message']}\n\nThe last answer failed: {problem}."}
    return {"method": question.request["method"], "params": params}
