"""FastMCP, stateless and answering in JSON."""

import os

from fastmcp import FastMCP

server = FastMCP("bench")


@server.tool
async def add_async(a: int, b: int) -> int:
    return a + b


@server.tool
def add(a: int, b: int) -> int:
    return a + b


for number in range(int(os.environ.get("MANY_TOOLS", 0))):

    @server.tool(name=f"find_{number}")
    def find(customer: str, tags: list[str], limit: int = 20, least: float = 0) -> int:
        """Count the orders of a customer that have all of these tags."""
        return limit


app = server.http_app(json_response=True, stateless_http=True)
