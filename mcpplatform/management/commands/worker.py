import gc
import logging
import os
import signal
import socket
import sys
from typing import Any

from django.conf import settings
from django.core.management import CommandError, CommandParser

from apps.engine.background import Runner
from apps.engine.process import Engine
from apps.engine.visits import DEFAULT_QUEUE
from mcpplatform.management.base import PlatformCommand, add_tools_option

DEFAULT_CONCURRENCY = 32

logger = logging.getLogger("mcpplatform.worker")


class Command(PlatformCommand):
    help = "Execute background runs, as a Celery worker."
    requires_system_checks = ["toolsets", "models"]

    def add_arguments(self, parser: CommandParser) -> None:
        add_tools_option(parser)
        parser.add_argument("--queue", action="append", help="a queue to serve; repeatable")
        parser.add_argument(
            "--concurrency",
            type=int,
            default=DEFAULT_CONCURRENCY,
            help="runs at a time for each toolset (default: %(default)s)",
        )

    def run(self, **options: Any) -> None:
        if not settings.REDIS_URL:
            raise CommandError("A worker needs REDIS_URL. Without it, serve does the work itself.")
        if options["concurrency"] < 1:
            raise CommandError("--concurrency must be 1 or more.")
        named = ",".join(options["queue"] or [DEFAULT_QUEUE])
        queues = [name.strip() for name in named.split(",") if name.strip()]
        if not queues:
            raise CommandError("--queue needs the name of a queue.")
        runner = Runner(options["concurrency"], queues)
        engine = Engine(runner)
        # Steps can start before Celery has put its own handler in place.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            engine.start()
            _consume(engine, runner, queues)
        finally:
            engine.stop()


def _drain(engine: Engine) -> None:
    logger.info("Draining: steps in flight have %.0f s to finish.", engine.drain())


def _consume(engine: Engine, runner: Runner, queues: list[str]) -> None:
    from celery import signals

    from apps.engine import celery

    celery.runners.append(runner)
    gc.freeze()  # What is loaded by now lives for good, so the collector can skip it.
    # With a receiver here, Celery leaves logging as the settings have it.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_shutting_down.connect(lambda **_: _drain(engine), weak=False)
    signals.worker_ready.connect(
        lambda **_: logger.info("Worker ready for the queues %s.", ", ".join(queues)), weak=False
    )
    celery.app.Worker(
        hostname=f"{os.getpid()}@{socket.gethostname()}",
        queues=queues,
        pool="solo",
        concurrency=1,
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()
