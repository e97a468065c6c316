from django.apps import AppConfig


class RuntimeConfig(AppConfig):
    name = "apps.runtime"
    label = "mcp_runtime"
    verbose_name = "Runtime"
