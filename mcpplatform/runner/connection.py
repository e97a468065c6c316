"""The connection between the platform and a runner: a WebSocket with requests in both directions.

The platform opens it. In the opening handshake each side proves that it knows the secret, over a
nonce of its own. Every message then carries a MAC, under a key that comes from both nonces, over
its place in the stream. So nothing that was recorded is valid again, on any connection.
"""

import asyncio
import hmac
import logging
import threading
from collections import deque
from collections.abc import Callable
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

import msgspec
from msgspec import Raw, Struct
from websockets.asyncio.connection import Connection
from websockets.asyncio.server import broadcast
from websockets.exceptions import ConnectionClosed

from mcpplatform import affinity
from mcpplatform.protocol import wire

# Raised only for a change that the other side cannot ignore.
PROTOCOL = 1
PROTOCOL_HEADER = "Mcpplatform-Runner-Protocol"
NONCE_HEADER = "Mcpplatform-Runner-Nonce"
PROOF_HEADER = "Mcpplatform-Runner-Proof"
REPLICA_HEADER = "Mcpplatform-Runner-Replica"

MAX_FRAME = 32 << 20
BATCH_BYTES = 1 << 20
# A peer that is frozen or cut off is noticed after at most the sum of the two times.
SOCKET_OPTIONS: dict[str, Any] = {
    "compression": None,
    "max_size": MAX_FRAME + 2 * BATCH_BYTES,
    "max_queue": 2,
    "ping_interval": 5,
    "ping_timeout": 10,
    "close_timeout": 1,
}
# Of what waits for a call's thread. Past the first, progress and logs are dropped.
DROP_BACKLOG, MAX_BACKLOG = 8 << 20, 4 * MAX_FRAME
FRAME_OVERHEAD = 256
TICK = 0.1

OK, ERROR = "ok", "error"
_MAC_SIZE = 32

logger = logging.getLogger("mcpplatform.runner")


def sign(secret: str, *parts: str) -> str:
    return hmac.digest(secret.encode(), "\n".join(parts).encode(), "sha256").hex()


def is_among(proof: str, proofs: str) -> bool:
    given = proofs.encode(errors="replace").split()
    return any(hmac.compare_digest(proof.encode(), each) for each in given)


class Frame(Struct, array_like=True):
    op: str
    id: int  # 0 if it wants no reply.
    to: int  # The other side's request that this answers or is part of, or else 0.
    body: Raw

    @property
    def is_reply(self) -> bool:
        return self.op in (OK, ERROR)


# It is given None when the connection has ended.
Receiver: TypeAlias = Callable[[Frame | None], None]

_decode_frames = msgspec.json.Decoder(list[Frame]).decode


class Disconnected(Exception):
    pass


class Peer:
    """One end of a connection. Make it on an event loop. Any thread may send."""

    def __init__(self, socket: Connection, secret: str, nonces: str, *, is_runner: bool) -> None:
        self.is_closed = False
        self._socket = socket
        keys = [
            hmac.new(sign(secret, direction, nonces).encode(), digestmod="sha256")
            for direction in ("to runner", "from it")
        ]
        self._their_key, self._own_key = keys if is_runner else keys[::-1]
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._ids = count(1)
        self._receivers: dict[int, Receiver] = {}
        self._outbox: deque[bytes] = deque()
        self._positions = count()
        self._will_flush = False

    async def run(self, receive: Callable[[Frame], None]) -> None:
        """Read until the connection ends. `receive` gets the frames that are part of no request."""
        try:
            for position in count():
                message = await self._socket.recv(decode=False)
                payload = message[_MAC_SIZE:]
                expected = _mac(self._their_key, position, payload)
                if not hmac.compare_digest(message[:_MAC_SIZE], expected):
                    raise ValueError("its signature is wrong")
                for frame in _decode_frames(payload):
                    if not frame.to:
                        receive(frame)
                    elif receiver := self._receivers.get(frame.to):
                        receiver(frame)
                    elif frame.id:  # Its call is over, and its sender must not wait for ever.
                        self.send("gone", None, to=frame.id)
                await asyncio.sleep(0)  # A flood must not keep the loop from other work.
        except ConnectionClosed:
            pass
        except (ValueError, RecursionError) as error:
            logger.warning("Closing a connection over a message: %s.", str(error)[:200])
        finally:
            self.abort()
            for receiver in list(self._receivers.values()):
                receiver(None)

    def send(self, op: str, body: object, *, to: int = 0, id: int = 0) -> None:
        frame = wire.encode((op, id, to, body))
        if len(frame) > MAX_FRAME:
            raise ValueError(f"A message of {len(frame):,} bytes is over {MAX_FRAME:,}.")
        if self.is_closed:
            return
        self._outbox.append(frame)
        if not self._will_flush:
            self._will_flush, loop = True, self._loop
            is_on_loop = threading.get_ident() == self._thread
            (loop.call_soon if is_on_loop else loop.call_soon_threadsafe)(self._flush)

    def request(self, op: str, body: object, receiver: Receiver, *, to: int = 0) -> int:
        """`receiver` gets the reply, and whatever is part of the request, until `forget`."""
        self._receivers[id := next(self._ids)] = receiver
        try:
            if self.is_closed:
                raise Disconnected
            self.send(op, body, to=to, id=id)
        except BaseException:
            self.forget(id)
            raise
        return id

    async def exchange(
        self, op: str, body: object, serve: Callable[[Frame], None] = lambda frame: None
    ) -> Frame:
        """Send a request and return its reply. `serve` gets what is part of it, on the loop."""
        reply: asyncio.Future[Frame] = self._loop.create_future()

        def receive(frame: Frame | None) -> None:
            if reply.done():
                return
            if frame is None:
                reply.set_exception(Disconnected())
            elif frame.is_reply:
                reply.set_result(frame)
            else:
                serve(frame)

        id = self.request(op, body, receive)
        try:
            return await reply
        except asyncio.CancelledError:
            self.send("cancel", (id, True))
            raise
        finally:
            self.forget(id)

    def forget(self, id: int) -> None:
        self._receivers.pop(id, None)

    @property
    def load(self) -> int:
        return len(self._receivers)

    async def close(self) -> None:
        """Send what is waiting, and close."""
        self._flush()
        await self._socket.close()

    def abort(self) -> None:
        """From any thread."""
        self.is_closed = True
        self._loop.call_soon_threadsafe(self._socket.transport.abort)

    def _flush(self) -> None:
        """Frames that are ready together share a message."""
        self._will_flush = False
        while self._outbox and not self.is_closed:
            batch, size = [], 0
            while self._outbox and size < BATCH_BYTES:
                batch.append(self._outbox.popleft())
                size += len(batch[-1]) + 1
            payload = b"[%b]" % b",".join(batch)
            signed = _mac(self._own_key, next(self._positions), payload) + payload
            broadcast([self._socket], signed)  # The library's way to send without awaiting.


def _mac(key: hmac.HMAC, position: int, payload: bytes) -> bytes:
    """Not `hmac.digest`, which gives up the GIL however short the message."""
    mac = key.copy()
    mac.update(position.to_bytes(8) + payload)
    return mac.digest()


class Inbox:
    """Lets a thread wait for a reply, and serve the requests that are part of its own."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._frames: SimpleQueue[Frame | None] = SimpleQueue()
        self._added = self._taken = 0  # Bytes. Each has one thread that writes it.
        self.first_id = 0
        # While the thread is busy elsewhere, this gets the requests instead, on the event loop.
        self.divert: Callable[[Frame], None] | None = None

    def exchange(
        self,
        op: str,
        body: object,
        serve: Callable[[Frame], None],
        *,
        to: int = 0,
        tick: Callable[[], float | None] = lambda: None,
    ) -> Frame:
        """Send a request and return its reply. `serve` may itself call this.

        `tick` is called before each wait, and says how long that may be.
        """
        id = self._peer.request(op, body, self._add, to=to)
        self.first_id = self.first_id or id
        try:
            while True:
                try:
                    frame = affinity.wait(self._frames.get, True, tick())
                except Empty:
                    continue
                if frame is None or frame.op == "gone" or (frame.is_reply and frame.to != id):
                    self._frames.put(None)  # For the exchanges that this one is inside.
                    raise Disconnected
                self._taken += len(frame.body) + FRAME_OVERHEAD
                if frame.is_reply:
                    return frame
                serve(frame)
        finally:
            self._peer.forget(id)

    def _add(self, frame: Frame | None) -> None:
        if frame and not frame.is_reply and (divert := self.divert):
            divert(frame)
            return
        if frame:
            backlog = self._added - self._taken
            if backlog > DROP_BACKLOG and frame.op in ("progress", "log"):
                return
            if backlog > MAX_BACKLOG:
                raise ValueError("too many are waiting for one call")
            frame.body = frame.body.copy()  # Or it would keep its whole message in memory.
            self._added += len(frame.body) + FRAME_OVERHEAD
        self._frames.put(frame)
