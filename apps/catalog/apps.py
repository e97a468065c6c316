from django.apps import AppConfig
from django.core.checks import register


class CatalogConfig(AppConfig):
    name = "apps.catalog"
    label = "mcp_catalog"

    def ready(self) -> None:
        from apps.catalog.checks import check_toolsets

        register(check_toolsets, "toolsets")
