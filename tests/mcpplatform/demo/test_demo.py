import asyncio
import re
import shlex
from contextlib import contextmanager

import httpx
import pytest
from mcp.types import ElicitResult

from tests.support.demo import Demo, outcome
from tests.support.deployment import Deployment, Process
from tests.support.services import accepts_connections, wait_until
from tests.support.wire import Wire

pytestmark = pytest.mark.once

DEMO_DATA = {"MCP_DATA_DIR": ".demo", "DATABASE_URL": ""}


@pytest.fixture(scope="module")
def deployment():
    with Deployment() as deployment:
        deployment.env["MCP_DATA_DIR"] = ""
        deployment.env["DATABASE_URL"] = f"sqlite:///{deployment.directory}/operators.sqlite3"
        yield deployment


@pytest.fixture(scope="module")
def demo(deployment):
    return Demo(deployment)


@contextmanager
def signed_in(demo):
    with httpx.Client(base_url=demo.console, trust_env=False, timeout=60) as http:
        http.get("login/")
        form = {"username": demo.username, "password": demo.password}
        assert post(http, "login/", **form).status_code == 302
        yield http


def post(http, path, **fields):
    return http.post(path, data={"csrfmiddlewaretoken": http.cookies["csrftoken"], **fields})


def approve_what_waits(demo):
    with signed_in(demo) as http:
        [page] = re.findall(r"approvals/apr_\w+/", http.get("approvals/?status=pending").text)
        assert post(http, f"{page}approve/").status_code == 302


def test_the_sample_history_comes_from_real_calls_and_pays_no_refund(demo):
    with signed_in(demo) as http:
        assert http.get("runs/?q=shipping_send").text.count("warehouse-bot") == 4
        assert "pack-Oslo" in http.get("idempotency/?with=replays").text
        assert "Nothing needs you" not in http.get("").text
        wait_until(lambda: "help-desk" in http.get("traffic/2025-06-18/").text, "the counts")
    with Wire(demo.server["url"], demo.key) as wire:
        assert wire.call("billing_list_refunds")["result"]["structuredContent"] == {"refunds": []}


def test_the_planned_failure_is_one_line_and_its_traceback_is_in_the_console(demo):
    assert "Traceback" not in demo.process.log and demo.process.log.count("hung up") == 1
    with signed_in(demo) as http:
        wait_until(lambda: "errors/err_" in http.get("errors/").text, "the error")
        page = re.search(r"errors/err_\w+/", http.get("errors/").text)[0]
        assert "in book_courier" in http.get(page).text


def test_the_printed_tour_ends_with_one_refund_without_a_browser(deployment, demo):
    tour = Process(shlex.split(demo.tour), env=deployment.env, directory=deployment.directory)
    try:
        tour.wait_for(lambda: "Now approve" in tour.log, "the confirmation")
        approve_what_waits(demo)
        with pytest.raises(RuntimeError, match="ended with 0"):
            tour.wait_for(lambda: False, "the tour's end")
    finally:
        tour.kill()
    assert "Receipt: " in tour.log
    assert tour.log.endswith("Refunds paid on this order: 1\n")


def test_the_second_teams_workspace_workflow_and_task_work(demo):
    async def use():
        standard = ElicitResult(action="accept", content={"speed": "standard"})
        async with demo.client(standard) as client:
            opened = await client.call_tool("shipping_open_parcel")
            parcel = {"parcel": opened.structured_content["workspaceHandle"]}
            await client.call_tool("shipping_add_item", {**parcel, "item": "teapot"})
            sent = await client.call_tool("shipping_send", {**parcel, "city": "Lisbon"})
            counted = await outcome(client, await client.call_tool("shipping_count_stock"))
            return sent.structured_content, counted.structured_content

    shipment, stock = asyncio.run(use())
    assert (shipment["price"], shipment["tracking"][:4], stock) == (5, "TRK-", {"result": 550})


def test_the_second_teams_tools_are_in_a_runner(deployment, demo):
    shown = deployment.start("runner", "show", "shipping", env=DEMO_DATA)
    wait_until(lambda: not shown.running, "the command")
    assert "shipping_send" in shown.log and "billing_refund" not in shown.log


def test_the_demo_keeps_out_of_an_operators_database(deployment, demo):
    assert "ignores DATABASE_URL" in demo.process.log
    assert not (deployment.directory / "operators.sqlite3").exists()
    assert (deployment.directory / ".demo" / "demo.json").stat().st_mode & 0o077 == 0


def test_a_second_demo_on_the_same_port_says_so_and_disturbs_nothing(deployment, demo):
    second = deployment.run("demo", "--port", str(httpx.URL(demo.console).port), check=False)
    assert (second.returncode, "Cannot listen" in second.stderr) == (1, True)
    with signed_in(demo) as http:
        assert http.get("").status_code == 200


def test_the_demo_refuses_a_data_folder_that_has_real_users():
    with Deployment() as real:
        real.add_user("approver")
        refused = real.run("demo", "--port", "0", check=False)
        assert (refused.returncode, "users of its own" in refused.stderr) == (1, True)
        assert not (real.data_dir / "demo.json").exists()


def test_running_it_again_keeps_the_key_and_makes_a_new_password(deployment, demo):
    demo.process.stop()  # So this test comes last.
    port = int(re.search(r"Serving shipping .*:(\d+)", demo.process.log)[1])
    wait_until(lambda: not accepts_connections(port), "its runner to stop")
    again = Demo(deployment, is_new=False)
    assert (again.key, again.password != demo.password) == (demo.key, True)
    with Wire(again.server["url"], demo.key) as wire:
        assert "refunds" in wire.call("billing_list_refunds")["result"]["structuredContent"]
        assert "workspaceHandle" in wire.result("shipping_open_parcel")["structuredContent"]
