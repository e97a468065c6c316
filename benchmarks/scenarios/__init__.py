"""One module for each scenario, with its targets."""

from benchmarks.scenarios import (
    audit,
    console,
    idle,
    isolation,
    journal,
    old_clients,
    overload,
    read,
    recorded,
    streams,
    tasks,
    telemetry,
    tokens,
)

SCENARIOS = {
    "read": read.run,
    "idle": idle.run,
    "recorded": recorded.run,
    "journal": journal.run,
    "tasks": tasks.run,
    "streams": streams.run,
    "old-clients": old_clients.run,
    "telemetry": telemetry.run,
    "tokens": tokens.run,
    "isolation": isolation.run,
    "overload": overload.run,
    "console": console.run,
    "audit": audit.run,
}
