"""Threads beyond MCP_CONNECTIONS keep no connection, and do not pay for a new one each time."""

import threading
import time
from collections import deque

import psycopg
import pytest

from mcpplatform.apps.database import connections
from mcpplatform.apps.database.budget import Budget
from tests.support.seeding import seed
from tests.support.services import wait_until
from tests.support.wire import Wire

pytestmark = pytest.mark.once

TOOLS = """
import weakref
import psycopg
from django.db import DatabaseError, connection, transaction
from mcpplatform import Toolset, Workflow

db = Toolset("db", team="db")

@db.tool(read_only=True)
def backend(leave_open: bool = False) -> list[int]:
    with connection.cursor() as cursor:
        locks = "FROM pg_locks WHERE locktype = 'advisory'"
        cursor.execute(f"SELECT pg_backend_pid(), count(*) {locks}")
        found = cursor.fetchone()
        if leave_open:
            cursor.execute("BEGIN; SELECT pg_advisory_xact_lock(1)")
    return list(found)

def ask(query):
    with connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchone()[0]

@db.tool(read_only=True)
def tenant(name: str = "") -> str:
    if name:
        return ask(f"SELECT set_config('app.tenant', '{name}', false)")
    return ask("SELECT coalesce(current_setting('app.tenant', true), '')")

def is_connected():
    return connection.connection is not None

@db.tool
def locked(flow: Workflow) -> bool:
    ask("SELECT pg_advisory_lock(18)")
    return flow.step("look", is_connected)

@db.tool
def rows(flow: Workflow) -> bool:
    with connection.chunked_cursor() as cursor:
        cursor.execute("SELECT generate_series(1, 3)")
        return flow.step("look", is_connected) and len(cursor.fetchall()) == 3

@db.tool(read_only=True)
def frees_cursor() -> bool:
    cursor = connection.cursor()
    cursor.execute("SELECT 1")
    left = weakref.ref(cursor)
    del cursor
    return left() is None

@db.tool(read_only=True)
def read_then_cut(url: str) -> int:
    cursor = connection.chunked_cursor()
    cursor.execute("SELECT generate_series(1, 3)")
    found = cursor.fetchall()
    with psycopg.connect(url) as other:
        own = connection.connection.info.backend_pid
        other.execute("SELECT pg_terminate_backend(%s, 30000)", [own])
    cursor.close()
    return len(found)

@db.tool(read_only=True)
def refusal(query: str) -> str:
    try:
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION READ ONLY")
            cursor.execute(query)
    except DatabaseError as error:
        return type(error).__name__
"""


@pytest.fixture(scope="module")
def site(deploy, postgres, tmp_path_factory):
    (tools := tmp_path_factory.mktemp("tools") / "db_tools.py").write_text(TOOLS)
    url = postgres.create_database()
    deployment = deploy(tools, database_url=url, env={"MCP_CONNECTIONS": "1"})
    key = seed(deployment, ann=["db"])["ann"]
    with Wire(deployment.serve().url, key) as wire:

        def call(tool="backend", **given):
            return wire.result(f"db_{tool}", **given)["structuredContent"]["result"]

        yield url, call


def test_calls_share_connections_which_close_once_they_rest(site):
    url, call = site
    backends = [call()[0] for _ in range(40)]
    assert len(set(backends)) < 20

    def are_closed():
        query = "SELECT 1 FROM pg_stat_activity WHERE pid = %s AND query LIKE '%%pg_locks%%'"
        with psycopg.connect(url) as database:
            return not database.execute(query, [backends[-1]]).fetchone()

    wait_until(are_closed, "the idle connection to close")


def test_losing_the_connection_as_a_cursor_is_closed_is_no_internal_error(site):
    url, call = site
    assert call("read_then_cut", url=url) == 3
    assert call()[1] == 0


def test_a_connection_left_in_a_transaction_is_not_passed_on(site):
    _, call = site
    spoiled, _ = call(leave_open=True)
    wait_until(lambda: call()[1] == 0, "its transaction to end")
    assert spoiled not in {call()[0] for _ in range(5)}


def test_a_sessions_state_ends_with_the_call_that_set_it(site):
    _, call = site
    assert call("tenant", name="acme") == "acme"
    assert {call("tenant") for _ in range(20)} == {""}


@pytest.mark.parametrize("tool", ["locked", "rows"])
def test_a_step_does_not_take_the_connection_from_under_a_lock_or_a_cursor(site, tool):
    _, call = site
    assert call(tool)
    wait_until(lambda: call()[1] == 0, "the lock to end with its run")


def test_a_cursor_that_is_never_closed_is_freed(site):
    assert site[1]("frees_cursor")


def test_a_write_in_a_tools_own_read_only_transaction_is_no_outage(site):
    assert site[1]("refusal", query="DELETE FROM auth_group") == "InternalError"


def test_an_idle_connection_that_the_server_has_ended_is_not_handed_out(site, monkeypatch):

    monkeypatch.setattr(connections, "IDLE_LIFETIME", 60)
    monkeypatch.setattr(connections, "_idle", deque())
    with psycopg.connect(site[0], autocommit=True) as sound:
        ended = psycopg.connect(site[0], autocommit=True)
        sound.execute("SELECT pg_terminate_backend(%s, 30000)", [ended.info.backend_pid])
        for connection in (sound, ended):
            connections.put_idle("idle", connection)
        assert connections.take_idle("idle") is sound


def test_threads_get_a_connection_in_the_order_in_which_they_asked(configure):
    configure(MCP_MAX_CONNECTIONS=8)
    budget, holders, served = Budget(), [threading.Event() for _ in range(12)], []

    def take(number):
        assert budget.take(holders[number], "shop", time.monotonic() + 60)
        served.append(number)

    for number in range(len(holders)):
        threading.Thread(target=take, args=[number], daemon=True).start()
        wait_until(lambda n=number: len(served) + len(budget._queues.get("shop", ())) > n, "a turn")
    assert served == [0, 1] and not budget.take(threading.Event(), "shop", deadline=0)
    for number in range(len(holders) - 2):
        budget.give_back(holders[number])
        wait_until(lambda n=number: len(served) == n + 3, "the next thread")
    assert served == list(range(len(holders)))


def test_busy_toolsets_do_not_keep_a_connection_from_one_that_asked_before_them(configure):
    configure(MCP_MAX_CONNECTIONS=8)
    budget, served = Budget(), []
    holders = {name: threading.Event() for name in ("a1", "a2", "b1", "c1", "c2", "d1", "c3")}

    def take(name):
        assert budget.take(holders[name], name[0], time.monotonic() + 60)
        served.append(name)

    def count_asked():
        return len(served) + sum(map(len, list(budget._queues.values())))

    for number, name in enumerate(holders):
        threading.Thread(target=take, args=[name], daemon=True).start()
        wait_until(lambda n=number: count_asked() > n, "a turn")
    for number in range(3, 6):
        budget.give_back(holders[served[number]])
        wait_until(lambda n=number: len(served) == n + 2, "the next thread")
    assert served == list(holders)
