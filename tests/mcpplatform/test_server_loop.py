import asyncio
import socket
import time
from contextlib import ExitStack

import pytest

from mcpplatform import server_loop

pytestmark = pytest.mark.once


class Greeter(asyncio.Protocol):
    def __init__(self, transports):
        self.transports = transports

    def connection_made(self, transport):
        self.transports.append(transport)
        transport.write(b"hello")


def run(main):
    with asyncio.Runner(loop_factory=server_loop.Loop) as runner, ExitStack() as stack:
        runner.run(main(stack))


async def serve_burst(stack, transports, count):
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Greeter(transports), "127.0.0.1", 0, backlog=count)
    stack.callback(server.close)
    stack.callback(lambda: [each.abort() for each in transports])
    address = server.sockets[0].getsockname()
    return server, [stack.enter_context(socket.create_connection(address, 5)) for _ in range(count)]


async def slow_turn():
    time.sleep(server_loop.ACCEPT_DELAY)
    await asyncio.sleep(0)


def test_a_busy_loop_accepts_all_who_wait_in_a_few_turns():
    async def main(stack):
        transports = []
        _, clients = await serve_burst(stack, transports, 100)
        for _ in range(12):
            await slow_turn()
        assert len(transports) == 100
        assert {client.recv(5) for client in clients} == {b"hello"}
        served = [each.get_extra_info("socket") for each in transports]
        assert all(each.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) for each in served)

    run(main)


def test_a_connection_that_is_made_after_the_server_closed_is_not_kept():
    async def main(stack):
        transports = []
        server, _ = await serve_burst(stack, transports, 50)
        while len(asyncio.all_tasks()) == 1:
            await slow_turn()
        server.close()
        told = len(transports)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        assert transports[told + 1 :]
        assert all(each.is_closing() for each in transports[told + 1 :])

    run(main)
