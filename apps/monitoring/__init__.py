"""Prometheus metrics. They come from the database, so every process gives the same answer."""
