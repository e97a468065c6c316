"""A call to the model on a tool's behalf, counted against the team that owns the tool."""

import asyncio
import time
from concurrent.futures import Future

from django.db import connection

from apps.authoring import Caller, Completion, LlmError
from apps.catalog.operations import Operation
from apps.engine import gateway
from apps.protocol.wire import JsonObject
from apps.runtime import loop
from apps.traffic import counters
from apps.traffic.counters import Dimensions
from apps.traffic.signals import LlmUse


def start(request: JsonObject, operation: Operation, caller: Caller) -> "Future[Completion]":
    """From any thread or loop. Cancelling the future drops the request."""
    home = loop.home_database.get() if asyncio._get_running_loop() else connection
    if home and home.in_atomic_block:
        # On SQLite it would hold up every other write for as long as the model takes.
        raise RuntimeError(
            "llm was called inside a transaction. Call it before the atomic step or edit()."
        )
    heading = Dimensions(
        user_id=caller.user_id,
        team=operation.toolset.team,
        toolset=operation.toolset.name,
        tool=operation.name,
        method=operation.method,
    )
    return asyncio.run_coroutine_threadsafe(_counted(request, heading), loop.current())


async def _counted(request: JsonObject, heading: Dimensions) -> Completion:
    began, outcome = time.monotonic(), "cancelled"
    try:
        completion = await gateway.complete(request)
        # An empty answer is paid for too.
        counters.add(heading._replace(signal=LlmUse.INPUT_TOKENS.value), completion.input_tokens)
        counters.add(heading._replace(signal=LlmUse.OUTPUT_TOKENS.value), completion.output_tokens)
        if not completion.text.strip():
            why = ", because it ran out of tokens" if completion.truncated else ""
            raise LlmError(f"The model's answer was empty{why}.")
        outcome = "ok"
        return completion
    except Exception:
        outcome = "error"
        raise
    finally:
        call = heading._replace(signal=LlmUse.CALLS.value, outcome=outcome)
        counters.count(call, time.monotonic() - began)
