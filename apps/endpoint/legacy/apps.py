from django.apps import AppConfig


class LegacyConfig(AppConfig):
    name = "apps.endpoint.legacy"
    label = "mcp_legacy"
