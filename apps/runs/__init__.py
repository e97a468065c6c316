"""Runs, their journals and keys, and every transition between states. It executes nothing."""
