"""The same tools, in a server that has had its counting taken out."""

from apps.endpoint import tally
from benchmarks.tools import bench

__all__ = ["bench"]

tally.count = tally.outcome_of = lambda _: None
