"""Talking to an upstream. These modules import `mcp`, which is slow: import them late."""
