"""Toolsets that hang or are slow, beside one that is well."""

import asyncio
import threading
import time

from asgiref.sync import sync_to_async

from mcpplatform import Toolset

SLOW_SECONDS = 0.5

well = Toolset("well", team="bench")
stuck = Toolset("stuck", team="bench")
# Together their caps are more than the process's, so that the process itself has to shed.
slow0, slow1, slow2, slow3, slow4 = SLOW = [Toolset(f"slow{n}", team="bench") for n in range(5)]


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def add_async(a: int, b: int) -> int:
    """Add two numbers, by way of both kinds of thread."""
    return await asyncio.to_thread(add, await sync_to_async(add)(a, 0), b)


def add_slowly(a: int, b: int) -> int:
    """Add two numbers, holding a thread."""
    time.sleep(SLOW_SECONDS)
    return a + b


def block() -> None:
    """Hold a thread for ever."""
    threading.Event().wait()


async def hang(how: str) -> None:
    """Wait for ever."""
    if how == "await":
        await asyncio.Event().wait()
    await (asyncio.to_thread(block) if how == "to_thread" else sync_to_async(block)())


async def probe() -> None:
    """Answer at once, if the toolset has room."""


well.tool(add, read_only=True)
well.tool(add_async, read_only=True)
well.tool(add, name="add_recorded")
stuck.tool(block, read_only=True)
stuck.tool(block, name="block_recorded")
stuck.tool(probe, read_only=True)
stuck.tool(hang, read_only=True)
for each in SLOW:
    each.tool(add_slowly, name="add", read_only=True)
