"""The official SDK, stateless and answering in JSON."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("bench", log_level="ERROR")


@server.tool()
async def add_async(a: int, b: int) -> int:
    return a + b


@server.tool()
def add(a: int, b: int) -> int:
    return a + b


app = server.streamable_http_app(json_response=True, stateless_http=True)
