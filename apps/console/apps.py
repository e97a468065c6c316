from django.apps import AppConfig


class ConsoleConfig(AppConfig):
    name = "apps.console"
    label = "mcp_console"
    verbose_name = "Console"
