"""Calls through the platform to a runner, against peers that serve the same function."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

from benchmarks import wrk
from benchmarks.contest import alternate, compare, our_side
from benchmarks.options import OURS, Options
from benchmarks.report import Report
from benchmarks.runners import Runner, wait_until_served
from benchmarks.scenarios import read, recorded, workflow
from benchmarks.scenarios.idle import SETTLE_SECONDS
from benchmarks.servers import TOOLS, Server, private_postgres
from tests.support.deployment import Deployment
from tests.support.services import Postgres

TIMED_IMPORT = """
import time
began = time.perf_counter()
from mcpplatform import Context, Toolset
print(time.perf_counter() - began)
"""


def run(options: Options, report: Report) -> None:
    if OURS in options.servers:
        command = [sys.executable, "-c", TIMED_IMPORT]
        seconds = median(float(subprocess.check_output(command)) for _ in range(options.samples))
        report.limit("importing the SDK", seconds, "s", at_most=0.3)
    with private_postgres() as postgres, _platform_and_runner(postgres) as server:
        assert server.worker
        if OURS in options.servers:
            time.sleep(SETTLE_SECONDS)
            report.limit("idle runner, RSS", server.worker.rss_mb(), "MB", at_most=50)
        for style, tool in read.TOOLS.items():
            load = partial(wrk.add, tool=tool)
            read.against_the_sdk(style, server, load, options, report, at_least=2)
        load = partial(recorded.recorded_calls, tool="add_workflow")
        sides = [our_side("1 step, def", server, load), workflow.restate_side("1 step")]
        our, their = alternate(sides, options, report)
        compare("our workflow / Restate's", our, their, report, at_least=1)


@contextmanager
def _platform_and_runner(postgres: Postgres) -> Iterator[Server]:
    """Default settings, with a key for the caller and a secret for the runner."""
    with Deployment(database_url=postgres.create_database()) as deployment:
        deployment.migrate()
        deployment.add_user("bench", "bench")
        key = deployment.key("bench")
        with Runner(deployment, "bench", TOOLS) as runner:
            replica, web = runner.start(), deployment.serve()
            wait_until_served(replica, web.url, key, "add")
            yield Server(
                web,
                replica,
                key,
                deployment.database_url,
                services=[postgres],
                arrangement="one serve process on PostgreSQL, and one runner",
            )
