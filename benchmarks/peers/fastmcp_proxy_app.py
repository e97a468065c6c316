"""FastMCP's proxy to the server at UPSTREAM_URL, stateless and answering in JSON.

By default it makes a client for each request. With SHARED_CLIENT, all use one that stays open.
"""

import os
from contextlib import asynccontextmanager

from fastmcp import Client
from fastmcp.server import create_proxy
from fastmcp.server.providers.proxy import FastMCPProxy

url = os.environ["UPSTREAM_URL"]
client = Client(url)


@asynccontextmanager
async def connected(_server):
    async with client:
        yield {}


if os.environ.get("SHARED_CLIENT"):
    server = FastMCPProxy(client_factory=lambda: client, name="bench", lifespan=connected)
else:
    server = create_proxy(url)
app = server.http_app(json_response=True, stateless_http=True)
