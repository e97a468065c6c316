"""FastMCP's tasks. The FASTMCP_DOCKET_* variables name its Redis and size its worker."""

import time

from fastmcp import FastMCP
from fastmcp_tasks import TasksExtension

server = FastMCP("bench")
server.add_extension(TasksExtension())


@server.tool(task=True)
async def stamp(n: int) -> dict[str, float]:
    return {"started": time.time()}


app = server.http_app(json_response=True, stateless_http=True)
