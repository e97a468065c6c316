"""Large values are handled a piece at a time, and come out the same."""

import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcpplatform import time_slices
from mcpplatform.protocol import wire

pytestmark = pytest.mark.once

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
)


@pytest.fixture
def sleeps(monkeypatch):
    """Those of `time_slices`, in a process where other threads always seem to have work."""
    slept = []

    class Clock:
        thread_time, sleep = time.thread_time, slept.append

        def process_time():
            return 2 * time.thread_time()

    monkeypatch.setattr(time_slices, "time", Clock)
    return slept


def build():
    return len([[] for _ in range(300_000)])


@given(JSON)
def test_the_pieces_of_any_value_make_up_its_json(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "PIECE_LENGTH", 2)
        patch.setattr(wire, "PIECE_ITEMS", 3)
        assert b"".join(wire.pieces(value)) == wire.encode(value)


def test_no_piece_of_a_long_text_or_list_is_large():
    result = {"content": [{"text": "é\n" * 2_000_000}], "rows": {"result": [{"n": 1}] * 200_000}}
    assert max(map(len, wire.pieces({"result": result}))) <= 2 * wire.PIECE_LENGTH


def test_building_many_objects_pauses_for_other_threads(sleeps):
    callbacks = list(gc.callbacks)
    assert time_slices.run(1, build) == 300_000
    assert len(sleeps) > 1 and max(sleeps) <= time_slices.LONGEST_PAUSE
    assert gc.callbacks == callbacks


def test_it_does_not_pause_if_no_other_thread_has_work(sleeps):
    time_slices.time.process_time = time.thread_time
    time_slices.run(1, build)
    assert not sleeps


def test_a_threads_earlier_work_is_no_reason_to_pause(sleeps):
    build()
    time_slices.encode("x" * 10_000)
    assert not sleeps


def test_an_event_loop_never_pauses(sleeps):
    async def on_the_loop():
        time_slices.run(1, build)
        time_slices.encode("x" * 20_000_000)

    asyncio.run(on_the_loop())
    assert not sleeps


def test_work_that_hangs_in_its_turn_does_not_stop_other_work(monkeypatch):
    monkeypatch.setattr(time_slices, "LONGEST_WAIT", 600)
    began, release = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        hung = pool.submit(time_slices.run, 1, lambda: began.set() or release.wait(60))
        began.wait()
        assert time_slices.run(1, build) and not hung.done()
        release.set()
