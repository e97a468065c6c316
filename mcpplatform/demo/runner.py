"""The logistics team's runner, as a child of the demo that ends when the demo does."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mcpplatform.demo import logs
from mcpplatform.runner import cli, session


@contextmanager
def running(port: int, secret: str) -> Iterator[None]:
    command = [
        sys.executable,
        "-m",
        __name__,
        "--tools=mcpplatform.demo.shipping",
        f"--port={port}",
    ]
    env = os.environ | {cli.SECRET: secret}
    # In a session of its own, so that on Ctrl-C it outlasts the calls that the platform finishes.
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _stop_with_parent() -> None:
    """The pipe closes however the demo ends, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    session.logger.addFilter(logs.drop_planned)  # The platform tells of it.
    cli.main()
