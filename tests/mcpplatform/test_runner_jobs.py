"""The threads on which a runner does its jobs."""

import pytest

from mcpplatform.runner.host import Host
from mcpplatform.runner.jobs import HostThreads


class BrokenHost(Host):
    def request(self):
        raise ConnectionError("The database is away.")


def test_a_job_has_an_outcome_even_if_its_request_cannot_begin():
    future = HostThreads("tools", 1, BrokenHost()).submit(lambda: "done")
    with pytest.raises(ConnectionError, match="database is away"):
        future.result(timeout=5)
