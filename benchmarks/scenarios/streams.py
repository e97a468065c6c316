"""Idle `subscriptions/listen` streams must hold no thread and no database connection each."""

import json
import resource
import socket
import time
from contextlib import ExitStack
from typing import NamedTuple

import psycopg

from benchmarks.options import OURS, Options
from benchmarks.report import InvalidRun, Report
from benchmarks.servers import Server, ours, private_postgres
from benchmarks.wrk import request_head
from tests.support.services import HOST
from tests.support.wire import Wire

STREAMS = 10_000
# Stays within the server's backlog of connections that it has not yet accepted.
BATCH = 100
SPARE_FILES = 1000
SOCKET_TIMEOUT = 30.0
# Bounded pools may fill while the streams open. Anything held for each stream would be far more.
POOL_GROWTH = 100
ACKNOWLEDGED = b"notifications/subscriptions/acknowledged"
LAST_CHUNK = b"\r\n0\r\n\r\n"


class Usage(NamedTuple):
    rss_mb: float
    threads: int
    connections: int

    def __str__(self) -> str:
        return (
            f"{self.rss_mb:8.0f} MB   {self.threads} threads   "
            f"{self.connections} database connections"
        )


def run(options: Options, report: Report) -> None:
    if OURS not in options.servers:
        return
    allow_open_files(STREAMS + SPARE_FILES)
    with private_postgres() as postgres, ours(postgres) as server, ExitStack() as stack:
        before = _usage(server)
        try:
            streams = _open_streams(server, stack)
            time.sleep(options.seconds)
            after = _usage(server)
            ended = sum(not _still_open(stream) for stream in streams)
        except OSError as error:
            raise InvalidRun(f"A stream failed: {error!r}\n{server.web.log[-2000:]}") from error
        if ended:
            raise InvalidRun(f"{ended} of {STREAMS} streams ended while they were idle.")
    report.row("ours, no streams", str(before))
    report.row(f"ours, {STREAMS:,} streams", str(after))
    report.limit(f"RSS with {STREAMS:,} streams", after.rss_mb, "MB", at_most=400)
    report.limit("threads", after.threads - before.threads, "more", at_most=POOL_GROWTH)
    gained = after.connections - before.connections
    report.limit("database connections", gained, "more", at_most=POOL_GROWTH)


def allow_open_files(count: int) -> None:
    """The server inherits the limit, so this comes before it starts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))
    except ValueError:
        raise InvalidRun(f"This needs {count} open files, and `ulimit -Hn` is {hard}.") from None


def _usage(server: Server) -> Usage:
    assert server.database_url is not None
    with psycopg.connect(server.database_url) as connection:
        [(connections,)] = connection.execute(
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
            " AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )
    return Usage(server.web.rss_mb(), server.web.threads(), connections)


def _open_streams(server: Server, stack: ExitStack) -> list[socket.socket]:
    request = _listen_request(server)
    streams: list[socket.socket] = []
    for _ in range(STREAMS // BATCH):
        for _ in range(BATCH):
            stream = socket.create_connection((HOST, server.web.port), SOCKET_TIMEOUT)
            streams.append(stack.enter_context(stream))
            stream.sendall(request)
        for stream in streams[-BATCH:]:
            _await_acknowledgement(stream)
    return streams


def _listen_request(server: Server) -> bytes:
    params = {"notifications": {"toolsListChanged": True}}
    with Wire(server.web.url, server.key) as wire:
        headers, body = wire.parts("subscriptions/listen", params)
    content = json.dumps(body)
    return (
        f"{request_head(server, headers)}Content-Length: {len(content)}\r\n\r\n{content}".encode()
    )


def _await_acknowledgement(stream: socket.socket) -> None:
    received = b""
    while ACKNOWLEDGED not in received:
        chunk = stream.recv(4096)
        received += chunk
        if not chunk or b'"error"' in received or received.endswith(LAST_CHUNK):
            raise InvalidRun(f"A stream was refused: {received!r}")


def _still_open(stream: socket.socket) -> bool:
    """A response can end while its connection stays, so the last chunk counts as an end too."""
    stream.setblocking(False)
    received = b"\r\n"
    try:
        while chunk := stream.recv(4096):
            received += chunk
    except BlockingIOError:
        return not received.endswith(LAST_CHUNK)
    return False
