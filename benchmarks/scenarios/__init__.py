"""One module for each scenario, with its targets."""

from benchmarks.scenarios import idle, journal, read, recorded, streams, tasks

SCENARIOS = {
    "read": read.run,
    "idle": idle.run,
    "recorded": recorded.run,
    "journal": journal.run,
    "tasks": tasks.run,
    "streams": streams.run,
}
