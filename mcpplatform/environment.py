"""Reading settings as people type them, with errors that name the variable."""

import logging
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import environ
from django.core.exceptions import ImproperlyConfigured

MIN_SECRET_LENGTH = 32
SQLITE_PATIENCE = 30


def text(name: str, default: str = "") -> str:
    return os.environ.get(name, "").strip() or default


def items(name: str, separators: str = ",") -> list[str]:
    value = text(name).translate(dict.fromkeys(map(ord, separators), ","))
    return [item.strip() for item in value.split(",") if item.strip()]


def number(name: str, default: float) -> float:
    with suppress(ValueError):
        if 0 < (value := float(text(name) or default)) < float("inf"):
            return value
    raise ImproperlyConfigured(f"{name} must be a positive number, not {text(name)!r}.")


def choice(name: str, default: str, *others: str) -> str:
    if (value := text(name, default).lower()) not in (default, *others):
        raise ImproperlyConfigured(f"{name} must be {' or '.join([default, *others])}.")
    return value


def count(name: str, default: int) -> int:
    return max(1, int(number(name, default)))


def log_level(name: str, default: str) -> str:
    level = text(name, default).upper()
    if level not in logging.getLevelNamesMapping():
        raise ImproperlyConfigured(f"{name} must be DEBUG, INFO, WARNING or ERROR, not {level!r}.")
    return level


def url(name: str, *schemes: str) -> str:
    value = text(name).rstrip("/")
    with suppress(ValueError):
        parts = urlsplit(value)
        if not value or (parts.scheme in schemes and parts.hostname and parts.port != 0):
            return value
    raise ImproperlyConfigured(f"{name} must be a URL that begins with {schemes[0]}://.")


def database(data_dir: Path) -> dict[str, Any]:
    address = text("DATABASE_URL")
    if address and not address.startswith(("postgres://", "postgresql://", "sqlite://")):
        raise ImproperlyConfigured("DATABASE_URL must begin with postgres:// or sqlite://.")
    try:
        config: dict[str, Any] = environ.Env.db_url_config(address) if address else {}
    except ValueError:
        raise ImproperlyConfigured("DATABASE_URL is not a valid URL.") from None
    if address.startswith("postgres"):
        config["ENGINE"] = "apps.runtime.postgresql"
        # Without these, a host that has vanished holds a thread for many minutes.
        options = {"connect_timeout": 3, "tcp_user_timeout": 15_000, "keepalives_idle": 15}
        config["OPTIONS"] = {
            "application_name": "mcpplatform",
            **options,
            **config.get("OPTIONS", {}),
        }
    elif config.get("NAME") == ":memory:":
        raise ImproperlyConfigured("DATABASE_URL must name a file: threads cannot share memory.")
    else:
        config["ENGINE"] = "django.db.backends.sqlite3"
        config["NAME"] = config.get("NAME") or _private_file(data_dir / "db.sqlite3")
        config["OPTIONS"] = {
            "timeout": SQLITE_PATIENCE,
            # A deferred transaction that turns to writing fails at once instead of waiting.
            "transaction_mode": "IMMEDIATE",
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
        }
    return {**config, "CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}


def secret_key(data_dir: Path, *, cluster: bool) -> str:
    if key := text("MCP_SECRET_KEY"):
        if len(key) < MIN_SECRET_LENGTH:
            raise ImproperlyConfigured(
                f"MCP_SECRET_KEY needs {MIN_SECRET_LENGTH} characters or more. "
                "Make one with: openssl rand -hex 32"
            )
        return key
    if cluster:
        raise ImproperlyConfigured("With REDIS_URL set, every process needs one MCP_SECRET_KEY.")
    return _private_file(data_dir / "secret_key", secrets.token_hex(32)).read_text().strip()


def _private_file(path: Path, content: str = "") -> Path:
    """Makes the file, readable by its owner alone, unless it exists."""
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                draft.write(content)
                draft.flush()
                os.fsync(draft.fileno())
                # A link appears whole or not at all, and loses cleanly to another process.
                with suppress(FileExistsError):
                    os.link(draft.name, path)
    except OSError as error:
        message = f"MCP_DATA_DIR ({path.parent}) cannot be written: {error.strerror}."
        raise ImproperlyConfigured(message) from None
    return path
