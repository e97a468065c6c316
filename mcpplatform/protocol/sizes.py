"""How large what a tool sends may be. The limits are fixed, so that runners agree on them."""

from mcpplatform.protocol import replies, wire
from mcpplatform.protocol.wire import Json, JsonObject

MAX_RESULT_BYTES = MAX_STEP_BYTES = 16 * 1024 * 1024
# Of a round of questions, or of a message to approvers, beyond the call's own arguments.
MAX_QUESTION_BYTES = 1024 * 1024
MAX_LOG_BYTES = 256 * 1024
MAX_PROGRESS_LENGTH = 10_000
MAX_ERROR_LENGTH = 100_000

_NOT_KEPT = "The call completed, so do not make it again. Its result was too large to keep: "


def excess(size: int, limit: int) -> str:
    return f"{size:,} bytes, over the limit of {limit:,}"


def done_without_result(detail: str) -> JsonObject:
    """A success, since an error would have the call repeated."""
    return {"content": [replies.text(f"{_NOT_KEPT}{detail}.")]}


def is_done_without_result(result: JsonObject) -> bool:
    match result:
        case {"content": [{"text": str(text)}]}:
            return text.startswith(_NOT_KEPT)
    return False


def shortened(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    note = f"… (cut from {len(text):,} characters)"
    return text[: length - len(note)] + note


def log_data(data: Json) -> Json:
    """`data`, or the start of it as text. The result is within the limit, escapes and all."""
    if len(encoded := wire.encode(data)) <= MAX_LOG_BYTES:
        return data
    return shortened(data if isinstance(data, str) else encoded.decode(), MAX_LOG_BYTES // 8)
