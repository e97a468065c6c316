"""Failing a workflow that reaches outside the process from its own body, which is replayed."""

import os
import sys
import traceback
from functools import cache
from typing import Any

from apps.engine.program import current_workflow
from apps.engine.stops import Misuse

_EFFECTS = {
    **dict.fromkeys(
        ("socket.connect", "socket.bind", "socket.sendto", "http.client.send"), "Using a socket"
    ),
    **dict.fromkeys(
        ("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.posix_spawn"),
        "Starting a process",
    ),
    **dict.fromkeys(
        ("open", "os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.truncate", "os.symlink"),
        "Writing a file",
    ),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# An import caches bytecode, and a log line does no harm twice.
_EXCUSED = ("importlib._bootstrap", "_frozen_importlib", "logging.", "_pytest.assertion.")


@cache
def install() -> None:
    """For good, since Python cannot remove an audit hook. It looks only at workflows."""
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EFFECTS:
        return
    execution = current_workflow.get()
    if execution is None or execution.busy_with or (event == "open" and not args[2] & _WRITING):
        return
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if not any(f"{module}.".startswith(_EXCUSED) for module in modules):
        message = f"{_EFFECTS[event]} outside a step would be repeated on replay. Move it into one."
        raise execution.refuse(Misuse(message))
