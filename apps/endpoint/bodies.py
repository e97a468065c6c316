"""Reading a request's body, within the limits on its bytes and on its objects."""

import asyncio
from typing import NoReturn

from mcpplatform.apps.endpoint.exchange import Exchange
from mcpplatform.apps.limits import memory
from mcpplatform.protocol import errors, requests, sizes, wire

# Of a body that is refused, this much is looked at.
HEAD_BYTES = 64 * 1024
PAUSE_A_BYTE = 2e-9  # Seconds. It is about what a pass over JSON takes.


async def read(exchange: Exchange, limit: int) -> bytes:
    """The body. It also sets the exchange's `body_size` and `weight`."""
    declared = exchange.headers.get(b"content-length", b"0")
    if declared.isdigit() and int(declared) > limit:
        raise _too_large(limit)
    chunks, size, weight = [], 0, 0
    while True:
        message = await exchange.receive()
        if message["type"] != "http.request":
            exchange.gone = True
            raise errors.refused(400, "The body was cut short.")
        chunks.append(message.get("body", b""))
        exchange.body_size = size = size + len(chunks[-1])
        if size > limit:
            exchange.request_id = requests.salvage_id(_head(chunks))
            raise _too_large(limit)
        if size > memory.UNWEIGHED_BYTES:
            weight += memory.weigh(chunks[-1])
        if not message.get("more_body"):
            break
    if weight and weight > memory.heavy_share():
        _refuse_weight(exchange, weight, _head(chunks))
    exchange.weight = weight
    return b"".join(chunks)


async def read_id(exchange: Exchange) -> None:
    """Take the id from the start of an unread body."""
    chunks, size, has_more = [], 0, True
    while has_more and size < HEAD_BYTES:
        message = await exchange.receive()
        chunks.append(message.get("body", b""))
        size, has_more = size + len(chunks[-1]), message.get("more_body", False)
    exchange.request_id = requests.salvage_id(_head(chunks))


async def pause(exchange: Exchange) -> None:
    """Let small calls be served, between two passes over a heavy body."""
    await asyncio.sleep(exchange.body_size * PAUSE_A_BYTE)


def _head(chunks: list[bytes]) -> bytes:
    head = bytearray()
    for chunk in chunks:
        head += chunk[: HEAD_BYTES - len(head)]
    return bytes(head)


def _refuse_weight(exchange: Exchange, weight: int, head: bytes) -> NoReturn:
    exchange.request_id = requests.salvage_id(head)
    wire.check_depth(head)  # If that is what is wrong, say so.
    raise errors.refused(
        413,
        f"The body has too many values: once parsed it would take about "
        f"{sizes.excess(weight, memory.heavy_share())}. Send them in several calls.",
    )


def _too_large(limit: int) -> errors.ProtocolError:
    return errors.refused(413, f"The body is over the limit of {limit:,} bytes.")
