"""Results as they are sent and stored: within their limit, and with a large value kept once."""

from contextlib import suppress

from mcpplatform import time_slices
from mcpplatform.authoring import ToolError
from mcpplatform.protocol import replies, sizes, wire
from mcpplatform.protocol.wire import Json, JsonObject

# A smaller result is not worth the work, and is easier to read in a journal.
LARGE_BYTES = 16 * 1024

_STRUCTURED = "structuredContent"


def bounded(result: JsonObject, *, writes: bool) -> JsonObject:
    """`result`, if it is within the limit. If not, a write still succeeds and a read fails."""
    is_long = replies.has_long_text(result)
    size = sum(map(len, time_slices.pieces(result))) if is_long else len(wire.encode(result))
    if size <= sizes.MAX_RESULT_BYTES:
        return result
    detail = sizes.excess(size, sizes.MAX_RESULT_BYTES)
    if writes:
        return sizes.done_without_result(detail)
    raise ToolError(f"The result was too large to send: {detail}. Ask for less at a time.")


def is_large(result: JsonObject) -> bool:
    return replies.has_long_text(result) or len(wire.encode(result)) > LARGE_BYTES


def pack(result: JsonObject) -> Json:
    """`result` without its structured content, if its first text says exactly the same.

    The packed form is an array, which no result is: the rest, the key that wraps the value if any
    does, and whether the text is JSON.
    """
    match result:
        case {"content": [{"text": str(text)}, *_], "structuredContent": dict(structured)}:
            if len(text) < LARGE_BYTES // 2:
                return result
        case _:
            return result
    rest = result | {_STRUCTURED: None}  # It keeps its place, since digests depend on the order.
    key = next(iter(structured)) if len(structured) == 1 else None
    if key is not None and structured[key] == text:
        return [rest, key, False]
    whole = time_slices.encode(structured)
    with suppress(ValueError, RecursionError):
        for respell in (str.encode, lambda text: wire.encode(wire.decode_exact(text))):
            if (said := respell(text)) == whole:
                return [rest, None, True]
            if key is not None and whole == b"{%b:%b}" % (wire.encode(key), said):
                return [rest, key, True]
    return result


def unpack(stored: Json) -> Json:
    if not isinstance(stored, list):
        return stored
    rest, key, is_json = stored
    text = rest["content"][0]["text"]
    value = wire.decode_exact(text) if is_json else text
    return rest | {_STRUCTURED: value if key is None else {key: value}}
