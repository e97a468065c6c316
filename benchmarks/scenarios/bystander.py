"""Beside each kind of bad call, another caller has no errors and keeps their p99, within 1 GB.

The memory cap is judged by the peak of resident memory, which is what a container is killed for.
A limit on the address space would count each thread's unused stack as well.
"""

import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from benchmarks import wrk
from benchmarks.options import OURS, Options
from benchmarks.report import InvalidRun, Report
from benchmarks.scenarios.isolation import TOOLS, send_unread
from benchmarks.scenarios.streams import SPARE_FILES, allow_open_files
from benchmarks.servers import Server, ours, private_postgres
from tests.support.wire import TASKS, Json, Wire

MEMORY_CAP_MB = 1024
MOST_SLOWDOWN = 3
WELL = {"read": "well_add", "write": "well_add_recorded"}
UNREAD = 200
ROW = {"sku": "A100001", "quantity": 3, "price": 9.95}
BODY_BYTES = 3_800_000
# Seconds. A refused caller comes back after this, as `Retry-After` asks.
RETRY_AFTER = 1
# For a case's calls to have arrived.
SETTLING_SECONDS = 1

Case = Callable[[Server], AbstractContextManager[None]]


@contextmanager
def _left_open(
    calls: list[Json], server: Server, *, until_answered: bool = False
) -> Iterator[None]:
    with Wire(server.web.url, server.key, TASKS) as wire, ExitStack() as stack:
        links = [stack.enter_context(send_unread(server, wire, params)) for params in calls]
        for link in links if until_answered else ():
            link.recv(1)
        yield


@contextmanager
def _repeated(
    tool: str, arguments: Json, callers: int, expected: bytes, server: Server
) -> Iterator[None]:
    """Each caller calls again once answered. Some reply must hold `expected`."""
    stop, seen = threading.Event(), threading.Event()
    with Wire(server.web.url, server.key) as wire:
        headers, body = wire.parts("tools/call", {"name": tool, "arguments": arguments})
        content = json.dumps(body).encode()

        def call() -> None:
            while not stop.is_set():
                reply = wire.http.post(wire.url, headers=headers, content=content)
                if expected in reply.content[:1000]:
                    seen.set()
                if reply.status_code != 200 or b"isError" in reply.content[:1000]:
                    stop.wait(RETRY_AFTER)

        with ThreadPoolExecutor(callers) as pool:
            calls = [pool.submit(call) for _ in range(callers)]
            try:
                yield
            finally:
                stop.set()
        for each in calls:
            each.result()
    if not seen.is_set():
        raise InvalidRun(f"No reply of {tool} held {expected!r}.")


def _in_four_toolsets(tool: str, **arguments: object) -> list[Json]:
    places = itertools.product(range(4), range(32))
    return [{"name": f"slow{n}_{tool}", "arguments": arguments} for n, _ in places]


def _rows(row: Json) -> Json:
    return {"rows": [row] * (BODY_BYTES // len(f"{json.dumps(row)}, "))}


def _on_postgres(seconds: int) -> dict[str, Case]:
    unread = [{"name": "large_read", "arguments": {"size": 2_000_000}}] * UNREAD
    tasks = _in_four_toolsets("query_then_work", seconds=SETTLING_SECONDS + len(WELL) * seconds)
    return {
        "128 tasks that query": partial(_left_open, tasks),
        "20 MB results": partial(_repeated, "large_write", {"size": 20_000_000}, 1, b"too large"),
        "8 MB results": partial(_repeated, "large_write", {"size": 8_000_000}, 1, b"xxxx"),
        "8 x 3.8 MB of rows": partial(_repeated, "large_rows", _rows(ROW), 8, b"A100001"),
        "8 x 3.8 MB of {}": partial(_repeated, "large_rows", _rows({}), 8, b"too many values"),
        f"{UNREAD} unread replies": partial(_left_open, unread, until_answered=True),
        "1e50000000": partial(_repeated, "large_pay", {"amount": "1e50000000"}, 8, b"exponent"),
        # These come last and have one round, since their threads never end.
        "128 hung reads": partial(_left_open, _in_four_toolsets("block")),
        "32 hung runs": partial(_left_open, [{"name": "stuck_block_again"}] * 32),
    }


def run(options: Options, report: Report) -> None:
    if OURS not in options.servers:
        return
    allow_open_files(UNREAD + SPARE_FILES)
    with private_postgres() as postgres, ours(postgres, tools=TOOLS, has_other=True) as server:
        _measure("PostgreSQL", server, _on_postgres(options.seconds), options, report)
    with ours(tools=TOOLS, has_other=True) as server:
        hung = partial(_left_open, [{"name": "stuck_block_atomic"}])
        _measure("SQLite", server, {"a hung atomic tool": hung}, options, report)


def _measure(
    database: str, server: Server, cases: dict[str, Case], options: Options, report: Report
) -> None:
    other = replace(server, key=server.other_key)
    for tool in WELL.values():
        wrk.add(other, tool, 1)
    for label, case in cases.items():
        quiet, beside = [], []
        try:
            for _ in range(1 if "hung" in label else options.samples):
                quiet.append(_round(f"{database}, quiet", other, options.seconds, report))
                with case(server):
                    time.sleep(SETTLING_SECONDS)
                    beside.append(_round(label, other, options.seconds, report))
        except InvalidRun as error:
            report.fail(f"bystander, {label}", error)
            continue
        for kind in WELL:
            p99s = [[each[kind] for each in rounds] for rounds in (beside, quiet)]
            report.ratios(f"  {kind} p99 / quiet", *p99s, at_most=MOST_SLOWDOWN)
    report.limit(f"{database}, peak RSS", server.web.peak_rss_mb(), "MB", at_most=MEMORY_CAP_MB)


def _round(label: str, server: Server, seconds: int, report: Report) -> dict[str, float]:
    """The other caller's p99 for each kind of call. Any error of theirs fails the scenario."""
    with Wire(server.web.url, server.key) as wire, ThreadPoolExecutor(1) as pool:
        watch = pool.submit(wire.result, "well_longest_pause", seconds=len(WELL) * seconds)
        before = server.cpu_seconds()
        p99 = {kind: wrk.add(server, tool, seconds).p99_ms for kind, tool in WELL.items()}
        cpu = server.cpu_seconds() - before
        held = 1000 * watch.result()["structuredContent"]["result"]
    figures = "   ".join(f"{kind} p99 {each:6.1f} ms" for kind, each in p99.items())
    memory = server.web.peak_rss_mb()
    report.row(label, f"{figures}   loop held {held:4.0f} ms   CPU {cpu:.1f} s   {memory:.0f} MB")
    return p99
