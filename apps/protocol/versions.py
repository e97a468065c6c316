"""Revisions of the protocol, and the names that it reserves."""

LATEST = "2026-07-28"
# Those that begin with a handshake, the newest first.
OLD = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")

TASKS = "io.modelcontextprotocol/tasks"
SERVER_INFO = "io.modelcontextprotocol/serverInfo"
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"

CALL_TOOL = "tools/call"
GET_PROMPT = "prompts/get"
READ_RESOURCE = "resources/read"
