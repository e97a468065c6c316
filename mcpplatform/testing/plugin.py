"""The pytest plug-in. Until a test asks for `mcp`, or apps are named, it does nothing."""

import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from mcpplatform.testing.harness import Harness


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("mcp_apps", "Django apps for mcpplatform's tests, as in MCP_APPS", type="args")


def pytest_collection(session: pytest.Session) -> None:
    # A test module that imports models needs Django before any fixture has run.
    apps = session.config.getini("mcp_apps")
    if not apps and not os.environ.get("MCP_APPS", "").strip():
        return
    from django.core.exceptions import ImproperlyConfigured

    from mcpplatform.testing import sandbox

    # As the `mcpplatform` command does with its folder. Plain `pytest` has added nothing yet.
    sys.path.append(str(session.config.rootpath))
    try:
        sandbox.configure(apps)
    except (ImproperlyConfigured, ModuleNotFoundError) as error:
        raise pytest.UsageError(f"mcp_apps or MCP_APPS: {error}") from None


@pytest.fixture(scope="session")
def mcp_database_url() -> str | None:
    """A PostgreSQL server on which to make a database for the tests, or None for SQLite."""
    return os.environ.get("MCP_TEST_DATABASE_URL")


@pytest.fixture(scope="session")
def mcp_database(mcp_database_url: str | None) -> Iterator[None]:
    """The session's throw-away database, migrated."""
    from mcpplatform.testing import sandbox

    with sandbox.database(mcp_database_url):
        yield


@pytest.fixture
def mcp(mcp_database: None) -> "Iterator[Harness]":
    """The platform in this process, with an empty database."""
    from mcpplatform.testing.harness import Harness

    with Harness() as harness:
        yield harness
