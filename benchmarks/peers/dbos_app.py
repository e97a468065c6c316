"""The official SDK around a one-step DBOS workflow: a `def` or an `async def`, as asked."""

import os

from dbos import DBOS
from mcp.server.mcpserver import MCPServer

DBOS(
    config={
        "name": "bench",
        "system_database_url": os.environ["DATABASE_URL"],
        # More than the load's connections, so that no call queues for one.
        "sys_db_pool_size": 40,
        "log_level": "ERROR",
        "enable_otlp": False,
    }
)
server = MCPServer("bench", log_level="ERROR")


@DBOS.step()
def total(a: int, b: int) -> int:
    return a + b


@DBOS.workflow()
def add(a: int, b: int) -> int:
    return total(a, b)


@DBOS.step()
async def total_async(a: int, b: int) -> int:
    return a + b


@DBOS.workflow()
async def add_async(a: int, b: int) -> int:
    return await total_async(a, b)


server.tool(name="add_workflow")({"def": add, "async def": add_async}[os.environ["WORKFLOW"]])
DBOS.launch()
app = server.streamable_http_app(json_response=True, stateless_http=True)
