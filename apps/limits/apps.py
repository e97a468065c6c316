from django.apps import AppConfig


class LimitsConfig(AppConfig):
    name = "apps.limits"
    label = "mcp_limits"
    verbose_name = "Limits"
