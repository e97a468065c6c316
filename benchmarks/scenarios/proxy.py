"""A read-only `add(a, b)` through a proxy. Both stand before one server on the official SDK."""

from functools import partial

from benchmarks import wrk
from benchmarks.contest import Contender, measure
from benchmarks.options import OURS, Options
from benchmarks.report import Report
from benchmarks.servers import ASGI_SERVERS, ours, peer

TOOL = "add_async"
CLIENTS = {"a client a request": {}, "one shared client": {"SHARED_CLIENT": "1"}}


def run(options: Options, report: Report) -> None:
    def rate(contender: Contender, tool: str) -> float | None:
        return measure(
            contender, lambda server, seconds: wrk.add(server, tool, seconds), options, report
        )

    with peer("sdk_app", ASGI_SERVERS["uvicorn"]) as upstream:
        url = f"{upstream.web.url}/mcp"
        commands = [f"upstream add up {url} --team bench", f"upstream mark up {TOOL} --read-only"]
        serve = partial(ours, commands=commands)
        our = rate(Contender(OURS, "upstream", {"serve": serve}), f"up_{TOOL}")
        fastmcp = {}
        for clients, env in CLIENTS.items():
            arrangements = {
                name: partial(peer, "fastmcp_proxy_app", command, env | {"UPSTREAM_URL": url})
                for name, command in ASGI_SERVERS.items()
            }
            fastmcp[clients] = rate(Contender("fastmcp", clients, arrangements), TOOL)

    for clients, theirs in fastmcp.items():
        report.ratio(f"ours / FastMCP's proxy with {clients}", our, theirs, at_least=2)
