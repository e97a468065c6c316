from contextlib import ExitStack, closing
from itertools import cycle

import pytest

from tests.support import balancer as tcp
from tests.support.runner_processes import Registered
from tests.support.services import free_port


@pytest.fixture
def register(mcp, tmp_path):
    with ExitStack() as stack:
        yield lambda name="shop", team="payments": stack.enter_context(
            closing(Registered(tmp_path, name, team))
        )


@pytest.fixture
def runner(register):
    return register()


@pytest.fixture
def agent(mcp, runner):
    return mcp.client(teams=["payments"])


@pytest.fixture
def balancer(runner):
    """Takes turns between two ports, behind the runner's one address."""
    ports = free_port(), free_port()
    turns = cycle(ports)

    with tcp.balancer(runner.port, lambda: [next(turns)]):
        yield ports
