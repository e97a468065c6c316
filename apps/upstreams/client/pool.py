"""Connections to one host. The stock pool looks at every one of them for every request, so a slow
upstream with many calls open would slow the whole event loop.
"""

import ssl
from collections import deque
from collections.abc import AsyncIterator, Callable
from functools import cache

import httpcore2
import httpx2

from apps.upstreams.client.sockets import Sockets

# Below what common servers allow. A write that meets a closing connection would be in doubt.
KEEP_ALIVE = 1.5

tls = cache(ssl.create_default_context)


class Pool(httpx2.AsyncBaseTransport):
    """Its failures are httpcore's own."""

    def __init__(self) -> None:
        self._idle: deque[httpcore2.AsyncHTTPConnection] = deque()  # The freshest comes last.

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        outgoing = httpcore2.Request(
            request.method,
            httpcore2.URL(
                scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
            ),
            headers=request.headers.raw,
            content=request.stream,
            extensions=request.extensions,
        )
        connection = await self._take(outgoing.url.origin)
        response = await connection.handle_async_request(outgoing)
        body = _Body(response, lambda: self._idle.append(connection))
        return httpx2.Response(response.status, headers=response.headers, stream=body)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def _take(self, origin: httpcore2.Origin) -> httpcore2.AsyncHTTPConnection:
        while self._idle and _is_spent(self._idle[0]):
            await self._idle.popleft().aclose()
        while self._idle:
            if not _is_spent(connection := self._idle.pop()):
                return connection
            await connection.aclose()
        return httpcore2.AsyncHTTPConnection(
            origin, tls(), keepalive_expiry=KEEP_ALIVE, network_backend=Sockets()
        )


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: httpcore2.Response, on_close: Callable[[], None]) -> None:
        self._response, self._on_close = response, on_close

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._response.aiter_stream()

    async def aclose(self) -> None:
        await self._response.aclose()
        self._on_close()


def _is_spent(connection: httpcore2.AsyncHTTPConnection) -> bool:
    return not connection.is_available() or connection.has_expired()
