"""`/events/TOKEN`: the address at which a run receives a webhook.

It runs none of an author's code. It checks the body against the outline of the model, stores it,
and waits a moment to pass on what the workflow's own model says.
"""

import asyncio
import re
import time
from collections import Counter
from contextlib import suppress

from mcpplatform.apps.concurrency import thread_pool
from mcpplatform.apps.database import connections
from mcpplatform.apps.endpoint import bodies, event_bodies
from mcpplatform.apps.endpoint.exchange import Exchange, Receive, Scope, Send
from mcpplatform.apps.events import bus
from mcpplatform.apps.limits.capacity import OVERLOADED
from mcpplatform.apps.runs import faults, mailboxes, transitions
from mcpplatform.apps.runs.mailboxes import Receipt, Sent
from mcpplatform.apps.runs.models import Mailbox
from mcpplatform.apps.runs.states import EventSource, EventState
from mcpplatform.protocol import wire
from mcpplatform.protocol.errors import RETRY_AFTER, ProtocolError, refused, too_many, unavailable
from mcpplatform.protocol.wire import JsonObject
from mcpplatform.serialization import event_tokens

THREADS = 4
MAX_IN_PROGRESS = 500
# For each address, in each process.
MAX_POSTS, WINDOW_SECONDS = 120, 60

_address = re.compile(f"{mailboxes.PATH}({event_tokens.PATTERN})/?").fullmatch
_HEADERS = [
    (b"allow", b"GET, HEAD, OPTIONS, POST"),
    (b"cache-control", b"no-store"),
    (b"referrer-policy", b"no-referrer"),
    (b"x-robots-tag", b"noindex"),
]
_UNKNOWN = "No run has this address. It may be mistyped, or its run may have been deleted."


class EventReceiver:
    def __init__(self) -> None:
        # Its own threads, so that a flood of webhooks holds up no call.
        self._pool = thread_pool.ThreadPool("events", THREADS)
        self._in_progress = 0
        self._posts: Counter[str] = Counter()
        self._window_ends = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        address = _address(scope["path"])
        # A server writes its access log from the scope, once the response begins.
        scope.update(path=mailboxes.PATH, raw_path=mailboxes.PATH.encode(), query_string=b"")
        exchange, headers = Exchange(scope, receive, send), list(_HEADERS)
        try:
            status, answer = await self._answer(exchange, address[1] if address else "")
        except Exception as error:
            refusal = error if isinstance(error, ProtocolError) else await self._explain(error)
            status = refusal.status if refusal.status >= 400 else 400
            answer = {"detail": str(refusal)}
            if status in (429, 503):
                headers.append((b"retry-after", b"%d" % (refusal.data or {}).get(RETRY_AFTER, 1)))
        await exchange.respond(status, wire.encode(answer), headers)

    async def _answer(self, exchange: Exchange, token: str) -> tuple[int, JsonObject]:
        if not token:
            raise refused(404, _UNKNOWN)
        # Link scanners open addresses, and some vendors try one before they will use it.
        if exchange.scope["method"] in ("GET", "HEAD", "OPTIONS"):
            return 200, {"detail": "Nothing was done. POST an event here, as JSON or as a form."}
        if exchange.scope["method"] != "POST":
            raise refused(405, "POST the event, as JSON or as a form.")
        if self._in_progress >= MAX_IN_PROGRESS:
            raise unavailable(OVERLOADED)
        self._in_progress += 1
        try:
            receipt = await self._receive(exchange, token)
        finally:
            self._in_progress -= 1
        return receipt.status, {"status": receipt.state, "detail": receipt.detail}

    async def _receive(self, exchange: Exchange, token: str) -> Receipt:
        self._charge(token)
        mailbox = await thread_pool.query(mailboxes.at_address, token, pool=self._pool)
        if mailbox is None:
            self._posts.pop(token, None)  # Or made-up addresses would fill the memory.
            raise refused(404, _UNKNOWN)
        body = await bodies.read(exchange, mailboxes.MAX_BYTES)
        receipt = await thread_pool.query(_deliver, mailbox, body, exchange, pool=self._pool)
        if receipt.is_awaited:
            # The event is stored, so the sender is owed a 2xx whatever happens from here on.
            with suppress(TimeoutError, ProtocolError, *connections.DATABASE_AWAY):
                async with asyncio.timeout(mailboxes.VERDICT_TIMEOUT):
                    return await self._verdict(receipt)
        return receipt

    async def _verdict(self, receipt: Receipt) -> Receipt:
        changed = asyncio.Event()
        with bus.following(transitions.topic(receipt.run_id), lambda _: changed.set()):
            while True:
                receipt = await thread_pool.query(mailboxes.refreshed, receipt, pool=self._pool)
                if receipt.state != EventState.KEPT:
                    return receipt
                await changed.wait()
                changed.clear()

    def _charge(self, token: str) -> None:
        if (now := time.monotonic()) >= self._window_ends:
            self._posts, self._window_ends = Counter(), now + WINDOW_SECONDS
        self._posts[token] += 1
        if self._posts[token] > MAX_POSTS:
            raise too_many(f"{MAX_POSTS} events a minute to one address", self._window_ends - now)

    async def _explain(self, error: Exception) -> ProtocolError:
        if isinstance(error, connections.DATABASE_AWAY):
            return unavailable("The database is away.")
        reference = await self._pool.run(faults.report, error, "An event")
        return refused(500, faults.apology("The event", reference))


def _deliver(mailbox: Mailbox, body: bytes, exchange: Exchange) -> Receipt:
    kind, encoding = (
        exchange.headers.get(name, b"").decode("latin-1")
        for name in (b"content-type", b"content-encoding")
    )
    event = event_bodies.parse(body, kind, encoding)
    return mailboxes.deliver(mailbox, Sent(event, EventSource.ADDRESS))
