"""A read-only `add(a, b)`: what the endpoint itself costs."""

from collections.abc import Mapping

from benchmarks import wrk
from benchmarks.contest import Contender, Start, measure, on_each
from benchmarks.options import OURS, Options
from benchmarks.report import Report
from benchmarks.servers import ASGI_SERVERS, WSGI_SERVERS, Server, ours

TOOLS = {"async def": "add_async", "def": "add"}


def run(options: Options, report: Report) -> None:
    def rate(name: str, style: str, arrangements: Mapping[str, Start]) -> float | None:
        def load(server: Server, seconds: int) -> wrk.Round:
            return wrk.add(server, TOOLS[style], seconds)

        return measure(Contender(name, style, arrangements), load, options, report)

    our = {style: rate(OURS, style, {"serve": ours}) for style in TOOLS}
    mcpz = rate("django-mcpz", "def", on_each(WSGI_SERVERS, "mcpz_app"))
    sdk = {style: rate("sdk", style, on_each(ASGI_SERVERS, "sdk_app")) for style in TOOLS}
    for style in TOOLS:
        rate("fastmcp", style, on_each(ASGI_SERVERS, "fastmcp_app"))

    report.ratio("our async def / django-mcpz", our["async def"], mcpz, at_least=2)
    report.ratio("our def / the SDK's def", our["def"], sdk["def"], at_least=5)
    report.ratio("our def / django-mcpz", our["def"], mcpz, at_least=1.3)
