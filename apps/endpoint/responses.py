"""Answers an exchange once and counts and logs it once, whatever happens while it is served."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress

from mcpplatform.apps.access.scopes import InsufficientScope
from mcpplatform.apps.database import connections
from mcpplatform.apps.endpoint import bodies, call_records, credentials, traffic
from mcpplatform.apps.endpoint.exchange import Exchange, HeaderList
from mcpplatform.apps.runs import faults
from mcpplatform.protocol import errors, replies
from mcpplatform.protocol.errors import ProtocolError

logger = logging.getLogger("mcpplatform.endpoint")

# Seconds that a refusal waits for the body with its id. A client sends that right behind the head.
ID_TIMEOUT = 1.0

_HEADERS_BY_STATUS: dict[int, HeaderList] = {
    405: [(b"allow", b"POST")],
    503: [(b"retry-after", b"1")],
}


async def answer_once(exchange: Exchange, work: Awaitable[None]) -> None:
    try:
        await work
        if exchange.large_reply:
            await exchange.send_large_reply()
    except asyncio.CancelledError:
        exchange.outcome = "cancelled"
        if not exchange.gone:
            raise
        await exchange.end_unanswered()
    except Exception as error:
        problem = _as_protocol_error(error, exchange)
        traffic.note_error(exchange, problem)
        if problem.status != 405:  # Old clients ask for a stream as a matter of course.
            exchange.refusal = exchange.refusal or exchange.outcome
        if problem.status == 401 or isinstance(problem, InsufficientScope):
            challenge = credentials.challenge(exchange, problem)
            exchange.extra_headers = [*exchange.extra_headers, *challenge]
        await _find_id(exchange, problem)
        if exchange.reword:
            problem = exchange.reword(problem)
        else:
            problem.code = errors.permitted(problem.code)
        extra = _HEADERS_BY_STATUS.get(problem.status, ())
        if problem.code == errors.TOO_MANY and problem.status == 429:
            extra = [(b"retry-after", b"%d" % problem.data[errors.RETRY_AFTER])]
        await exchange.respond(problem.status, replies.error(exchange.request_id, problem), extra)
    finally:
        exchange.close()
        traffic.count(exchange)
        call_records.record(exchange)


async def _find_id(exchange: Exchange, problem: ProtocolError) -> None:
    """Read the id of a request that was refused ahead of its body, if that is prompt.

    Some clients drop an error that has no id, or show their own words in place of it.
    """
    is_read = exchange.body_size or exchange.gone or problem.code == errors.PARSE_ERROR
    is_held_back = problem.status == 413 and b"expect" in exchange.headers
    if exchange.scope["method"] == "POST" and not (is_read or is_held_back):
        with suppress(TimeoutError):
            async with asyncio.timeout(ID_TIMEOUT):
                await bodies.read_id(exchange)


def _as_protocol_error(error: Exception, exchange: Exchange) -> ProtocolError:
    if isinstance(error, ProtocolError):
        if error.code == errors.HEADER_MISMATCH and exchange.caller:
            logger.warning("Refused a request of %r. %s", exchange.caller.username, error)
        return error
    if connections.is_outage(error):
        return errors.unavailable("The database is unavailable.")
    message = faults.apology("The request", faults.report(error, "endpoint"))
    return ProtocolError(message, code=errors.INTERNAL_ERROR)
