"""A session's lasting stream: list changes, its subscribed resources, and for HTTP+SSE all else."""

import asyncio
import secrets
from collections import deque
from contextlib import suppress

from apps.endpoint import credentials, hub, tally
from apps.endpoint.exchange import Exchange
from apps.endpoint.hub import Listener
from apps.endpoint.legacy import sessions
from apps.endpoint.subscriptions import Stream
from apps.events import bus
from apps.protocol.errors import ProtocolError
from apps.protocol.wire import Json
from apps.runtime import connections, lanes

# A reader that falls this far behind is cut off, since a response must not be silently dropped.
MAX_UNREAD_BYTES = 32 * 1024 * 1024


class SessionStream(Stream):
    def __init__(
        self, exchange: Exchange, listener: Listener, token: bytes, session_id: str
    ) -> None:
        super().__init__(exchange, listener, meta={})
        self._token = token
        self._topic = sessions.topic(session_id)
        self._name = secrets.token_hex(8)
        self._loop = asyncio.get_running_loop()
        self._mail: deque[bytes] = deque()
        self._unread = 0

    @classmethod
    async def serve(cls, exchange: Exchange, token: bytes, session_id: str, opening: bytes) -> None:
        credential = credentials.presented(exchange)
        listener = Listener(credential, await credentials.identify(credential))
        listener.listings = ["tools", "prompts", "resources"]
        await cls(exchange, listener, token, session_id)._stay_open(opening)

    async def _stay_open(self, opening: bytes) -> None:
        exchange, streams = self._exchange, hub.current()
        # A message goes to one stream only, so this one replaces any other of its session.
        bus.publish(self._topic, {"stream": self._name})
        bus.subscribe(self._topic, self._on_event)
        streams.add(self._listener)
        try:
            await self._catch_up()
            exchange.cancel_on_disconnect()
            await exchange.send_raw(opening)
            tally.count(exchange)
            await self.run()
            while self._mail:
                await exchange.send_event(self._mail.popleft())
        finally:
            streams.remove(self._listener)
            bus.unsubscribe(self._topic, self._on_event)
        await exchange.end_unanswered()

    async def when_quiet(self) -> None:
        await self._catch_up()  # In case the bus lost an event.
        await super().when_quiet()

    async def tell(self, kind: str, subject: str) -> None:
        if kind != "mail":
            await super().tell(kind, subject)
            return
        while self._mail:
            self._unread -= len(self._mail[0])
            await self._exchange.send_event(self._mail.popleft())

    async def _catch_up(self) -> None:
        with suppress(ProtocolError, *connections.DATABASE_AWAY):
            session = await lanes.query(sessions.load, self._listener.identity.caller, self._token)
            self._exchange.client = session.client
            self._apply({"uris": session.state.uris, "ended": session.state.ended})

    def _on_event(self, event: Json) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._apply, event)

    def _apply(self, event: Json) -> None:
        listener = self._listener
        if event.get("ended") or event.get("stream", self._name) != self._name:
            listener.end()
        elif "uris" in event and event["uris"] != listener.uris:
            hub.current().follow(listener, event["uris"])
        elif "mail" in event and not listener.ended:
            self._mail.append(event["mail"].encode())
            self._unread += len(self._mail[-1])
            listener.tell("mail", "")
            if self._unread > MAX_UNREAD_BYTES and len(self._mail) > 1:
                self._exchange.abandon()
