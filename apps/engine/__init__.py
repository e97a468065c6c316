"""Doing what was asked: `advance` takes a run as far as it can go, whoever calls it."""
