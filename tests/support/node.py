"""Node 22 or later, and pinned npm packages in a git-ignored folder."""

import fcntl
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[2] / ".tools"
OLDEST_NODE = 22
INSTALL_TIMEOUT = 300.0


def node() -> Path:
    """The `node` program. Skips the test when there is none that is new enough."""
    return _find() or pytest.skip(f"Node {OLDEST_NODE} or later is not installed")


def environment() -> dict[str, str]:
    """For a child process, so that `#!/usr/bin/env node` finds the same Node."""
    return {**os.environ, "PATH": f"{node().parent}{os.pathsep}{os.environ['PATH']}"}


def install(*packages: str) -> Path:
    """The folder whose `node_modules` holds `packages`, each given as `name@exact.version`."""
    env = environment()
    folder = TOOLS / "npm" / re.sub(r"[^\w.]+", "-", " ".join(sorted(packages))).strip("-")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Other test processes may want the same packages.
        if not (folder / "installed").exists():
            _npm_install(folder, packages, env)
            (folder / "installed").touch()
    return folder


def _npm_install(folder: Path, packages: tuple[str, ...], env: dict[str, str]) -> None:
    npm = shutil.which("npm", path=env["PATH"]) or pytest.skip("npm is not installed")
    flags = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts", "--save-exact"]
    command = [npm, "install", "--prefix", str(folder), *flags, *packages]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=INSTALL_TIMEOUT)
    if done.returncode:
        raise RuntimeError(f"npm could not install {', '.join(packages)}:\n{done.stderr}")


@cache
def _find() -> Path | None:
    for folder in [TOOLS / "conda" / "bin", *os.get_exec_path()]:
        if program := shutil.which("node", path=folder):
            version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
            if (major := re.match(r"v(\d+)", version)) and int(major[1]) >= OLDEST_NODE:
                return Path(program)
    return None
