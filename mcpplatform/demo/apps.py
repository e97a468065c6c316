from django.apps import AppConfig


class DemoConfig(AppConfig):
    name = "mcpplatform.demo"
    label = "mcp_demo"
