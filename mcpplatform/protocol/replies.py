"""Results, errors and notifications as they go out."""

from base64 import b64decode, urlsafe_b64encode

from mcpplatform.protocol.errors import ProtocolError
from mcpplatform.protocol.requests import RequestId
from mcpplatform.protocol.wire import PIECE_LENGTH, JsonObject, encode

RESULT_TOOL = "platform_result"
# `?tools=search` lists these three in place of the teams' tools.
SEARCH_TOOL, READ_TOOL, WRITE_TOOL = "platform_search", "platform_read", "platform_write"
CONFIRM_FIELD = "confirm"
# In a result's `_meta`.
RUN_KEY = "mcpplatform/run"
STATUS_KEY = "mcpplatform/status"
REPEAT_KEY = "mcpplatform/repeat"
RAN_AT_KEY = "mcpplatform/ranAt"

# In an ASGI scope's state, from a server that has a quicker way to send a plain JSON answer.
ANSWER_AT_ONCE = "mcpplatform.answer_at_once"
# The same, for a coroutine function that waits until the client has read most of that answer.
UNTIL_READ = "mcpplatform.until_read"
# The same, for a function that says whether the client has hung up, with no need to listen.
HAS_HUNG_UP = "mcpplatform.has_hung_up"
# The same, for one that says how many seconds ago the request reached this machine.
SINCE_ARRIVAL = "mcpplatform.since_arrival"


def completed(fields: JsonObject, meta: JsonObject) -> JsonObject:
    if "_meta" in fields:
        meta = {**fields["_meta"], **meta}
    return {"resultType": "complete", **fields, "_meta": meta}


def has_long_text(result: JsonObject) -> bool:
    """A quick sign of a large result, since structured content is also given as text."""
    try:
        return len(result["content"][0]["text"]) > PIECE_LENGTH
    except (LookupError, TypeError):
        return False


def error(request_id: RequestId | None, problem: ProtocolError) -> bytes:
    known_id = {} if request_id is None else {"id": request_id}
    return encode({"jsonrpc": "2.0", **known_id, "error": problem.to_wire()})


def notification(method: str, params: JsonObject) -> bytes:
    return encode({"jsonrpc": "2.0", "method": method, "params": params})


def text(message: str) -> JsonObject:
    return {"type": "text", "text": message}


def tool_error(message: str) -> JsonObject:
    return {"content": [text(message)], "isError": True}


def elicitation(message: str, schema: JsonObject) -> JsonObject:
    params = {"mode": "form", "message": str(message), "requestedSchema": schema}
    return {"method": "elicitation/create", "params": params}


def url_elicitation(message: str, url: str) -> JsonObject:
    params = {"mode": "url", "message": str(message), "url": url}
    return {"method": "elicitation/create", "params": params}


def confirmation(message: str) -> JsonObject:
    field = {CONFIRM_FIELD: {"type": "boolean", "title": "Confirm"}}
    return elicitation(message, {"type": "object", "properties": field, "required": [*field]})


def poll(run_id: str) -> str:
    """How a model is told to ask after a run."""
    return f'{RESULT_TOOL} with {{"run": "{run_id}"}}'


def without_none(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def after(listing: str, name: str) -> str:
    return urlsafe_b64encode(f"{listing}:{name}".encode()).decode()


def read(listing: str, cursor: str) -> str:
    try:
        owner, separator, name = b64decode(cursor, b"-_", validate=True).decode().partition(":")
    except ValueError:
        owner = separator = name = ""
    if owner != listing or not separator:
        raise ProtocolError("Invalid cursor. List again without one.")
    return name
