"""The runner's server: it admits the platform, describes the toolsets and executes calls."""

import asyncio
import contextvars
import logging
import math
import secrets
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from http import HTTPStatus
from importlib.metadata import PackageNotFoundError, version
from weakref import WeakKeyDictionary

import msgspec
from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.http11 import Request, Response

from mcpplatform import coroutines
from mcpplatform.authoring import Toolset
from mcpplatform.authoring.errors import DefinitionError
from mcpplatform.authoring.steps import MAX_CONCURRENCY
from mcpplatform.authoring.toolset import Listing, watchers
from mcpplatform.backend import Unavailable
from mcpplatform.functions.backend import FunctionBackend
from mcpplatform.functions.toolsets import compile_toolset
from mcpplatform.protocol import wire
from mcpplatform.runner import connection, messages
from mcpplatform.runner.connection import ERROR, OK, Frame, Peer
from mcpplatform.runner.host import Host
from mcpplatform.runner.jobs import OPERATIONS, HostThreads, Job
from mcpplatform.runner.session import RunnerSession

THREADS = 64
# Up to this size, plain arguments are validated in less time than it takes to wake a thread.
QUICK_BYTES = 4096
# Whoever has replayed a handshake can sign no message, and is dropped after this long.
FIRST_MESSAGE_TIMEOUT = 5.0
WARNING_INTERVAL = 60.0
READS_DRAIN = 25.0
FIRST_TIDY, TIDY_INTERVAL = 600.0, 3600.0

logger = logging.getLogger("mcpplatform.runner")


class Runner:
    """Tools run on threads, and on an event loop that is not the one which serves the socket."""

    def __init__(
        self,
        toolsets: Sequence[Toolset],
        keys: Sequence[str],
        host: Host,
        threads: int = THREADS,
        *,
        prepare: Callable[[Iterable[FunctionBackend]], None] = lambda tools: None,
    ) -> None:
        """Raises `DefinitionError`. The platform may prove any of the secrets in `keys`.

        `prepare` is given the tools each time that they are compiled, before they are served.
        """
        self._prepare = prepare
        self.host, self._toolsets, self._keys = host, toolsets, keys
        self.id = secrets.token_hex(16)
        self.is_draining = False
        self._warned_at = -math.inf
        # Apart, so that long runs cannot hold up reads and validation.
        self.reads, self._runs = (
            HostThreads("read", threads, host),
            HostThreads("run", threads, host),
        )
        self.items = HostThreads("item", 2 * MAX_CONCURRENCY, host)
        self.tools_loop = _tools_loop()
        self._team = ""
        self._compile()
        self._admitted: WeakKeyDictionary[ServerConnection, tuple[str, str]] = WeakKeyDictionary()
        self._sessions: dict[Peer, dict[int, RunnerSession]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def calls_in_progress(self) -> int:
        return sum(map(len, self._sessions.values()))

    async def listen(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> Server:
        quiet = logging.getLogger("mcpplatform.runner.socket")
        quiet.setLevel(logging.CRITICAL)  # It would log every probe, and every stranger.
        self._server = await serve(
            self._serve,
            host,
            port,
            ssl=tls,
            process_request=self._admit,
            process_response=self._prove,
            server_header=None,
            logger=quiet,
            **connection.SOCKET_OPTIONS,
        )
        self.tools_loop.call_soon_threadsafe(self.tools_loop.call_later, FIRST_TIDY, self._tidy)
        watchers.append(self._announce)
        return self._server

    async def drain(self, seconds: float) -> bool:
        """Take nothing new, and close. Returns whether the calls in progress ended in time."""
        self.is_draining = True
        self._server.close(close_connections=False)
        for peer in self._sessions:
            peer.send("draining", None)
        began = time.monotonic()
        while calls := [call for each in self._sessions.values() for call in each.copy().values()]:
            only_reads = all(call.spec.read_only for call in calls)
            if time.monotonic() > began + (min(seconds, READS_DRAIN) if only_reads else seconds):
                break
            await asyncio.sleep(connection.TICK / 5)
        is_idle = not any(self._sessions.values())
        await asyncio.gather(*(peer.close() for peer in list(self._sessions)))
        watchers.remove(self._announce)
        return is_idle

    def _tidy(self) -> None:
        if not self.is_draining:
            self.reads.add(self.host.tidy)
            self.tools_loop.call_later(TIDY_INTERVAL, self._tidy)

    # The toolsets.

    def _compile(self) -> None:
        tools: dict[tuple[str, ...], FunctionBackend] = {}
        owners: dict[tuple[str, ...], str] = {}
        manifest: dict[str, messages.Toolset] = {}
        for toolset in self._toolsets:
            if not toolset.names_team:
                toolset.team = self._team or toolset.name
            served = compile_toolset(toolset, matches_uris=False)
            if served.name in manifest:
                raise DefinitionError(f"{served.location}: {served.name} is defined twice.")
            entries = []
            for tool in (*served.tools, *served.earlier):  # The platform lists a name's first.
                assert isinstance(tool, FunctionBackend)
                spec = tool.spec
                if tool.has_atomic_work and (problem := self.host.atomic_problem(spec)):
                    raise DefinitionError(f"{spec.location}: {problem}")
                if owners.setdefault(messages.identity(spec)[:2], served.name) != served.name:
                    raise DefinitionError(f"{spec.location}: {spec.name} is defined twice.")
                tools[messages.identity(spec)] = tool
                checker = tool.output.checker if tool.output else None
                spec = msgspec.structs.replace(spec, location="")
                entries.append(
                    messages.Tool(spec, tool.parser.is_exact, checker.schema if checker else None)
                )
            manifest[served.name] = messages.Toolset(
                served.name,
                served.team,
                served.prefix,
                entries,
                served.workspace_models,
                served.workspace_makers,
                served.profile,
            )
        self._prepare(tools.values())
        self._manifest = wire.encode(list(manifest.values()))
        self.tools = tools

    def _describe(self, team: str) -> messages.Description:
        if team != self._team:
            self._team = team
            self._compile()
        return messages.Description(msgspec.Raw(self._manifest), socket.gethostname(), _version())

    def _announce(self, toolset: Toolset, listing: Listing, uri: str | None) -> None:
        if toolset in self._toolsets:
            if uri is None:
                self._compile()
            for peer in list(self._sessions):
                peer.send("changed", (toolset.name, listing, uri))

    # The connection.

    def _admit(self, socket: ServerConnection, request: Request) -> Response | None:
        headers = {name.lower(): value for name, value in request.headers.raw_items()}
        if "upgrade" not in headers:  # For a load balancer's health check.
            return socket.respond(HTTPStatus.OK, "This is an mcpplatform runner.\n")
        nonce = headers.get(connection.NONCE_HEADER.lower(), "").encode(errors="replace").decode()
        proofs = headers.get(connection.PROOF_HEADER.lower(), "")
        for key in self._keys:
            if connection.is_among(connection.sign(key, "platform", nonce), proofs):
                self._admitted[socket] = key, f"{nonce} {secrets.token_hex(16)}"
                return None
        if proofs and time.monotonic() > self._warned_at + WARNING_INTERVAL:
            self._warned_at = time.monotonic()
            logger.warning("Refused a connection whose secret is not in MCP_RUNNER_SECRET.")
        return socket.respond(HTTPStatus.UNAUTHORIZED, "The secret is not this runner's.\n")

    def _prove(self, socket: ServerConnection, request: Request, response: Response) -> None:
        if admitted := self._admitted.get(socket):
            key, nonces = admitted
            response.headers[connection.PROTOCOL_HEADER] = str(connection.PROTOCOL)
            response.headers[connection.REPLICA_HEADER] = self.id
            response.headers[connection.NONCE_HEADER] = nonces.rpartition(" ")[2]
            response.headers[connection.PROOF_HEADER] = connection.sign(key, "runner", nonces)

    async def _serve(self, socket: ServerConnection) -> None:
        peer = Peer(socket, *self._admitted.pop(socket), is_runner=True)
        sessions = self._sessions[peer] = {}
        silence = asyncio.get_running_loop().call_later(FIRST_MESSAGE_TIMEOUT, peer.abort)

        def receive(frame: Frame) -> None:
            silence.cancel()
            try:
                self._receive(peer, sessions, frame)
            except (Exception, Unavailable) as error:
                if frame.id:
                    peer.send(ERROR, messages.failure_of(error), to=frame.id)

        try:
            await peer.run(receive)
        finally:
            silence.cancel()
            for session in list(sessions.values()):
                if session.spec.read_only:
                    session.cancel(interrupt=True)
            while sessions:  # A drain must still wait for the steps that it had begun.
                await asyncio.sleep(connection.TICK)
            del self._sessions[peer]

    def _receive(self, peer: Peer, sessions: dict[int, RunnerSession], frame: Frame) -> None:
        if frame.op == "cancel":
            request_id, interrupt = wire.decode(frame.body)
            if session := sessions.get(request_id):
                session.cancel(interrupt=interrupt)
        elif frame.op == "refused":
            logger.error("The platform does not serve these tools. %s", wire.decode(frame.body))
        elif self.is_draining:
            raise Unavailable("It is shutting down.")
        elif frame.op == "describe":
            peer.send(OK, self._describe(wire.decode(frame.body)), to=frame.id)
        elif frame.op not in OPERATIONS:
            raise DefinitionError(f"Upgrade mcpplatform-sdk: {_version()} has no {frame.op}.")
        else:
            call: messages.Call = messages.decode(frame.body, messages.Call)
            if (tool := self.tools.get(call.tool)) is None:
                raise Unavailable("It has another version of the tool.")
            sessions[frame.id] = RunnerSession(self, peer, frame.id, tool.spec, call)
            self._start(Job(peer, frame.id, sessions, tool, call, self.host), frame)

    def _start(self, job: Job, frame: Frame) -> None:
        op = frame.op
        if op == "validate" and job.tool.parser.is_plain and len(frame.body) <= QUICK_BYTES:
            job.run(op)
        elif op == "complete" or (op == "read" and job.tool.signature.is_async):
            self.tools_loop.call_soon_threadsafe(self._spawn, job, op)
        else:
            (self._runs if op == "invoke" else self.reads).add(partial(job.run, op))

    def _spawn(self, job: Job, op: str) -> None:
        task = self.tools_loop.create_task(job.arun(op), context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


@cache
def _tools_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since an async client that a module keeps is bound to its loop."""
    loop = asyncio.new_event_loop()
    coroutines.run_on_thread(loop, "tools")
    return loop


def _version() -> str:
    for name in ("mcpplatform-sdk", "mcpplatform"):
        with suppress(PackageNotFoundError):
            return version(name)
    return "unknown"
