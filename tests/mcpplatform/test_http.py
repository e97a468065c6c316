import asyncio
import socket
import sys
import time

import pytest
import uvicorn
from uvicorn.server import ServerState

from mcpplatform import server_loop
from mcpplatform.http import Protocol
from mcpplatform.protocol.replies import SINCE_ARRIVAL

pytestmark = [pytest.mark.once, pytest.mark.skipif(sys.platform != "linux", reason="TCP_INFO")]

UNREAD = 0.3


@pytest.mark.parametrize("closer", ["client", "server"])
def test_a_request_keeps_its_date_while_its_connection_closes_and_after(closer):
    state, ages, ended = ServerState(), [], asyncio.Event()

    async def application(scope, receive, send):
        if closer == "server":
            next(iter(state.connections)).transport.close()
        ages.append(scope["state"][SINCE_ARRIVAL]())
        while (await receive())["type"] != "http.disconnect":
            pass
        await asyncio.sleep(0.01)
        ages.append(scope["state"][SINCE_ARRIVAL]())
        ended.set()

    async def main():
        config = uvicorn.Config(application, log_config=None, ws="none")
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: Protocol(config, state, {}), "127.0.0.1", 0)
        with socket.create_connection(server.sockets[0].getsockname()) as client:
            client.sendall(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
            time.sleep(UNREAD)
            if closer == "client":
                client.close()
            await asyncio.wait_for(ended.wait(), 10)
        server.close()

    with asyncio.Runner(loop_factory=server_loop.Loop) as runner:
        runner.run(main())
    assert len(ages) == 2 and min(ages) > UNREAD / 2
