"""The Tasks extension: a view of runs, with no state of its own."""
