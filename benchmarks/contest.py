"""Measures a server in the fastest of its arrangements: a trial of each, then the rounds."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from statistics import median

from benchmarks.options import Options
from benchmarks.report import InvalidRun, Report
from benchmarks.servers import Server, peer
from benchmarks.wrk import Round

WARM_UP_SECONDS = 1
TRIAL_SECONDS = 2

Start = Callable[[], AbstractContextManager[Server]]
Load = Callable[[Server, int], Round]


@dataclass(frozen=True)
class Contender:
    server: str
    detail: str
    # Which one is fastest depends on the machine, so none is chosen in advance.
    arrangements: Mapping[str, Start]

    @property
    def label(self) -> str:
        return f"{self.server}, {self.detail}"


def on_each(
    commands: Mapping[str, str], module: str, env: Mapping[str, str] | None = None
) -> dict[str, Start]:
    return {name: partial(peer, module, command, env) for name, command in commands.items()}


def measure(contender: Contender, load: Load, options: Options, report: Report) -> float | None:
    """Print the contender's row and return its median rate, or `None` if it was left out."""
    if contender.server not in options.servers:
        return None
    try:
        arrangement = _fastest(contender.arrangements, load)
        with contender.arrangements[arrangement]() as server:
            load(server, WARM_UP_SECONDS)
            rounds = [load(server, options.seconds) for _ in range(options.repeat)]
            rss = server.rss_mb()
    except InvalidRun as error:
        raise InvalidRun(f"{contender.label}: {error}") from error
    rate = median(each.rate for each in rounds)
    p99 = median(each.p99_ms for each in rounds)
    report.rate(contender.label, rate, p99, rss, arrangement)
    return rate


def _fastest(arrangements: Mapping[str, Start], load: Load) -> str:
    def trial(name: str) -> float:
        with arrangements[name]() as server:
            load(server, WARM_UP_SECONDS)
            return load(server, TRIAL_SECONDS).rate

    return max(arrangements, key=trial) if len(arrangements) > 1 else next(iter(arrangements))
