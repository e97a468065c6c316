"""What sdk/ builds."""

import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.deployment import CHECKOUT
from tests.support.sdk import SDK, Project, install, installed_sdk

pytestmark = pytest.mark.once

IMPORT_ALL = """
import importlib, importlib.util, pkgutil, sys
import mcpplatform

assert not importlib.util.find_spec("mcpplatform.apps")
for part in pkgutil.iter_modules(mcpplatform.__path__, "mcpplatform."):
    if part.name not in ("mcpplatform.django", "mcpplatform.testing"):
        path = getattr(importlib.import_module(part.name), "__path__", [])
        for module in pkgutil.walk_packages(path, f"{part.name}."):
            importlib.import_module(module.name)
print(*sys.modules)
"""
UNWANTED = {"django", "celery", "psycopg", "mcp"}


def files(folder):
    package = folder / "mcpplatform"
    return {path.relative_to(package): path.read_bytes() for path in package.rglob("*.py")}


def test_it_has_the_platforms_version_and_none_of_its_large_dependencies():
    platform = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    needed = {Requirement(each).name for each in SDK["dependencies"]}
    assert SDK["version"] == platform["version"]
    assert needed <= {Requirement(each).name for each in platform["dependencies"]} - UNWANTED


def test_every_module_imports_without_the_platform_django_or_mcp(tmp_path):
    loaded = set(Project(tmp_path).run("-c", IMPORT_ALL).stdout.split())
    assert "mcpplatform.runner.server" in loaded
    assert not UNWANTED & loaded


def test_its_source_distribution_builds_the_same_package(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path]
    subprocess.run(build, cwd=CHECKOUT / "sdk", check=True)
    [archive] = tmp_path.iterdir()
    install(archive, tmp_path / "installed")
    assert files(tmp_path / "installed") == files(installed_sdk())


def test_a_git_url_installs_the_same_package(tmp_path):
    # A repository of the files as they are now, which may not be committed in the checkout.
    git = ["git", f"--git-dir={tmp_path / 'origin'}", f"--work-tree={CHECKOUT}"]
    git += ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "sdk", "mcpplatform"], ["commit", "--message=All"]):
        subprocess.run([*git, *command], cwd=CHECKOUT, check=True)
    install(f"git+{(tmp_path / 'origin').as_uri()}#subdirectory=sdk", tmp_path / "installed")
    assert files(tmp_path / "installed") == files(installed_sdk())
