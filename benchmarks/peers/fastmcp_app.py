"""FastMCP, stateless and answering in JSON."""

from fastmcp import FastMCP

server = FastMCP("bench")


@server.tool
async def add_async(a: int, b: int) -> int:
    return a + b


@server.tool
def add(a: int, b: int) -> int:
    return a + b


app = server.http_app(json_response=True, stateless_http=True)
