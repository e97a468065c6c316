from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core import checks


class SiteConfig(AppConfig):
    """Holds the commands that wire a whole process together."""

    name = "mcpplatform"
    label = "mcp_site"

    def ready(self) -> None:
        checks.register(check_public_url, checks.Tags.security, deploy=True)


def check_public_url(**_: Any) -> list[checks.CheckMessage]:
    """Warns of an address that is not https, in place of Django's warnings of what follows."""
    if settings.SECURE_SSL_REDIRECT:
        return []
    cause = f"{settings.MCP_PUBLIC_URL}, which is not https" if settings.MCP_PUBLIC_URL else "unset"
    message = (
        f"MCP_PUBLIC_URL is {cause}. So secure cookies, HSTS and the redirect to https are off, "
        "and keys and passwords may cross the network unencrypted."
    )
    hint = "Put a proxy with TLS in front, and set MCP_PUBLIC_URL to its https:// address."
    return [checks.Warning(message, hint=hint, id="mcp.W009")]
