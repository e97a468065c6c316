from django.apps import AppConfig


class UpstreamsConfig(AppConfig):
    name = "apps.upstreams"
    label = "mcp_upstreams"
    verbose_name = "Upstreams"
