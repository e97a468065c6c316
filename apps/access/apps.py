from django.apps import AppConfig


class AccessConfig(AppConfig):
    name = "apps.access"
    label = "mcp_access"
    verbose_name = "Access"

    def ready(self) -> None:
        from apps.access import changes

        changes.watch_models()
