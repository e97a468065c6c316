"""`tools/list` of 500 tools. The rate is of whole listings, however many pages one takes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks import wrk
from benchmarks.contest import Contender, measure, on_each
from benchmarks.options import OURS, Options
from benchmarks.report import InvalidRun, Report
from benchmarks.servers import ASGI_SERVERS, WSGI_SERVERS, Server
from tests.support.deployment import Deployment
from tests.support.wire import Wire

TOOLS = Path(__file__).parents[1] / "many_tools.py"
COUNT = 500
PEERS = {
    "django-mcpz": (WSGI_SERVERS, "mcpz_app"),
    "sdk": (ASGI_SERVERS, "sdk_app"),
    "fastmcp": (ASGI_SERVERS, "fastmcp_app"),
}


def run(options: Options, report: Report) -> None:
    detail, env = f"{COUNT} tools", {"MANY_TOOLS": str(COUNT)}
    our = measure(Contender(OURS, detail, {"serve": _ours}), list_all, options, report)
    theirs = [
        measure(Contender(name, detail, on_each(*how, env)), list_all, options, report)
        for name, how in PEERS.items()
    ]
    fastest = max(filter(None, theirs), default=None)
    report.ratio("ours / the fastest peer", our, fastest, at_least=5)


def list_all(server: Server, seconds: int, count: int = COUNT) -> wrk.Round:
    sizes, names, params = {}, set(), {}
    with Wire(server.web.url, server.key) as wire:
        while params is not None:
            headers, body = wire.parts("tools/list", params)
            request = json.dumps(body | {"id": 1})
            reply = wire.http.post(wire.url, headers=headers, content=request).raise_for_status()
            page = reply.json()["result"]
            sizes[request] = len(reply.content)
            names |= {tool["name"] for tool in page["tools"]}
            params = {"cursor": cursor} if (cursor := page.get("nextCursor")) else None
    if missing := {f"find_{number}" for number in range(count)} - names:
        raise InvalidRun(f"The listing lacks {len(missing)} tools.")
    pages = wrk.list_pages(server, headers, sizes, seconds)
    return replace(pages, calls=pages.calls // len(sizes))


@contextmanager
def _ours() -> Iterator[Server]:
    with Deployment([TOOLS], env={"MANY_TOOLS": str(COUNT)}) as deployment:
        deployment.add_user("bench", "bench")
        yield Server(deployment.serve(), key=deployment.key("bench"))
