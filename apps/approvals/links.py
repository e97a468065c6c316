"""Addresses of console pages. Never from a request's Host, which its sender chooses."""

from django.conf import settings


def to_page(section: str, row_id: str) -> str:
    return f"{settings.MCP_PUBLIC_URL or settings.MCP_LISTEN_URL}/admin/{section}/{row_id}/"
