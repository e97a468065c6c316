"""The specification's own suite, against an ordinary toolset."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.support import node

pytestmark = pytest.mark.once

SUITE = "@modelcontextprotocol/conformance@0.2.0-alpha.12"
REQUIRED, UNSCORED = 37, 13
# The suite itself has these switched off, whatever the server does.
SKIPPED_BY_THE_SUITE = {"tasks-status-notifications"}


def test_every_scenario_passes_without_a_warning(deploy, tmp_path):
    program = node.install(SUITE) / "node_modules" / ".bin" / "conformance"
    deployment = deploy(Path(__file__).with_name("tools.py"))
    deployment.add_user("suite", "conformance")
    server = deployment.serve("--anonymous", "suite")

    options = ["--url", f"{server.url}/mcp", "--requirements", "2026-07-28", "-o", tmp_path]
    done = subprocess.run(
        [program, "server", *options],
        env=node.environment(),
        capture_output=True,
        text=True,
        timeout=300,
    )

    scenarios = {
        re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", file.parent.name): json.loads(file.read_text())
        for file in tmp_path.glob("*/checks.json")
    }
    complaints = [
        (name, check["id"], check["status"], check.get("errorMessage"))
        for name, checks in scenarios.items()
        for check in checks
        if check["status"] not in ("SUCCESS", "INFO") and name not in SKIPPED_BY_THE_SUITE
    ]
    statuses = {name: {check["status"] for check in checks} for name, checks in scenarios.items()}
    assert complaints == []
    assert len(scenarios) >= REQUIRED + UNSCORED, done.stdout + done.stderr
    assert {name for name in statuses if "SUCCESS" not in statuses[name]} <= SKIPPED_BY_THE_SUITE
    assert all(statuses[name] <= {"SUCCESS", "SKIPPED"} for name in SKIPPED_BY_THE_SUITE)
    assert done.returncode == 0, done.stdout + done.stderr
