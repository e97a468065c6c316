"""The one tool that the platform itself offers. The engine answers it."""

from apps.authoring import ToolResult, Toolset

RESULT_TOOL = "platform_result"

platform = Toolset("platform")


@platform.tool(read_only=True, title="Result of a pending call")
def result(run: str) -> ToolResult:
    """Get the outcome of an earlier tool call that answered "pending".

    It waits up to 25 seconds, then gives the result, the call's next question, or "pending"
    again. It never repeats the call.

    Args:
        run: The run id (run_...) that the pending answer gave.
    """
    raise AssertionError("Only the signature is used: the engine looks the run up.")
