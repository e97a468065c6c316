"""Our cluster (PostgreSQL, Redis and one worker) against FastMCP's tasks on Redis."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks import wrk
from benchmarks.contest import Contender, Start, measure
from benchmarks.options import OURS, Options
from benchmarks.report import InvalidRun, Report
from benchmarks.servers import ASGI_SERVERS, Server, ours, peer, private_postgres, private_redis
from tests.support.wire import TASKS, Wire

COMPLETION_TIMEOUT = 120.0
POLL_INTERVAL = 0.02
POLLED_TASKS = 200
DELAY_SAMPLES = 30
# Long enough for a worker to go back to sleep between two samples.
IDLE_SECONDS = 0.1

# How many tasks FastMCP runs at once: (in its web process, in a second process).
FASTMCP_WORKERS = {"own worker": (100, 0), "separate worker": (0, 100), "both workers": (10, 100)}


def run(options: Options, report: Report) -> None:
    cluster: dict[str, Start] = {"serve and worker": _cluster}
    fastmcp: dict[str, Start] = {
        f"{name}, {workers}": partial(_fastmcp, command, *slots)
        for name, command in ASGI_SERVERS.items()
        for workers, slots in FASTMCP_WORKERS.items()
    }
    for detail, load in {"created and completed": _complete, "tasks/get": _get}.items():
        our = measure(Contender(OURS, detail, cluster), load, options, report)
        their = measure(Contender("fastmcp", detail, fastmcp), load, options, report)
        report.ratio(f"{detail}, ours / FastMCP", our, their, at_least=2)

    if OURS in options.servers:
        with _cluster() as server:
            report.limit("ours, call to start when idle", _delay_ms(server), "ms", at_most=50)


@contextmanager
def _cluster() -> Iterator[Server]:
    with private_postgres() as postgres, private_redis() as redis, ours(postgres, redis) as server:
        yield server


@contextmanager
def _fastmcp(command: str, own_slots: int, separate_slots: int) -> Iterator[Server]:
    with private_redis() as redis, ExitStack() as stack:

        def start(slots: int) -> Server:
            env = {"FASTMCP_DOCKET_URL": redis.url, "FASTMCP_DOCKET_CONCURRENCY": str(slots)}
            return stack.enter_context(peer("fastmcp_tasks_app", command, env))

        # A second server that gets no calls is its worker command, but on the faster uvloop.
        worker = start(separate_slots).web if separate_slots else None
        yield replace(start(own_slots), worker=worker)


def _complete(server: Server, seconds: int) -> wrk.Round:
    """Create tasks for `seconds`, and stop the clock only when they have all completed."""
    created, task_ids = wrk.create_tasks(server, seconds)
    load_ended = time.time()
    if len(set(task_ids)) != created.calls:
        raise InvalidRun(f"{created.calls} calls made {len(set(task_ids))} distinct tasks.")
    with _client(server) as wire:
        _await_start_time(wire, task_ids[-1])
        newest_completed = time.time()
        # Reading every task is slow, so it is off the clock. A straggler counts by its own stamp.
        last_started = max(_await_start_time(wire, task_id) for task_id in reversed(task_ids))
    backlog = max(newest_completed, last_started) - load_ended
    return replace(created, seconds=created.seconds + backlog)


def _get(server: Server, seconds: int) -> wrk.Round:
    with _client(server) as wire:
        task_ids = [_create(wire) for _ in range(POLLED_TASKS)]
        for task_id in task_ids:
            _await_start_time(wire, task_id)
    return wrk.get_tasks(server, task_ids, seconds)


def _delay_ms(server: Server) -> float:
    delays = []
    with _client(server) as wire:
        for _ in range(DELAY_SAMPLES):
            sent = time.time()
            task_id = _create(wire)
            # Polling at once would compete with the work that is being timed.
            time.sleep(IDLE_SECONDS)
            delays.append(_await_start_time(wire, task_id) - sent)
    return median(delays) * 1000


def _client(server: Server) -> Wire:
    return Wire(server.web.url, server.key, TASKS)


def _create(wire: Wire) -> str:
    reply = wire.call("stamp", {"n": time.time_ns() // 1000})
    if reply.get("result", {}).get("resultType") != "task":
        raise InvalidRun(f"Expected a task, and got {reply}")
    return str(reply["result"]["taskId"])


def _await_start_time(wire: Wire, task_id: str) -> float:
    """Wait for the task to complete, and return the time at which its body started."""
    deadline = time.monotonic() + COMPLETION_TIMEOUT
    while True:
        reply = wire.request("tasks/get", {"taskId": task_id})
        match reply.get("result"):
            case {"status": "completed", "result": {"structuredContent": {"started": started}}}:
                return float(started)
            case {"status": "working"} if time.monotonic() < deadline:
                time.sleep(POLL_INTERVAL)
            case _:
                raise InvalidRun(f"A task did not complete: {reply}")
