import json
from contextlib import ExitStack

import pytest

from mcpplatform.testing import sandbox

sandbox.configure()

from django.test import override_settings  # noqa: E402

from tests.oauth import tools  # noqa: E402
from tests.oauth.kit import App  # noqa: E402
from tests.oauth.outside import Provider, make_certificate  # noqa: E402


@pytest.fixture
def ann(mcp):
    return mcp.serve(tools.shop, tools.depot, tools.vault).user("ann", "sales")


@pytest.fixture
def app(ann):
    return App(ann)


@pytest.fixture
def configure():
    with ExitStack() as stack:
        yield lambda **values: stack.enter_context(override_settings(**values))


@pytest.fixture
def trust(configure, monkeypatch):
    monkeypatch.setattr("apps.access.tokens.signing_keys._key_sets", {})
    return lambda *issuers: configure(MCP_ISSUERS=json.dumps(issuers))


@pytest.fixture
def provider(ann, trust):
    with Provider() as provider:
        trust(provider.setting())
        yield provider


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls") / "localhost.pem")
