"""A read-only `add(a, b)` from a client of 2025-11-25."""

from collections.abc import Mapping
from functools import partial

from benchmarks import wrk
from benchmarks.contest import Contender, Start, measure
from benchmarks.options import OURS, Options
from benchmarks.report import Report
from benchmarks.scenarios.read import TOOLS
from benchmarks.servers import ASGI_SERVERS, Server, ours, peer


def run(options: Options, report: Report) -> None:
    def rate(name: str, style: str, arrangements: Mapping[str, Start]) -> float | None:
        def load(server: Server, seconds: int) -> wrk.Round:
            return wrk.add_in_session(server, TOOLS[style], seconds)

        return measure(Contender(name, style, arrangements), load, options, report)

    # Stateless is the SDK's fastest way, and its only one that works on several instances.
    sdk = {name: partial(peer, "sdk_app", command) for name, command in ASGI_SERVERS.items()}
    for style in TOOLS:
        our, their = rate(OURS, style, {"serve": ours}), rate("sdk", style, sdk)
        report.ratio(f"our {style} / the SDK's", our, their, at_least=3)
