import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction

from mcpplatform.apps.database import connections, group_commit, statements
from mcpplatform.apps.database.prepared import Prepared
from mcpplatform.apps.runs import leases
from mcpplatform.apps.runs.models import Entry, Run
from tests.support.services import wait_until


def test_calls_go_on_when_a_pooler_gives_a_session_without_the_prepared_statements(
    shop, connect, done, monkeypatch
):
    @shop.tool
    def pay(amount: int) -> None:
        done.append(amount)

    commit = group_commit._groups._serve

    def in_a_new_session(writes):
        if connection.vendor == "postgresql" and len(done) == 1:
            connection.cursor().execute("DEALLOCATE ALL")
        return commit(writes)

    monkeypatch.setattr(group_commit, "_prepared", prepared := Prepared())
    monkeypatch.setattr(group_commit._groups, "_serve", in_a_new_session)
    client = connect()
    assert [client.call("pay", amount=amount).value for amount in range(3)] == ["Done."] * 3
    assert done == [0, 1, 2]
    assert prepared.is_usable == (connection.vendor == "sqlite")


def test_a_former_holder_is_refused_in_the_group_that_has_its_successors_step(
    shop, connect, monkeypatch
):
    @shop.tool
    def pay() -> None: ...

    def claim(epoch):
        Run.objects.update(status="running", epoch=epoch, due_at=None)
        (lease := leases.Lease(Run.objects.get())).write()
        return lease

    def is_accepted(lease):
        try:
            lease.write([Entry(run_id=lease.run.id, position=lease.epoch, name="step")])
        except leases.LeaseLost:
            return False
        finally:
            connections.drop()
        return True

    def slowly(writes):
        is_busy.set()
        assert may_go.wait(30)
        return commit(writes)

    connect().call("pay")
    monkeypatch.setattr(leases, "STAMP_INTERVAL", 60)
    holders = [claim(5), claim(6)]
    groups, is_busy, may_go = group_commit._groups, threading.Event(), threading.Event()
    commit = groups._serve
    monkeypatch.setattr(groups, "_serve", slowly)
    with ThreadPoolExecutor() as threads:
        threads.submit(holders[1].write)
        assert is_busy.wait(30)
        accepted = threads.map(is_accepted, holders)
        wait_until(lambda: groups._waiting.qsize() >= 2, "both writes to wait for one group")
        may_go.set()
        assert list(accepted) == [False, True]
    assert not Entry.objects.filter(position=5).exists()


def test_a_short_write_in_a_transaction_leaves_its_connection_free_for_others(mcp):
    def has_state():
        try:
            with transaction.atomic():
                group_commit.commit([statements.update(Run, {"note": ""}, {"id": "run_1"})])
            return getattr(connection, "has_state", False)
        finally:
            connections.drop()

    with ThreadPoolExecutor() as threads:
        assert not threads.submit(has_state).result()


@pytest.mark.parametrize("repeats", [1, 20_000], ids=["in a group", "alone"])
def test_text_that_looks_like_the_end_of_a_quote_is_stored_as_it_is(shop, connect, repeats):
    @shop.tool
    def echo(text: str) -> str:
        return text

    text = "$$); SELECT 1/0; -- $a$ \\$ \\u0024 ' %s é$" * repeats
    assert connect().call("echo", text=text).value == text
    run = Run.objects.get()
    assert run.arguments == {"text": text} and run.result["content"][0]["text"] == text
