"""While one team's runner fails under load, another team's calls must not notice."""

import itertools
import json
import select
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg

from benchmarks import wrk
from benchmarks.contest import WARM_UP_SECONDS
from benchmarks.options import OURS, Options
from benchmarks.report import InvalidRun, Report
from benchmarks.runners import Runner, wait_until_served
from benchmarks.scenarios.streams import SPARE_FILES, allow_open_files
from benchmarks.servers import Server, private_postgres
from tests.support.deployment import Deployment, Process
from tests.support.services import HOST, STOP_TIMEOUT, eventually
from tests.support.wire import Wire

TOOLS = Path(__file__).with_name("runner_isolation_tools.py")
CALLS = {"reads": "add", "recorded": "add_recorded"}
QUIET = "quiet"
FAULTS = ("kill", "segfault", "SIGSTOP", "hang", "spin")
# To the failing team, answered or not, so that a quiet round has the same load as the others.
CALLS_A_SECOND = 100
STRIKE_AFTER = 0.3  # Seconds into a round, when both teams have calls in progress.
LATEST_ANSWER = 0.3  # Seconds, from a runner that is well.

_operands = itertools.count(1)


def run(options: Options, report: Report) -> None:
    if OURS not in options.servers:
        return
    allow_open_files(2 * CALLS_A_SECOND * options.seconds + SPARE_FILES)
    p99: dict[tuple[str, str], list[float]] = defaultdict(list)
    calls = 0
    with _two_teams() as teams:
        for tool in CALLS.values():
            teams.measure(QUIET, tool, WARM_UP_SECONDS)
        for _, kind, fault in itertools.product(range(options.repeat), CALLS, (QUIET, *FAULTS)):
            try:
                measured = teams.measure(fault, CALLS[kind], options.seconds)
            except (InvalidRun, TimeoutError) as error:
                raise InvalidRun(f"{kind}, {fault}: {error}") from error
            p99[kind, fault].append(measured.p99_ms)
            calls += measured.calls
        in_doubt = teams.count_runs("well", "in_doubt")
    # One error would have ended the scenario.
    report.row("the other team's calls, all right", f"{calls:8,}")
    report.limit("its runs in doubt", in_doubt, "runs", at_most=0)
    for kind in CALLS:
        quiet = p99[kind, QUIET]
        report.row(f"{kind}, quiet p99", ", ".join(f"{each:8.2f} ms" for each in quiet))
        for fault in FAULTS:
            report.ratios(f"{kind}, p99 beside {fault} / quiet", p99[kind, fault], quiet, at_most=2)


class _Teams:
    """The team `well` is measured, and the faults strike the runner of the team `sick`."""

    def __init__(self, deployment: Deployment, well: Runner, sick: Runner) -> None:
        self._directory, self._sick = deployment.directory, sick
        self._fault_file = self._directory / "sick"
        self._key = deployment.key("bench")
        healthy, self._replica = self._start(well, "well"), self._start(sick, "sick")
        self._server = Server(deployment.serve(), healthy, self._key, deployment.database_url)
        wait_until_served(healthy, self._server.web.url, self._key, "well_add")
        wait_until_served(self._replica, self._server.web.url, self._key, "sick_add")

    def measure(self, fault: str, tool: str, seconds: int) -> wrk.Round:
        done = threading.Event()
        with ExitStack() as links, ThreadPoolExecutor() as threads:
            sending = threads.submit(self._call_sick_team, links, done)
            striking = threads.submit(self._strike, fault)
            try:
                measured = wrk.add(self._server, f"well_{tool}", seconds)
            finally:
                done.set()
            striking.result()
            sent = sending.result()
            if fault == QUIET:
                if wrong := sum(not _is_right(link, total) for link, total in sent):
                    raise InvalidRun(f"{wrong} of {len(sent)} calls failed before any fault.")
                return measured
            self._require_struck(fault, sent[-1][0])
        self._recover()
        return measured

    def count_runs(self, team: str, *statuses: str) -> int:
        assert self._server.database_url
        query = "SELECT count(*) FROM mcp_runs_run WHERE team = %s AND status = ANY(%s)"
        with psycopg.connect(self._server.database_url) as connection:
            [(count,)] = connection.execute(query, [team, list(statuses)])
        return int(count)

    def _start(self, runner: Runner, team: str) -> Process:
        return runner.start(env={"TEAM": team, "FAULT_FILE": str(self._directory / team)})

    def _call_sick_team(
        self, links: ExitStack, done: threading.Event
    ) -> list[tuple[socket.socket, int]]:
        """Reads and recorded calls in turn. Returns each connection, with its right answer."""
        sent: list[tuple[socket.socket, int]] = []
        began, tools = time.monotonic(), itertools.cycle(CALLS.values())
        with Wire(self._server.web.url, self._key) as wire:
            while not done.wait(began + len(sent) / CALLS_A_SECOND - time.monotonic()):
                arguments = {"a": next(_operands), "b": wrk.ADDEND}
                params = {"name": f"sick_{next(tools)}", "arguments": arguments}
                headers, body = wire.parts("tools/call", params)
                content = json.dumps(body)
                head = wrk.request_head(self._server, headers | {"Connection": "close"})
                link = socket.create_connection((HOST, self._server.web.port), STOP_TIMEOUT)
                links.enter_context(link)
                link.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
                sent.append((link, sum(arguments.values())))
        return sent

    def _strike(self, fault: str) -> None:
        time.sleep(STRIKE_AFTER)
        if fault == "kill":
            self._replica.kill()
        elif fault == "SIGSTOP":
            self._replica.pause()
        elif fault != QUIET:
            self._fault_file.write_text(fault)

    def _require_struck(self, fault: str, last_call: socket.socket) -> None:
        if fault in ("kill", "segfault"):
            is_struck = not self._replica.running
        else:
            is_answered = select.select([last_call], [], [], LATEST_ANSWER)[0]
            is_struck = self._replica.running and not is_answered
        if not is_struck:
            raise InvalidRun(f"The fault had no effect on its runner:\n{self._replica.log[-2000:]}")

    def _recover(self) -> None:
        """Leaves the next round no backlog."""
        self._replica.kill()
        self._fault_file.unlink(missing_ok=True)
        self._replica = self._start(self._sick, "sick")
        wait_until_served(self._replica, self._server.web.url, self._key, "sick_add")
        eventually(
            lambda: not self.count_runs("sick", "queued", "running", "waiting"),
            "the failed runner's runs to end",
        )


def _is_right(link: socket.socket, total: int) -> bool:
    with suppress(OSError), link.makefile("rb") as reply:
        return str(total).encode() in reply.read()
    return False


@contextmanager
def _two_teams() -> Iterator[_Teams]:
    with (
        private_postgres() as postgres,
        Deployment(database_url=postgres.create_database()) as deployment,
    ):
        deployment.migrate()
        deployment.add_user("bench", "well", "sick")
        with Runner(deployment, "well", TOOLS) as well, Runner(deployment, "sick", TOOLS) as sick:
            yield _Teams(deployment, well, sick)
