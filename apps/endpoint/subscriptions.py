"""Serves `subscriptions/listen`: a stream of notifications about lists, resources and tasks.

A stream lives on the event loop, and holds neither a thread nor a database connection.
"""

import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress

from django.conf import settings

from mcpplatform.apps.access import scopes
from mcpplatform.apps.catalog import registry
from mcpplatform.apps.concurrency import thread_pool
from mcpplatform.apps.database import clock, connections
from mcpplatform.apps.endpoint import credentials, hub, tasks, traffic
from mcpplatform.apps.endpoint.exchange import Exchange
from mcpplatform.apps.endpoint.hub import Listener
from mcpplatform.apps.runs import delivery, usage
from mcpplatform.apps.runs.delivery import Delivery
from mcpplatform.apps.runs.models import Run
from mcpplatform.apps.traffic import retirement
from mcpplatform.authoring import Caller
from mcpplatform.protocol import replies, wire
from mcpplatform.protocol.errors import ProtocolError, malformed
from mcpplatform.protocol.requests import Filter, Request
from mcpplatform.protocol.versions import READ_RESOURCE, SUBSCRIPTION_ID
from mcpplatform.protocol.wire import JsonObject

KEEP_ALIVE = settings.MCP_SSE_KEEP_ALIVE.total_seconds()
MAX_SUBJECTS = 1000


async def listen(exchange: Exchange, caller: Caller, request: Request) -> JsonObject:
    wanted = request.params.notifications
    if wanted is None:
        raise malformed("subscriptions/listen needs params.notifications.")
    if wanted.task_ids:
        request.client.require(["tasks"])
    if len(wanted.task_ids or ()) + len(wanted.resource_subscriptions or ()) > MAX_SUBJECTS:
        raise malformed(f"A stream can follow at most {MAX_SUBJECTS:,} resources and tasks.")
    require_scope(exchange.selection.narrow(caller), wanted.resource_subscriptions or ())
    task_ids = (
        await thread_pool.query(_own_tasks, caller, wanted.task_ids) if wanted.task_ids else []
    )
    credential = credentials.presented(exchange)
    listener = Listener(credential, await credentials.identify(credential), exchange.selection)
    agreed = _agree(listener, wanted, task_ids)
    # A stream that follows nothing would never speak again, so it ends at once and takes no slot.
    with hub.current().registered(exchange, listener) if agreed else nullcontext():
        stream = Stream(exchange, listener, {SUBSCRIPTION_ID: request.id})
        await stream.send("subscriptions/acknowledged", {"notifications": agreed})
        traffic.count(exchange)
        if agreed:
            await stream.run()
    return {"_meta": {SUBSCRIPTION_ID: request.id}}


class Stream:
    """Writes a listener's events to its client, with keep-alives in between."""

    def __init__(self, exchange: Exchange, listener: Listener, meta: JsonObject) -> None:
        self._exchange = exchange
        self._listener = listener
        self._meta = {"_meta": meta} if meta else {}
        self._told: dict[str, int] = {}  # By task: a hash of how it last stood.
        self._finished: set[str] = set()
        self._spoke_at = time.monotonic()

    async def run(self) -> None:
        listener = self._listener
        self._look_at_tasks()
        while not listener.ended and (left := listener.identity.expires - clock.timestamp()) > 0:
            if listener.unsent:
                kind, subject = next(iter(listener.unsent))
                del listener.unsent[kind, subject]
                await self.tell(kind, subject)
            # Many an event comes to nothing, so silence is counted from the last word.
            elif (silence := time.monotonic() - self._spoke_at) < KEEP_ALIVE:
                await listener.wait(min(KEEP_ALIVE - silence, left))
            else:
                await self.write(None)
                await self.when_quiet()

    async def when_quiet(self) -> None:
        self._look_at_tasks()  # In case the bus lost an event.
        self._end_if_retired()

    def relies_on(self) -> list[str]:
        """The subjects whose retirement ends the stream."""
        return [self._exchange.client.protocol_version]

    def is_refused(self, subject: str) -> bool:
        return retirement.refuses(
            subject, self._listener.identity.caller, self._exchange.client.name
        )

    def _end_if_retired(self) -> None:
        if any(map(self.is_refused, self.relies_on())):
            self._listener.end()

    async def send(
        self, method: str, params: JsonObject, deliveries: Sequence[Delivery] = ()
    ) -> None:
        message = replies.notification(f"notifications/{method}", params | self._meta)
        await self.write(message, deliveries)

    async def write(self, message: bytes | None, deliveries: Sequence[Delivery] = ()) -> None:
        self._spoke_at = time.monotonic()
        await self._exchange.send_event(message)
        if deliveries and not self._exchange.has_hung_up():
            delivery.record(delivery.in_event(deliveries, message))

    def _look_at_tasks(self) -> None:
        for task_id in self._listener.task_ids:
            if task_id not in self._finished:
                self._listener.tell("task", task_id)

    async def tell(self, kind: str, subject: str) -> None:
        caller = self._listener.identity.caller
        if kind == "rules":
            self._end_if_retired()
            self._look_at_tasks()  # A question that was withheld may be allowed now.
        elif kind == "list":
            await self.send(f"{subject}/list_changed", {})
        elif kind == "uri" and _may_read(self._listener.viewer, subject):
            await self.send("resources/updated", {"uri": subject})
        elif kind == "task":
            # A task that has gone out of reach, or a database that has, is simply not reported.
            with suppress(ProtocolError, *connections.DATABASE_AWAY):
                await self._tell_task(await thread_pool.query(tasks.load, caller, subject))

    async def _tell_task(self, run: Run) -> None:
        task = tasks.detail(run, self._exchange.client)
        features = set(traffic.features_asked(task))
        refused = any(map(self.is_refused, features))
        standing = [task["status"], task.get("statusMessage"), list(task.get("inputRequests", ()))]
        if self._told.get(run.id) != (mark := hash(wire.encode([standing, refused]))):
            self._told[run.id] = mark
            # Apart from the stream's own count, which was made when it opened.
            for feature in features:
                usage.count(run, feature, "retired" if refused else "input_required")
            if not refused:  # A notification cannot be an error. `tasks/get` gives the reason.
                await self.send("tasks", task, delivery.of(run))
        if run.finished:
            self._finished.add(run.id)


def require_scope(caller: Caller, uris: Iterable[str]) -> None:
    """Refuse unless all of these can be read, naming every missing scope in one refusal."""
    if scopes.EVERYTHING not in caller.scopes:
        found = filter(
            None, (registry.current().resolve(READ_RESOURCE, uri, caller) for uri in uris)
        )
        needed = {scopes.needed(tool.spec.toolset, writes=False) for tool, _ in found}
        if lacking := sorted(each for each in needed if not scopes.includes(caller.scopes, each)):
            raise scopes.InsufficientScope(" ".join(lacking))


def _may_read(caller: Caller, uri: str) -> bool:
    found = registry.current().resolve(READ_RESOURCE, uri, caller)
    return found is not None and scopes.allows(caller, found[0].spec.toolset, writes=False)


def _own_tasks(caller: Caller, task_ids: list[str]) -> list[str]:
    return [task_id for task_id in dict.fromkeys(task_ids) if tasks.find(caller, task_id)]


def _agree(listener: Listener, wanted: Filter, tasks: list[str]) -> JsonObject:
    """Set what the listener follows. What is unknown or someone else's is left out alike."""
    catalog, caller = registry.current(), listener.viewer
    lists = {
        "tools": wanted.tools_list_changed,
        "prompts": wanted.prompts_list_changed,
        "resources": wanted.resources_list_changed,
    }
    uris = dict.fromkeys(wanted.resource_subscriptions or ())
    listener.listings = [listing for listing, asked in lists.items() if asked]
    listener.uris = [uri for uri in uris if catalog.resolve(READ_RESOURCE, uri, caller)]
    listener.task_ids = tasks
    agreed: JsonObject = {f"{listing}ListChanged": True for listing in listener.listings}
    subjects = {"resourceSubscriptions": listener.uris, "taskIds": tasks}
    return agreed | {name: found for name, found in subjects.items() if found}
