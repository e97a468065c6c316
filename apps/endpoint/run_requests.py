"""A request's dealings with a run: starting, joining or answering it, and waiting for its news.

The work happens on one of the toolset's threads. The waiting holds no thread.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from django.conf import settings

from mcpplatform import time_slices
from mcpplatform.apps.approvals import confirmations, policy_cache
from mcpplatform.apps.concurrency import thread_pool
from mcpplatform.apps.database import clock, connections
from mcpplatform.apps.endpoint import run_results, tasks
from mcpplatform.apps.engine import executor, new_runs
from mcpplatform.apps.engine.active_runs import active
from mcpplatform.apps.engine.sessions import Call
from mcpplatform.apps.events import bus
from mcpplatform.apps.limits import memory
from mcpplatform.apps.runs import admission, links, questions, selectors, transitions
from mcpplatform.apps.runs.leases import Lease
from mcpplatform.apps.runs.models import IdempotencyKey, Run
from mcpplatform.apps.runs.states import Awaiting, RunStatus
from mcpplatform.authoring import ToolError
from mcpplatform.backend import NEEDS_CONFIRMATION, Arguments, Digests
from mcpplatform.protocol.errors import ProtocolError, unavailable
from mcpplatform.protocol.replies import RAN_AT_KEY, REPEAT_KEY, RUN_KEY
from mcpplatform.protocol.wire import Json, JsonObject

# Most calls end within this, and so never subscribe to anything.
HEAD_START = 0.25
# In case the bus loses an event.
POLL_INTERVAL = 1.0
# A client that repeats a call has probably timed out, and may give up again after 5 s.
REPEAT_HOLD = 3.5
# A request that waited this long to be read may have been given up.
LATE = 1.0

_OUT_OF_REACH = (ProtocolError, *connections.DATABASE_AWAY)
_LONG_WAITS = (
    Awaiting.CONFIRMATION,
    Awaiting.APPROVAL,
    Awaiting.TIMER,
    Awaiting.EVENT,
    Awaiting.VERDICT,
    Awaiting.PERSON,
    Awaiting.WORKER,
)

# Not the platform's own threads, since one busy toolset may have many calls waiting.
_repeats = thread_pool.ThreadPool("repeats", 4)


class RunRequest:
    def __init__(self, call: Call, arguments: Arguments | Digests) -> None:
        """An answer to a question needs only the digests of its arguments."""
        self._call, self._arguments, self._channel = call, arguments, call.channel
        self._began = time.monotonic()
        arrived_at = call.channel.arrived_at()
        self._arrived_at, self._is_late = clock.at(arrived_at), self._began > arrived_at + LATE
        self._changed = asyncio.Event()
        self._digests = Digests("", "")
        self._run_id = ""  # Set once the run is stored and this request's answers are in.
        self._at_stake = ""  # Before that, the run which a write of this request may set going.
        self._joined_by = ""  # The `KeySource`, if this call repeats an earlier one.
        self._ended: Run | None = None  # That one's run, if it was over by then.
        self._short_hold: float | None = None
        self._problems: dict[str, str] = {}
        self._is_queued = False  # Whether it waits for a thread to start or join a run on.
        self._joining = threading.Lock()

    async def call(self) -> JsonObject:
        job = self._answer if self._call.request_state else self._start
        self._is_queued = not self._call.request_state
        # Or a process that has fallen behind would work only for callers who have given up.
        is_droppable = self._is_late and self._channel.pauses_run and not self._call.request_state
        if is_droppable and self._channel.has_hung_up():
            raise unavailable("Its caller had left when the call was read, so nothing was done.")
        return self._present(await self._until_ready(self._call.spec.toolset, job))

    async def repeat(self, key: IdempotencyKey) -> JsonObject:
        """For a call that has already joined the key's run."""
        self._digests = self._digest()
        self._join(key)
        return self._present(
            await self._until_ready(self._call.spec.toolset, partial(self._go_on, key.run))
        )

    async def poll(self, run: Run, seconds: float) -> JsonObject:
        """Wait at most `seconds` for news of another call's run. The request may answer it too."""
        self._channel.is_poll, self._short_hold = True, seconds
        if self._call.request_state:
            return self._present(await self._until_ready(run.toolset, self._answer))
        self._run_id = run.id  # So that a busy toolset cannot keep the request past its time.

        def go_on() -> Run:
            self._digests = self._digest()
            return self._go_on(run)

        return self._present(await self._until_ready(self._call.spec.toolset, go_on))

    # On a thread.

    def _digest(self) -> Digests:
        if isinstance(self._arguments, Digests):
            return self._arguments
        return self._arguments.digests(self._call.fingerprint)

    def _start(self) -> Run:
        call, arguments = self._call, self._arguments
        assert isinstance(arguments, Arguments)
        with self._joining:
            self._is_queued = False
        if self._run_id:
            return self._go_on(self._look())
        _require_capabilities(call)
        run, keys = self._with_keys(new_runs.build)
        self._at_stake = run.id
        if key := admission.admit(run, keys, self._digests):
            self._join(key)
            return self._go_on(key.run)
        self._run_id = run.id
        if run.detached:
            transitions.wake(run)
            return run
        run = executor.execute(Lease(run), call.tool, self._channel, arguments)
        # Answers that come with no state cost nothing to believe where nothing can change.
        while call.spec.read_only and call.responses and run.awaiting == Awaiting.INPUT:
            receipt = questions.record(run.id, call.responses, unsigned=True, inline=True)
            self._problems = receipt.problems
            if run.detached or not receipt.accepted:
                break
            run = self._go_on(receipt.run)
        return self._go_on(run)

    def _join_if_repeat(self) -> None:
        """For a call that is still queued. If this fails, `_start` does the same and says why."""
        with self._joining, suppress(ToolError, *_OUT_OF_REACH):
            if self._is_queued:
                run, keys = self._with_keys(new_runs.draft)
                if key := admission.join(run, keys, self._digests):
                    self._join(key)

    def _join(self, key: IdempotencyKey) -> None:
        self._joined_by, self._short_hold = key.source, REPEAT_HOLD
        self._ended = key.run if key.run.finished else None
        self._run_id = key.run.id

    def _with_keys(self, make: Callable[..., Run]) -> tuple[Run, list[IdempotencyKey]]:
        call, arguments = self._call, self._arguments
        assert isinstance(arguments, Arguments)

        def new_run() -> Run:
            self._digests = self._digest()
            return make(call, arguments, self._digests, self._arrived_at)

        policy_cache.load_if_stale()
        if (weight := self._channel.weight) < memory.HEAVY:
            run = new_run()
        else:
            run = time_slices.run(weight // memory.OBJECT_WEIGHT, new_run)
        own_key, is_under_policy = arguments.key(call.fingerprint), policy_cache.guards(call.tool)
        return run, admission.assign_keys(
            run, call.spec, self._digests, own_key, call.keys, is_under_policy
        )

    def _answer(self) -> Run:
        call = self._call
        self._digests = self._digest()
        run, seen_round = run_results.read_state(call, self._digests)
        is_resent = not all(map(questions.is_consent, (call.responses or {}).values()))
        if run.awaiting == Awaiting.INPUT:
            given, self._at_stake = call.responses or {}, run.id
            receipt = questions.record(run.id, given, seen_round=seen_round, inline=True)
            run, self._problems = receipt.run, receipt.problems
            is_resent &= not (receipt.accepted or run.awaiting == Awaiting.INPUT)
        if is_resent:
            self._short_hold = self._short_hold if self._channel.is_poll else REPEAT_HOLD
            admission.count_duplicate(run, "resent answer")
        return self._go_on(run)

    def _go_on(self, run: Run) -> Run:
        """Execute the run if it is this request's to execute, and return it as it then stands."""
        self._run_id = run.id
        if run.awaiting == Awaiting.CALLER:
            run = questions.unpause(run.id)
        if run.status == RunStatus.QUEUED and not run.detached:
            run = executor.advance(run, self._channel)
            if run.status == RunStatus.QUEUED and not run.detached:
                transitions.wake(run)
        return confirmations.move_to_console(selectors.with_questions(run))

    def _look(self) -> Run:
        run = selectors.load(self._run_id)
        assert run
        return selectors.with_questions(run)

    # On the event loop.

    async def _until_ready(self, toolset: str, work: Callable[[], Run]) -> Run:
        self._submit(toolset, work)
        try:
            await self._pause(HEAD_START)
            if self._job.done() and (left := self._left_by_job()) and self._is_ready(left):
                return left
            with ExitStack() as following:
                if self._is_queued and self._call.spec.is_tool:
                    self._look_for_earlier_run(following)
                return await self._watch(following)
        except BaseException as error:
            if not self._job.done():
                # Whoever is told of a failure has not merely lost their connection.
                self._channel.pauses_run |= isinstance(error, Exception)
                self._channel.gone = True
                for execution in active.of(self._run_id):
                    execution.interrupt()
            raise
        finally:
            self._channel.run_id = self._run_id
            self._job.cancel()

    def _submit(self, toolset: str, work: Callable[[], Run]) -> None:
        self._job = thread_pool.of_toolset(toolset).run(work)
        self._job.add_done_callback(lambda _: self._changed.set())

    def _look_for_earlier_run(self, following: ExitStack) -> None:
        """A retry that waited its turn could time out again and again, until it no longer joins."""

        def wake(looking: "asyncio.Future[None]") -> None:
            if not (looking.cancelled() or looking.exception()):
                self._changed.set()

        with suppress(ProtocolError):
            looking = _repeats.run(self._join_if_repeat)
            looking.add_done_callback(wake)
            following.callback(looking.cancel)

    async def _watch(self, following: ExitStack) -> Run:
        topic = ""
        while not self._ended:
            working = not self._job.done()
            if not working and (left := self._left_by_job()) and left.finished:
                return left
            if self._run_id and not topic:
                topic = transitions.topic(self._run_id)
                following.enter_context(bus.following(topic, self._on_event))
            if not self._run_id and self._is_overdue(working):
                if self._at_stake:
                    raise run_results.out_of_reach(self._call, self._at_stake)
                raise unavailable("This toolset is too busy to start the call.")
            if self._run_id and (run := await self._look_through_outage()):
                # While the job goes on, it may be about to answer the question that it shows.
                if self._is_ready(run) and not (working and run.questions):
                    return run
                if self._call.spec.is_tool and self._is_overdue(working):
                    return await self._let_go(run)
                if run.awaiting == Awaiting.CALLER and not working:  # Its first request has gone.
                    self._submit(run.toolset, partial(self._go_on, run))
            seconds = self._deadline() - time.monotonic()
            await self._pause(min(POLL_INTERVAL, seconds) if seconds > 0 else POLL_INTERVAL)
        return self._ended

    def _left_by_job(self) -> Run | None:
        """None if an outage cut the job short. Its run will be recovered, and so is awaited."""
        try:
            return self._job.result()
        except connections.DATABASE_AWAY as error:
            if self._run_id:
                return None
            if self._at_stake and connections.leaves_doubt(error):
                raise run_results.out_of_reach(self._call, self._at_stake) from None
            raise

    async def _look_through_outage(self) -> Run | None:
        """A 503 invites a retry, so a call that may be taking effect is held for as long as any."""
        try:
            return await thread_pool.query(self._look)
        except _OUT_OF_REACH:
            if self._channel.is_poll:
                raise
            if time.monotonic() < self._deadline():
                return None
            raise run_results.out_of_reach(self._call, self._run_id) from None

    async def _let_go(self, run: Run) -> Run:
        try:
            return await thread_pool.query(_detach, run.id)
        except _OUT_OF_REACH:
            raise run_results.out_of_reach(self._call, run.id) from None

    def _deadline(self) -> float:
        hold: float = settings.MCP_HOLD.total_seconds()
        if self._short_hold is not None and self._run_id:
            return self._began + min(hold, self._short_hold)
        return max(self._began, self._channel.progressed_at) + hold

    def _is_overdue(self, working: bool) -> bool:
        return time.monotonic() >= self._deadline() or (active.draining.is_set() and not working)

    async def _pause(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self._changed.set)
        await self._changed.wait()
        self._changed.clear()
        timer.cancel()

    def _on_event(self, progress: Json) -> None:
        if progress:
            self._channel.progress(*progress)
        else:
            self._changed.set()

    def _is_task(self, run: Run) -> bool:
        is_own = self._call.spec.is_tool and not self._channel.is_poll
        return run.detached and is_own and self._call.client.supports("tasks")

    def _is_ready(self, run: Run) -> bool:
        """Whether to answer now, rather than hold the request."""
        if run.finished or run.status == RunStatus.IN_DOUBT or self._is_task(run):
            return True
        if links.for_client(run, self._call.client):
            return True
        if run.questions:  # Only links are left. One that the person has yet to be given is news.
            if self._call.request_state:
                return not links.are_all_opened(run)
            return not self._channel.is_poll or run.updated_at > self._arrived_at
        if self._channel.is_poll:  # A new link is news, and must not be held back.
            return run.awaiting == Awaiting.CONFIRMATION and run.updated_at > self._arrived_at
        return run.awaiting in _LONG_WAITS

    def _present(self, run: Run) -> JsonObject:
        call, meta = self._call, dict[str, Json]({RUN_KEY: run.id})
        if self._joined_by:
            meta |= {REPEAT_KEY: True, RAN_AT_KEY: run.created_at}
        if self._is_task(run):
            result = {"resultType": "task", **tasks.summary(run)}
        elif links.for_client(run, call.client):
            result = run_results.input_required(call, run, self._digests, self._problems)
        else:
            self._channel.deliver(run)
            result = run_results.outcome(call, run, self._joined_by)
        return {**result, "_meta": {**result.get("_meta", {}), **meta}}


def _require_capabilities(call: Call) -> None:
    needed, remedy = set(call.spec.needs - {NEEDS_CONFIRMATION}), ""
    if NEEDS_CONFIRMATION in call.spec.needs and not confirmations.in_console(
        call.spec.method, call.client, call.caller.user_id
    ):
        if (
            call.spec.is_tool
            and "elicitation" not in needed
            and not call.client.supports("elicitation")
        ):
            remedy = confirmations.no_sign_in_note(call.caller.username)
        needed.add("elicitation")
    call.client.require(needed, remedy)


def _detach(run_id: str) -> Run:
    """From here on, the run no longer depends on anyone staying connected."""
    with transitions.locked(run_id) as run:
        if not run.finished and run.awaiting != Awaiting.INPUT:
            run.detached = True
            run.save(update_fields=["detached"])
        if run.awaiting == Awaiting.CALLER:
            transitions.move(run, RunStatus.QUEUED)
        selectors.with_questions(run)
    for execution in active.of(run_id):
        execution.run.detached |= run.detached
    return run
