"""Team tools behind one MCP endpoint: done once, with permission, traceable afterwards."""

try:
    from apps.authoring import *  # noqa: F403
    from apps.authoring import __all__ as __all__
except ModuleNotFoundError as error:
    if error.name != "apps.authoring":
        raise
    import apps

    raise ImportError(
        f"Another top-level package named 'apps' ({apps.__file__}) hides the one that "
        "mcpplatform ships. Rename it, or move it under a package of your own."
    ) from None
