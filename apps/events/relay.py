"""Events between processes, over one Redis subscription for each."""

import logging
import secrets
import threading
import time
from collections.abc import Callable

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from apps.events.outbox import Outbox
from apps.protocol import wire
from apps.protocol.wire import Json

SOCKET_TIMEOUT = 2.0
RECONNECT_PAUSE = 0.5
# A hung Redis closes nothing, so silence is tested with a ping.
SILENCE = 2.0

logger = logging.getLogger("mcpplatform.events")


class Relay:
    def __init__(self, url: str) -> None:
        self._redis = redis.Redis.from_url(
            url,
            socket_timeout=SOCKET_TIMEOUT,
            socket_connect_timeout=SOCKET_TIMEOUT,
            retry=Retry(NoBackoff(), 0),
        )
        # Channels ignore the database number, which is how installations share a Redis.
        self._channel = f"mcpplatform:{self._redis.get_connection_kwargs().get('db', 0)}:events"
        self._origin = secrets.token_hex(8)
        self._outbox: Outbox[tuple[str, Json]] = Outbox("events", self._publish)
        self._listening = threading.Lock()

    def send(self, topic: str, data: Json) -> None:
        self._outbox.put((topic, data))

    def listen(self, deliver: Callable[[str, Json], None], on_connect: Callable[[], None]) -> None:
        if self._listening.acquire(blocking=False):
            arguments = (deliver, on_connect)
            threading.Thread(target=self._listen, args=arguments, name="relay", daemon=True).start()

    def _publish(self, events: list[tuple[str, Json]]) -> None:
        self._redis.publish(self._channel, wire.encode([self._origin, events]))

    def _listen(self, deliver: Callable[[str, Json], None], on_connect: Callable[[], None]) -> None:
        while True:
            try:
                self._receive(deliver, on_connect)
            except Exception as error:
                logger.debug("The Redis subscription was lost: %r", error)
            time.sleep(RECONNECT_PAUSE)

    def _receive(
        self, deliver: Callable[[str, Json], None], on_connect: Callable[[], None]
    ) -> None:
        with self._redis.pubsub() as subscription:
            subscription.subscribe(self._channel)
            pinged = False
            while (message := subscription.get_message(timeout=SILENCE)) or not pinged:
                pinged = message is None
                if message is None:
                    subscription.ping()
                elif message["type"] == "subscribe":
                    on_connect()
                elif message["type"] == "message":
                    origin, events = wire.decode(message["data"])
                    for topic, data in events if origin != self._origin else ():
                        deliver(topic, data)
