"""What every layer needs from its process: threads, connections, the clock, sealed storage."""
