"""The server's own changes to how uvicorn treats a connection."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest
import uvicorn

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("mcp")]  # Which sets Django up.

PROTOCOL = "mcpplatform.http:Protocol"
KEEP_ALIVE = 0.3
FLOOD = 30_000_000  # More than the sockets buffer.


async def echo(scope, receive, send):
    from mcpplatform.apps.endpoint import bodies
    from mcpplatform.apps.endpoint.exchange import Exchange

    exchange = Exchange(scope, receive, send)
    body = await bodies.read(exchange, 10**8)
    if body == b"slow":
        await asyncio.sleep(3 * KEEP_ALIVE)
    await exchange.respond(200, b"x" * FLOOD if body == b"flood" else body)


@asynccontextmanager
async def connection(keep_alive=KEEP_ALIVE):
    options = {"lifespan": "off", "log_config": None, "timeout_keep_alive": keep_alive}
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
        async with connection(keep_alive=60) as (reader, writer):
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


@pytest.mark.parametrize("start", [b"POST / HTTP/1.1\r\nhost: ", post(b"body")[:-1]])
def test_a_request_that_never_ends_loses_its_connection(start):
    async def scene():
        async with connection() as (reader, writer):
            writer.write(start)
            return await reader.read()

    assert asyncio.run(scene()) == b""


def test_a_client_that_stops_reading_loses_its_connection():
    async def scene():
        async with connection() as (_, writer):
            writer.write(post(b"flood"))
            while not writer.is_closing():  # Only a write finds out.
                writer.write(b"\r\n")
                await asyncio.sleep(0.05)
            with pytest.raises(ConnectionError):
                await writer.wait_closed()

    asyncio.run(scene())


def test_headers_without_end_are_cut_off():
    async def scene():
        sent = 0
        async with connection(keep_alive=60) as (_, writer):
            writer.write(b"POST / HTTP/1.1\r\nx: ")
            with suppress(ConnectionError):
                while sent < FLOOD:
                    writer.write(b"x" * 50_000)
                    await writer.drain()
                    sent += 50_000
        return sent

    assert asyncio.run(scene()) < FLOOD


def test_an_offer_of_http_2_is_declined_and_its_request_served():
    offer = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AA\r\n"
    bodies = [b"one", b"x" * 300_000, b""]

    async def scene():
        async with connection(keep_alive=60) as (reader, writer):
            writer.write(b"".join(post(body, offer) for body in bodies))
            return [(await read_reply(reader))[1] for _ in bodies]

    assert asyncio.run(scene()) == bodies


def test_a_client_that_expects_100_continue_gets_it_and_then_its_answer():
    async def scene():
        async with connection(keep_alive=60) as (reader, writer):
            writer.write(post(b"late", b"expect: 100-continue\r\n")[:-4])
            go_on = await reader.readuntil(b"\r\n\r\n")
            writer.write(b"late")
            return go_on.strip(), (await read_reply(reader))[1]

    assert asyncio.run(scene()) == (b"HTTP/1.1 100 Continue", b"late")
