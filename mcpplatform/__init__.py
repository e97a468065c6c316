"""Team tools behind one MCP endpoint: done once, with permission, traceable afterwards."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING


def _authoring() -> ModuleType:
    try:
        return import_module("apps.authoring")
    except ModuleNotFoundError as error:
        if error.name != "apps.authoring":
            raise
    raise ImportError(
        f"Another top-level package named 'apps' ({import_module('apps').__file__}) hides the one "
        "that mcpplatform ships. Rename it, or move it under a package of your own."
    )


if TYPE_CHECKING:
    from apps.authoring import *  # noqa: F403
else:
    # On first use: pytest imports this package for its plug-in in every project that it runs.
    def __getattr__(name):
        is_export = not name.startswith("_") and not find_spec(f"{__name__}.{name}")
        if name == "__all__" or (is_export and name in _authoring().__all__):
            return getattr(_authoring(), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
