"""Python packages in environments of their own, for those that conflict with this project's."""

import hashlib
import subprocess
import sys
import venv
from pathlib import Path

from tests.support.node import TOOLS


def python_with(package: str, pins: Path) -> Path:
    """An interpreter that has `package`. It is installed on first use, and when a pin changes."""
    name = package.partition("[")[0]
    folder = TOOLS / f"{name}-{hashlib.sha256(pins.read_bytes()).hexdigest()[:12]}"
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        venv.create(folder, clear=True, symlinks=True)
        install = ["install", "--quiet", "--no-compile", "--constraint", pins, package]
        subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
        (folder / "installed").touch()
    return python
