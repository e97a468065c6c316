"""The commands, and the settings that they read."""

import os
import re
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.deployment import Deployment
from tests.support.seeding import prepare
from tests.support.services import free_port, wait_until
from tests.support.wire import TASKS, Wire

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def deployment():
    with Deployment() as deployment:
        prepare(deployment)
        deployment.add_user("ann", "payments", "finance:Approver", password="correct horse")
        yield deployment


def the_one_line(done):
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    return line


def test_a_first_start_needs_no_settings_and_keeps_its_files_private():
    with Deployment() as deployment:
        del deployment.env["MCP_SECRET_KEY"], deployment.env["MCP_DATA_DIR"]
        with ThreadPoolExecutor() as pool:  # Each finds no database, and migrates it.
            list(pool.map(deployment.add_user, ["ann", "bob", "cyd"]))
        server = deployment.serve(env={"MCP_MAX_BODY_BYTES": "1000"})
        with Wire(server.url, deployment.key("bob")) as wire:
            assert [tool["name"] for tool in wire.listed()] == ["platform_result"]
            assert wire.post("tools/list", {"cursor": "x" * 1000}).status_code == 413
        data = deployment.directory / ".mcpplatform"
        for path in (data, data / "secret_key", data / "db.sqlite3"):
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_a_failed_change_leaves_nothing_behind(deployment):
    done = deployment.run("user", "add", "bob", "--team", "a", "--team", "b:boss", check=False)
    assert "Roles: member, approver, admin" in the_one_line(done)
    assert deployment.run("user", "list").stdout == "ann\tpayments:member finance:approver\n"


def test_a_key_is_printed_alone_listed_by_prefix_and_revoked_by_it(deployment):
    options = ["--scope", "api", "--expires", "2099-01-31", "--label", "laptop"]
    key = deployment.run("key", "create", "ann", *options).stdout
    assert re.fullmatch(r"mcp_\w+\n", key)
    listed = deployment.run("key", "list", "ann").stdout
    assert listed == f"{key[:16]}\tann\tapi\tuntil 2099-01-31 00:00 UTC\tlaptop\n"
    deployment.run("key", "revoke", key[:16])
    assert "\trevoked\t" in deployment.run("key", "list").stdout


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("key create nobody", "no user 'nobody'"),
        ("key create ann --expires 2001-01-01", "already past"),
        ("key revoke mcp_", "no such key"),
        ("user add a/b", "'a/b' is not a valid name"),
        ("user add \udcff", "UTF-8"),
        ("user add bob --password-stdin", "no password"),
        ("grant add vault --team nobody", "no team 'nobody'"),
        ("grant revoke vault --user ann", "not granted"),
    ],
)
def test_a_mistaken_command_is_told_so_in_one_line(deployment, command, hint):
    assert hint in the_one_line(deployment.run(*command.split(), check=False))


@pytest.mark.parametrize(
    ("name", "value"),
    [("MCP_MAX_BODY_BYTES", "4MB"), ("MCP_APPS", "no_such_app")],
)
def test_a_mistaken_setting_is_named_in_one_line(name, value):
    with Deployment(env={name: value}) as deployment:
        assert name in the_one_line(deployment.run("check", check=False))


def test_a_database_that_is_down_is_one_line_without_its_password():
    with Deployment(database_url=f"postgres://u:hunter2@127.0.0.1:{free_port()}/db") as deployment:
        line = the_one_line(deployment.run("user", "list", check=False))
    assert "the database cannot be used" in line
    assert "hunter2" not in line


def test_a_file_that_is_no_database_is_one_line():
    with Deployment(database_url="sqlite:///notes.txt") as deployment:
        (deployment.directory / "notes.txt").write_text("Buy milk. " * 20)
        line = the_one_line(deployment.run("user", "list", check=False))
    assert line.endswith("(DATABASE_URL): file is not a database")


def test_postgresql_that_is_not_migrated_is_one_line(postgres):
    with Deployment(database_url=postgres.create_database()) as deployment:
        assert "Run: mcpplatform migrate" in the_one_line(deployment.run("serve", check=False))


def test_a_port_in_use_is_one_line(deployment):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = deployment.run("serve", "--port", str(taken.getsockname()[1]), check=False)
    assert "already in use" in the_one_line(done)


def test_a_model_with_no_migration_stops_the_server_and_names_the_remedy(deployment, monkeypatch):
    (app := deployment.directory / "loans").mkdir()
    (app / "models.py").write_text("from django.db import models\nclass Loan(models.Model): pass")
    monkeypatch.setitem(deployment.env, "MCP_APPS", "loans/")
    assert "makemigrations loans" in the_one_line(deployment.run("serve", check=False))
    deployment.run("makemigrations", "loans")
    assert deployment.serve().stop() == 0


WINDOWS_TOOLS = """\
from mcpplatform import Toolset\r
cafe = Toolset("cafe", team="payments")\r
@cafe.tool(read_only=True)\r
def order() -> str:\r
    "Order."\r
    return "Café"\r
"""


def test_tools_saved_by_notepad_are_served_until_ctrl_c(deployment):
    (deployment.directory / "My Tools.py.txt").write_text(WINDOWS_TOOLS, "utf-8-sig")
    server = deployment.serve("--tools", "My Tools.py.txt", "--anonymous", "ann")
    with Wire(server.url) as wire:
        assert wire.result("cafe_order")["structuredContent"] == {"result": "Café"}
    os.kill(server.pid, signal.SIGINT)
    wait_until(lambda: not server.running, "the server to end")
    assert (server.stop(), "Traceback" in server.log) == (0, False)


STUCK_TOOLS = """
import threading
from mcpplatform import Toolset

jobs = Toolset("jobs", team="payments")

@jobs.tool(task=True)
def hang() -> None:
    "Hang."
    print("hanging")
    threading.Event().wait()
"""


def test_ctrl_c_waits_for_a_step_and_a_second_one_does_not(deployment):
    (deployment.directory / "jobs.py").write_text(STUCK_TOOLS)
    server = deployment.serve("--tools", "jobs.py", "--anonymous", "ann")
    with Wire(server.url, capabilities=TASKS) as wire:
        wire.result("jobs_hang")
    server.wait_for(lambda: "hanging" in server.log, "the step")
    os.kill(server.pid, signal.SIGINT)
    server.wait_for(lambda: "Another Ctrl-C" in server.log, "the notice")
    os.kill(server.pid, signal.SIGINT)
    assert (server.stop(), "Traceback" in server.log) == (-signal.SIGINT, False)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_tools_in_another_encoding_are_one_line(deployment, encoding):
    (deployment.directory / "cafe.py").write_text(WINDOWS_TOOLS, encoding)
    line = the_one_line(deployment.run("serve", "--tools", "cafe.py", check=False))
    assert re.search(r"cafe\.py.*Save it as UTF-8", line)


def test_ctrl_c_during_a_command_prints_no_traceback(deployment):
    (deployment.directory / "slow.py").write_text("raise KeyboardInterrupt")
    done = deployment.run("check", "--tools", "slow.py", check=False)
    assert (done.returncode, done.stderr) == (130, "")


def test_another_projects_settings_in_the_shell_are_not_used(deployment, monkeypatch):
    monkeypatch.setitem(deployment.env, "DJANGO_SETTINGS_MODULE", "mysite.settings")
    assert deployment.run("user", "list").stdout.startswith("ann")


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("command", ["user list", "audit ."])
def test_output_that_nobody_reads_ends_a_command_quietly(deployment, command, unbuffered):
    (deployment.directory / "server.py").write_text("import mcp\n")
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as output:
        done = subprocess.run(
            [sys.executable, "-m", "mcpplatform", *command.split()],
            env=deployment.env | {"PYTHONUNBUFFERED": unbuffered},
            cwd=deployment.directory,
            stdout=output,
            stderr=subprocess.PIPE,
        )
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


@pytest.mark.parametrize(("url", "cause"), [("http://tools.example", "not https"), ("", "unset")])
def test_the_deployment_check_names_the_address_as_the_cause_of_insecure_settings(url, cause):
    with Deployment(env={"MCP_PUBLIC_URL": url}) as plain:
        done = plain.run("check", "--deploy", "--fail-level", "WARNING", check=False)
    assert done.returncode == 1 and cause in done.stderr
    assert "set MCP_PUBLIC_URL to its https://" in done.stderr and "security.W" not in done.stderr


def test_an_idle_connection_is_closed_after_the_time_that_is_set(deployment):
    server = deployment.serve(env={"MCP_KEEP_ALIVE_SECONDS": "1"})
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request("GET", "/healthz")
        assert connection.getresponse().read()
        assert connection.sock.recv(1) == b""
    server.stop()
