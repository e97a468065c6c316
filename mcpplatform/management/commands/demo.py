import json
import shlex
import socket
import sys
import threading
import time
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.management import CommandError, CommandParser, call_command

from mcpplatform import demo
from mcpplatform.apps.access.errors import InvalidChange
from mcpplatform.apps.runs import faults
from mcpplatform.demo import logs, runner, seed
from mcpplatform.management.base import PlatformCommand
from mcpplatform.management.commands.serve import require_free_port

HOST = "127.0.0.1"
RUNNER_WAIT = 30.0
POLL_INTERVAL = 0.05
WELCOME = """
The mcpplatform demo is running. Ctrl-C stops it.

  Endpoint  {url}/mcp
  Key       {key}

  Console   {url}/admin/
  Username  {approver}
  Password  {password}

Client configuration, which acts as the user "{requester}":

{configuration}

Try this:

  1. Ask your client to refund 20 on order A1001, and confirm.
  2. Sign in to the console, where the refund is waiting, and approve it.
  3. Ask for the result, then for the list of refunds. There is one, whatever was resent.

With no client at hand, this does steps 1 and 3, and resends the confirmation 40 times:

  {tour}

The console already has some history. One parcel, to Atlantis, is in doubt, because its
courier never answers. Settle it, or send a parcel of your own.
The tools are in {source}.
Those in shipping.py are served from a runner, a process of their own.
"""


class Command(PlatformCommand):
    help = "Serve example toolsets on loopback, and print how to connect and sign in."
    is_server = True
    requires_system_checks = ["toolsets"]

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")

    def handle(self, *args: Any, **options: Any) -> None:
        if not apps.is_installed(demo.APP):
            raise CommandError("Start the demo with: mcpplatform demo")
        # First, so that a second demo does not change the password of the one that is running.
        require_free_port(HOST, options["port"])
        try:
            seed.claim_folder()
        except InvalidChange as error:
            raise CommandError(str(error)) from None
        super().handle(*args, **options)

    def run(self, **options: Any) -> None:
        faults.logger.addFilter(logs.shorten_planned)
        port = options["port"] or _free_port()
        welcome = _welcome(f"http://{HOST}:{port}")
        runner_port = _free_port()
        secret = seed.register_runner(f"http://{HOST}:{runner_port}")
        with runner.running(runner_port, secret):
            threading.Thread(target=_when_ready, args=(welcome, port), daemon=True).start()
            call_command("serve", host=HOST, port=port)


def _welcome(url: str) -> str:
    key, password = seed.prepare(f"{url}/mcp")
    server = {"type": "http", "url": f"{url}/mcp", "headers": {"Authorization": f"Bearer {key}"}}
    return WELCOME.format(
        url=url,
        key=key,
        password=password,
        requester=seed.REQUESTER,
        approver=seed.APPROVER,
        configuration=json.dumps({"mcpServers": {"mcpplatform": server}}, indent=2),
        tour=shlex.join([sys.executable, "-m", f"{demo.APP}.tour", str(settings.MCP_DATA_DIR)]),
        source=demo.__path__[0],
    )


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _when_ready(welcome: str, port: int) -> None:
    while True:
        time.sleep(POLL_INTERVAL)
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                break
    deadline = time.monotonic() + RUNNER_WAIT
    while not seed.runner_is_served():
        if time.monotonic() > deadline:
            print(f"The shipping tools are not served. {seed.runner_problem()}", file=sys.stderr)
            break
        time.sleep(POLL_INTERVAL)
    print(welcome, flush=True)
    seed.make_history(f"{HOST}:{port}")
