"""Impatient clients: they hang up, send twice, and retry on any instance until they are told."""

import asyncio
import json
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from tests.support.services import HOST
from tests.support.site import RUN, STATUS, YES, accept
from tests.support.wire import ELICITATION, TASKS, Json, request_parts

ALL_STEPS = ("idempotent", "atomic", "once")
# For each tool: the steps that it takes, and whether a retry is safe without a key.
TOOLS = {
    "once": (("once",), False),
    "idempotent": (("idempotent",), False),
    "atomic": (("atomic",), False),
    "task": (("once",), False),
    "confirmed": (("once",), True),
    "confirmed_task": (("atomic",), True),
    "steps": (ALL_STEPS, True),
    "versioned_task": (ALL_STEPS, True),
    "asking": (ALL_STEPS, True),
    "asking_task": (ALL_STEPS, True),
    "sleeping": (("atomic", "once"), True),
}
IN_DOUBT = "in doubt"
SENDS_TWICE = HANGS_UP = 0.1
PATIENCE = 30.0
FIRST_PAUSE, LONGEST_PAUSE = 0.4, 4.0


@dataclass
class Traffic:
    ports: Sequence[int]
    key: str
    requests: int = 0
    repeats: int = 0


class Job:
    """One thing that a client wants done."""

    def __init__(self, number: int, seed: int, traffic: Traffic) -> None:
        self._random = random.Random(f"{seed}/{number}")
        self._traffic = traffic
        self.tag = f"job-{number}"
        self.tool = self._random.choice(list(TOOLS))
        self.steps, guarded = TOOLS[self.tool]
        self.told: str | None = None  # The result's text, IN_DOUBT, or an unexpected reply.
        self._capabilities = self._random.choice([TASKS, ELICITATION])
        keyless = guarded and self._random.random() < 0.5
        self._meta = {} if keyless else {"mcpplatform/idempotencyKey": self.tag}

    async def run(self) -> None:
        call: Json = {"name": self.tool, "arguments": {"tag": self.tag}}
        while self.told is None:
            reply = await self._request("tools/call", call)
            result = reply.get("result", {})
            status = result.get("_meta", {}).get(STATUS)
            if result.get("resultType") == "task":
                self.told = await self._follow(result["taskId"])
            elif result.get("resultType") == "input_required":
                call = call | self._answers(result) | {"requestState": result["requestState"]}
            elif status == "pending":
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
            elif task.get("statusMessage", "").startswith("In doubt"):
                return IN_DOUBT
            pause = min(pause * 1.5, LONGEST_PAUSE)

    def _answers(self, asking: Json) -> Json:
        known = {"confirm": YES, "echo": accept(tag=self.tag)}
        return {"inputResponses": {name: known[name] for name in asking["inputRequests"]}}

    async def _request(self, method: str, params: Json) -> Json:
        pause = FIRST_PAUSE
        while True:
            copies = 2 if self._random.random() < SENDS_TWICE else 1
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
        patience = self._random.uniform(0, 0.2) if self._random.random() < HANGS_UP else PATIENCE
        with suppress(OSError):  # Which includes the timeout.
            async with asyncio.timeout(patience):
                return await _post(self._random.choice(traffic.ports), headers, message)
        return None


async def _post(port: int, headers: dict[str, str], message: Json) -> Json | None:
    """By hand, since an HTTP library would take much of the CPU that the cluster needs."""
    body = json.dumps(message)
    fields = headers | {"Content-Length": str(len(body)), "Connection": "close"}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        writer.write(f"POST /mcp HTTP/1.1\r\n{head}\r\n{body}".encode())
        status, _, content = (await reader.read()).partition(b"\r\n\r\n")
    finally:
        writer.close()
    return None if not content or status.startswith(b"HTTP/1.1 503") else json.loads(content)


def _text(holder: Json) -> str:
    result = holder.get("result")
    return str(result["content"][0]["text"]) if result else json.dumps(holder)
