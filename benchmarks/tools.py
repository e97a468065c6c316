"""Our side of every scenario, written on the public API alone."""

import time

from pydantic import BaseModel

from mcpplatform import Toolset, Workflow

bench = Toolset("bench", team="bench", prefix="")


class Stamp(BaseModel):
    started: float


def total(a: int, b: int) -> int:
    return a + b


@bench.tool(read_only=True)
async def add_async(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@bench.tool(read_only=True)
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@bench.tool
def add_recorded(a: int, b: int) -> int:
    """Add two numbers, at most once."""
    return a + b


@bench.tool
def add_workflow(flow: Workflow, a: int, b: int) -> int:
    """Add two numbers in a workflow of one step."""
    return flow.step("add", total, a, b)


@bench.tool
def count_up(flow: Workflow, start: int, steps: int) -> int:
    """Add one to a number in each of many steps."""
    value = start
    for index in range(steps):
        value = flow.step(f"add-{index}", total, value, 1)
    return value


@bench.tool(task=True)
def stamp(n: int) -> Stamp:
    """Say when the task's body started."""
    return Stamp(started=time.time())
