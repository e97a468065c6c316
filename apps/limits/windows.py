"""Moving windows: shared through Redis where there is one, and kept here while it is away."""

from functools import cache
from typing import Any, cast

from django.conf import settings
from limits import RateLimitItemPerSecond
from limits.aio.storage import MemoryStorage, RedisStorage
from limits.aio.strategies import MovingWindowRateLimiter
from redis import RedisError
from redis.asyncio import BlockingConnectionPool
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from apps.events.breaker import PATIENCE, Breaker
from apps.limits.models import RateLimit

CONNECTIONS = 32


class Windows:
    def __init__(self, redis_url: str) -> None:
        self._own = MovingWindowRateLimiter(MemoryStorage())
        self._shared = MovingWindowRateLimiter(_redis_storage(redis_url)) if redis_url else None
        self._breaker = Breaker("each process limits rates by itself")

    async def hit(self, limit: RateLimit, subject: str) -> float | None:
        """None if there is room for one more request, or else the time when there will be."""
        if self._shared and self._breaker.closed:
            try:
                return await _hit(self._shared, limit, subject)
            except (RedisError, OSError) as error:
                self._breaker.trip(error)
        return await _hit(self._own, limit, subject)


@cache
def current() -> Windows:
    return Windows(settings.REDIS_URL)


async def _hit(limiter: MovingWindowRateLimiter, limit: RateLimit, subject: str) -> float | None:
    window = RateLimitItemPerSecond(limit.requests, limit.seconds)
    names = limit.scope, limit.methods, subject
    if await limiter.hit(window, *names):
        return None
    return (await limiter.get_window_stats(window, *names)).reset_time


def _redis_storage(url: str) -> RedisStorage:
    # A blocking pool makes a burst wait its turn, where the default one would fail it.
    pool = BlockingConnectionPool.from_url(
        url,
        max_connections=CONNECTIONS,
        timeout=PATIENCE,
        socket_timeout=PATIENCE,
        socket_connect_timeout=PATIENCE,
        retry=Retry(NoBackoff(), 1),
    )
    return RedisStorage(
        f"async+{url}",
        implementation="redispy",
        key_prefix="mcpplatform:rate",
        connection_pool=cast(Any, pool),
    )
