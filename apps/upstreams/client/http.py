"""HTTP to an upstream, with every failure sorted by whether the request may have been acted on."""

from functools import cached_property
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpcore2
import httpx2
import msgspec
from mcp.client.oauth import ClientCredentialsAuth, OAuthError
from mcp.shared._per_request_error import PerRequestError

from apps.protocol.errors import quote
from apps.protocol.wire import JsonObject
from apps.upstreams import shapes
from apps.upstreams.addresses import Address
from apps.upstreams.client.pool import Pool, tls

MAX_REPLY_BYTES = 16 * 1024 * 1024
CONNECT_TIMEOUT = 5.0

_NEVER_SENT = (httpcore2.ConnectError, httpcore2.ConnectTimeout)
_BROKEN = (httpcore2.NetworkError, httpcore2.ProtocolError, httpx2.RequestError)


class Trouble(PerRequestError):
    """The text goes on from "The upstream ...". The SDK hands it to the request that met it."""


class Unsent(Trouble):
    """The upstream has not acted on the request."""


class TurnedAway(Unsent):
    def __init__(self, status: int, error: JsonObject | None) -> None:
        detail = f": {quote(error['message'])}" if error else ""
        what = "our credentials" if status in (401, 403) else "the request"
        super().__init__(f"refused {what} with HTTP {status}{detail}")
        self.status, self.error = status, error


class Lost(Trouble):
    """The request went out, and no usable answer came back."""


class Route:
    """What all connections to one upstream share."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self.timeout = timeout

    @cached_property
    def auth(self) -> httpx2.Auth | None:
        address = self.address
        if not address.issuer:
            return None
        try:
            return ClientCredentialsAuth(
                address.url,
                issuer=address.issuer,
                client_id=address.client_id,
                client_secret=address.client_secret,
                scopes=address.scope.split(),
                http_client_factory=lambda: httpx2.AsyncClient(verify=tls(), trust_env=False),
            )
        except ValueError as error:
            raise Unsent(f"cannot be signed in to: {error}") from None


class Http(httpx2.AsyncClient):
    def __init__(self, route: Route, *, cookies: bool = True) -> None:
        super().__init__(
            headers=route.address.headers | {"Accept-Encoding": "identity"},
            auth=route.auth,
            cookies=CookieJar(None if cookies else DefaultCookiePolicy(allowed_domains=[])),
            transport=Pool(),
            trust_env=False,
            timeout=httpx2.Timeout(None, connect=min(CONNECT_TIMEOUT, route.timeout / 2)),
        )

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        try:
            response = await super().send(request, **options)
            is_stream = response.headers.get("content-type", "").startswith("text/event-stream")
            if is_stream and response.is_success:
                return response
            return _judged(await _read(response))
        except _NEVER_SENT as error:
            raise Unsent(f"could not be reached ({_cause(error)})") from None
        except OAuthError as error:
            raise Unsent(f"could not be signed in to: {quote(str(error))}") from None
        except _BROKEN as error:
            raise Lost(f"broke the connection ({_cause(error)})") from None


def _judged(response: httpx2.Response) -> httpx2.Response:
    status, request = response.status_code, response.request
    if 300 <= status < 400:
        place = quote(response.headers.get("location", "").partition("?")[0])
        # A 303 points to the outcome of a request that was carried out.
        raise (Lost if status == 303 else Unsent)(f"redirects to {place}, which is not followed")
    # Old servers fail the probe in many ways, from which the SDK knows to shake hands.
    is_probe = request.headers.get("mcp-method") == "server/discover"
    if status >= 500 and not is_probe:
        raise Lost(f"answered with HTTP {status}")
    if status >= 400 and request.method == "POST" and not is_probe:
        raise TurnedAway(status, _error_in(response.content))
    return response


async def _read(response: httpx2.Response) -> httpx2.Response:
    """With its body in memory, if that is within the limit."""
    headers, body = response.headers, bytearray()
    is_plain = "content-encoding" not in headers and "transfer-encoding" not in headers
    try:
        if is_plain and 0 <= int(headers.get("content-length", -1)) <= MAX_REPLY_BYTES:
            await response.aread()
            return response
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > MAX_REPLY_BYTES:
                raise Lost(f"answered with over {MAX_REPLY_BYTES:,} bytes")
    finally:
        await response.aclose()
    headers.pop("content-encoding", None)
    status, request = response.status_code, response.request
    return httpx2.Response(status, headers=headers, content=bytes(body), request=request)


def _error_in(body: bytes) -> JsonObject | None:
    try:
        error = msgspec.json.decode(body, type=shapes.Failure).error
    except (ValueError, RecursionError):
        return None
    return msgspec.structs.asdict(error)


def _cause(error: BaseException) -> str:
    """Never the library's own words, which can hold the address."""
    while inner := error.__cause__ or error.__context__:
        if isinstance(error, OSError) and error.errno:
            break
        error = inner
    return type(error).__name__
