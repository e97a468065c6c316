"""Private servers for the tests. TEST_DATABASE=postgres runs them all on PostgreSQL."""

import os
from contextlib import ExitStack

import pytest

from tests.support.deployment import Deployment
from tests.support.services import Postgres, Redis

ON_POSTGRES = os.environ.get("TEST_DATABASE") == "postgres"


def pytest_sessionfinish(session):
    """In CI nothing is missing, so a skip is a test that has silently stopped running."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nIn CI a skip is a failure.", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def postgres():
    if not Postgres.available():
        pytest.skip("PostgreSQL is not installed")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def redis():
    if not Redis.available():
        pytest.skip("Redis is not installed")
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def new_database_url(request):
    """Makes an empty database of the kind under test. None means SQLite."""
    return request.getfixturevalue("postgres").create_database if ON_POSTGRES else lambda: None


@pytest.fixture(scope="session")
def mcp_database_url(new_database_url):
    """Puts the `mcp` fixture of `mcpplatform.testing` on the database under test."""
    return new_database_url()


@pytest.fixture(scope="module")
def deploy(new_database_url):
    """Makes migrated deployments on the database under test, which end with the module."""
    with ExitStack() as stack:

        def make(*tools, **options):
            if "database_url" not in options:
                options["database_url"] = new_database_url()
            deployment = stack.enter_context(Deployment(tools=list(tools), **options))
            deployment.migrate()
            return deployment

        yield make
