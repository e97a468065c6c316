"""One module for each scenario, with its targets."""

from benchmarks.scenarios import (
    audit,
    console,
    idle,
    isolation,
    journal,
    listing,
    old_clients,
    overload,
    read,
    recorded,
    scale,
    sizes,
    streams,
    tasks,
    telemetry,
    tokens,
)

SCENARIOS = {
    "read": read.run,
    "listing": listing.run,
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
    "sizes": sizes.run,
    "scale": scale.run,
    "audit": audit.run,
}
