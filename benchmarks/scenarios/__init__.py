"""One module for each scenario, with its targets."""

from benchmarks.scenarios import (
    console,
    idle,
    journal,
    old_clients,
    read,
    recorded,
    streams,
    tasks,
    telemetry,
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
    "console": console.run,
}
