"""The server's own changes to how uvicorn treats a connection."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import uvicorn

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("mcp")]  # Which sets Django up.

PROTOCOL = "mcpplatform.http:Protocol"
KEEP_ALIVE = 0.3


async def echo(scope, receive, send):
    from apps.endpoint.exchange import Exchange

    exchange = Exchange(scope, receive, send)
    body = await exchange.read_body(10**8)
    if body == b"slow":
        await asyncio.sleep(3 * KEEP_ALIVE)
    await exchange.respond(200, body)


@asynccontextmanager
async def connection():
    options = {"lifespan": "off", "log_config": None, "timeout_keep_alive": KEEP_ALIVE}
    server = uvicorn.Server(uvicorn.Config(echo, port=0, http=PROTOCOL, **options))
    serving = asyncio.create_task(server.serve())
    while not server.started:
        await asyncio.sleep(0.01)
    reader, writer = await asyncio.open_connection(*server.servers[0].sockets[0].getsockname())
    try:
        async with asyncio.timeout(30):
            yield reader, writer
    finally:
        writer.close()
        server.should_exit = True
        await serving


def post(body, more=b""):
    return b"POST / HTTP/1.1\r\nhost: x\r\n%bcontent-length: %d\r\n\r\n%b" % (more, len(body), body)


async def read_reply(reader):
    status, *lines = (await reader.readuntil(b"\r\n\r\n")).strip().split(b"\r\n")
    headers = dict(line.split(b": ", 1) for line in lines)
    assert status == b"HTTP/1.1 200 OK"
    assert b"date" in headers
    return headers, await reader.readexactly(int(headers[b"content-length"]))


def test_pipelined_requests_of_any_size_are_answered_in_order():
    bodies = [b"one", b"x" * 3_000_000, b"three", b"y" * 70_000, b"five"]

    async def scene():
        async with connection() as (reader, writer):
            writer.write(b"".join(map(post, bodies)))
            return [(await read_reply(reader))[1] for _ in bodies]

    assert asyncio.run(scene()) == bodies


def test_a_client_that_asks_to_close_is_told_so():
    async def scene():
        async with connection() as (reader, writer):
            writer.write(post(b"bye", b"connection: close\r\n"))
            return await read_reply(reader)

    headers, body = asyncio.run(scene())
    assert (headers[b"connection"], body) == (b"close", b"bye")


def test_a_connection_is_closed_when_idle_and_never_during_a_slow_call():
    async def scene():
        async with connection() as (reader, writer):
            writer.write(post(b"slow"))
            return (await read_reply(reader))[1], await reader.read()

    assert asyncio.run(scene()) == (b"slow", b"")


def test_a_request_whose_head_never_ends_loses_its_connection():
    async def scene():
        async with connection() as (reader, writer):
            writer.write(b"POST / HTTP/1.1\r\nhost: ")
            return await reader.read()

    assert asyncio.run(scene()) == b""
