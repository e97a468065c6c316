import asyncio

import pytest

from mcpplatform.apps.concurrency.hedge import Hedge

pytestmark = pytest.mark.once

SOON, NEVER = 0.01, 60


def hedged(block, found, *, after=SOON):
    """What was found, and what happened in which order."""
    events = []

    async def look():
        events.append("looked")
        if isinstance(found, Exception):
            raise found
        return found

    async def main():
        async with Hedge(after, look) as hedge:
            await block(hedge)
            events.append("block ended")
        assert not asyncio.current_task().cancelling()
        return hedge.found

    return asyncio.run(main()), events


async def fail(hedge):
    hedge.start()
    raise KeyError


def test_nothing_is_looked_for_beside_a_quick_block():
    assert hedged(lambda _: asyncio.sleep(0), "key", after=NEVER) == (None, ["block ended"])


def test_what_is_found_ends_a_slow_block():
    assert hedged(lambda _: asyncio.sleep(NEVER), "key") == ("key", ["looked"])


def test_a_slow_block_goes_on_if_nothing_is_found():
    assert hedged(lambda _: asyncio.sleep(10 * SOON), None) == (None, ["looked", "block ended"])


def test_a_blocks_error_stands_only_if_nothing_is_found():
    assert hedged(fail, "key", after=NEVER) == ("key", ["looked"])
    with pytest.raises(KeyError):
        hedged(fail, None, after=NEVER)


def test_an_error_in_looking_ends_the_block_with_that_error():
    with pytest.raises(ValueError, match="no database"):
        hedged(lambda _: asyncio.sleep(NEVER), ValueError("no database"))


def test_a_cancelled_caller_stops_the_looking_too():
    async def main():
        began, looking = asyncio.Event(), []

        async def look():
            looking.append(asyncio.current_task())
            began.set()
            await asyncio.sleep(NEVER)

        async def call():
            async with Hedge(0, look):
                await asyncio.sleep(NEVER)

        caller = asyncio.create_task(call())
        await began.wait()
        caller.cancel()
        await asyncio.wait([caller, *looking])
        return caller.cancelled(), looking[0].cancelled()

    assert asyncio.run(main()) == (True, True)
