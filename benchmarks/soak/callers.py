"""Impatient clients: they time out, hang up, send twice, and retry anywhere until they are told."""

import asyncio
import json
import random
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from tests.support.services import HOST
from tests.support.site import RUN, STATUS, YES, accept
from tests.support.wire import ELICITATION, TASKS, Json, request_parts


class Tool(NamedTuple):
    steps: tuple[str, ...] = ("once",)
    # Quick and ungated: once it has answered, an identical call with no key is a new call.
    plain: bool = False
    approval_in: tuple[str, ...] = ()  # The versions of the tools in which it needs approval.
    undos: tuple[str, ...] = ()
    fails: bool = False  # After its steps, so that its undo steps are due.
    runs: int = 1  # With those of the tools that it calls.


ALL_STEPS = ("idempotent", "atomic", "once")
ALL_UNDOS = tuple(f"undo/{kind}" for kind in ALL_STEPS)
ITEMS = 3
TOOLS = {
    "once": Tool(plain=True),
    "idempotent": Tool(("idempotent",), plain=True),
    "atomic": Tool(("atomic",), plain=True),
    "task": Tool(plain=True),
    "slow": Tool(),
    "confirmed": Tool(),
    "confirmed_task": Tool(("atomic",)),
    "steps": Tool(ALL_STEPS),
    "versioned_task": Tool(ALL_STEPS),
    "asking": Tool(ALL_STEPS),
    "asking_task": Tool(ALL_STEPS),
    "sleeping": Tool(("atomic", "once")),
    "webhook": Tool(("idempotent", "once")),
    "keyed_event": Tool(("idempotent", "once")),
    "newly_gated": Tool(plain=True, approval_in=("2",)),
    "newly_gated_task": Tool(plain=True, approval_in=("2",)),
    "extended_task": Tool(plain=True),
    "extended_gated": Tool(approval_in=("1", "2")),
    "mapping": Tool(tuple(f"{n}/{kind}" for n in range(ITEMS) for kind in ("idempotent", "once"))),
    "undoable": Tool(("atomic",), undos=ALL_UNDOS),
    "undone": Tool(("atomic",), undos=ALL_UNDOS, fails=True),
    "calling": Tool(approval_in=("1", "2"), runs=2),
}
# A runner serves each of them too, under its toolset's name.
RUNNER = "runner"
TOOLS |= {f"{RUNNER}_{name}": tool for name, tool in TOOLS.items()}
RUNNERS = ("runner1", "runner2")  # Its replicas.
IN_DOUBT = "in doubt"
REPEAT = "Send the very same call again"  # While a runner is away.
SENDS_TWICE = HANGS_UP = 0.1
SENDS_NO_KEY = 0.5
CALLS_AGAIN = 0.3  # In place of polling the task or the pending run that it was given.
SHORT_TIMEOUT, LONG_TIMEOUT = 5.0, 30.0
LATEST_HANG_UP = 0.2
FIRST_PAUSE, LONGEST_PAUSE = 0.4, 4.0


@dataclass
class Traffic:
    ports: Mapping[str, int]  # By web process.
    versions: Mapping[str, str]  # Of the tools that each process has at present.
    key: str
    requests: int = 0
    repeats: int = 0
    timeouts: int = 0


class Job:
    """One thing that a client wants done."""

    def __init__(self, number: int, seed: int, traffic: Traffic) -> None:
        self._random = random.Random(f"{seed}/{number}")
        self._traffic = traffic
        self.tag = f"job-{number}"
        self.tool = self._random.choice(list(TOOLS))
        self.in_runner = self.tool.startswith(f"{RUNNER}_")
        self.keyless = self._random.random() < SENDS_NO_KEY
        self.told: str | None = None  # The result's text, IN_DOUBT, or an unexpected reply.
        self.first_sent: dict[str, float] = {}  # When each version could first get the call.
        self._capabilities = self._random.choice([TASKS, ELICITATION])
        self._timeout = self._random.choice([SHORT_TIMEOUT, LONG_TIMEOUT])
        self._meta = {} if self.keyless else {"mcpplatform/idempotencyKey": self.tag}
        # Nothing tells its repeat from a new call, so it repeats only what was not answered.
        self._anonymous = self.keyless and TOOLS[self.tool].plain

    async def run(self) -> None:
        call = first = {"name": self.tool, "arguments": {"tag": self.tag}}
        while self.told is None:
            reply = await self._request("tools/call", call)
            result = reply.get("result", {})
            status = result.get("_meta", {}).get(STATUS)
            if status == "pending" and "In doubt" in _text(reply):  # A tool that it called is.
                status = "in_doubt"
            is_task = result.get("resultType") == "task"
            is_waiting = is_task or status == "pending"
            is_told_to_repeat = result.get("isError") and not status and REPEAT in _text(reply)
            if is_told_to_repeat or (is_waiting and self._random.random() < CALLS_AGAIN):
                await asyncio.sleep(self._random.uniform(0, LONGEST_PAUSE))
                self._traffic.repeats += 1
                call = first
            elif is_task:
                self.told = await self._follow(result["taskId"])
            elif result.get("resultType") == "input_required":
                call = call | self._answers(result) | {"requestState": result["requestState"]}
            elif status == "pending":
                await asyncio.sleep(FIRST_PAUSE)
                call = {"name": "platform_result", "arguments": {"run": result["_meta"][RUN]}}
            else:
                self.told = IN_DOUBT if status == "in_doubt" else _text(reply)

    async def _follow(self, task_id: str) -> str:
        pause = FIRST_PAUSE
        while True:
            await asyncio.sleep(pause)
            reply = await self._request("tasks/get", {"taskId": task_id})
            task = reply.get("result", {})
            if task.get("status") == "input_required":
                await self._request("tasks/update", {"taskId": task_id} | self._answers(task))
            elif task.get("status") != "working":
                return _text(task or reply)
            elif "In doubt" in task.get("statusMessage", ""):
                return IN_DOUBT
            pause = min(pause * 1.5, LONGEST_PAUSE)

    def _answers(self, asking: Json) -> Json:
        known = {"confirm": YES, "echo": accept(tag=self.tag)}
        return {"inputResponses": {name: known[name] for name in asking["inputRequests"]}}

    async def _request(self, method: str, params: Json) -> Json:
        pause = FIRST_PAUSE
        while True:
            copies = 2 if self._random.random() < SENDS_TWICE and not self._anonymous else 1
            self._traffic.repeats += copies - 1
            replies = await asyncio.gather(*(self._send(method, params) for _ in range(copies)))
            if answered := [reply for reply in replies if reply]:
                return min(answered, key=lambda reply: "result" in reply)  # Hides no error.
            self._traffic.repeats += 1
            await asyncio.sleep(self._random.uniform(0, pause))
            pause = min(pause * 2, LONGEST_PAUSE)

    async def _send(self, method: str, params: Json) -> Json | None:
        """None where a client would retry: no connection, no answer in time, or a 503."""
        traffic = self._traffic
        traffic.requests += 1
        headers, message = request_parts(method, params, self._capabilities, self._meta)
        headers |= {"Authorization": f"Bearer {traffic.key}", "Host": HOST}
        headers["Accept"] = "application/json"  # Or a slow call would come as an event stream.
        web = self._random.choice(list(traffic.ports))
        try:
            async with asyncio.timeout(self._timeout):
                reader, writer = await asyncio.open_connection(HOST, traffic.ports[web])
                with closing(writer):
                    if params.get("name") == self.tool:
                        for part in RUNNERS if self.in_runner else [web]:
                            self.first_sent.setdefault(traffic.versions[part], time.time())
                    writer.write(_encode(headers, message))
                    if self._random.random() < HANGS_UP:
                        await asyncio.sleep(self._random.uniform(0, LATEST_HANG_UP))
                        if not self._anonymous:
                            return None
                        writer.write_eof()  # A hang-up, after which it reads what was sent before.
                    return _decode(await reader.read())
        except OSError as error:
            traffic.timeouts += isinstance(error, TimeoutError)
            return None


def _encode(headers: dict[str, str], message: Json) -> bytes:
    """By hand, since an HTTP library would take much of the CPU that the cluster needs."""
    body = json.dumps(message)
    fields = headers | {"Content-Length": str(len(body)), "Connection": "close"}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"POST /mcp HTTP/1.1\r\n{head}\r\n{body}".encode()


def _decode(response: bytes) -> Json | None:
    status, _, content = response.partition(b"\r\n\r\n")
    return None if not content or status.startswith(b"HTTP/1.1 503") else json.loads(content)


def _text(holder: Json) -> str:
    result = holder.get("result")
    return str(result["content"][0]["text"]) if result else json.dumps(holder)
