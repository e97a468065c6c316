from django.apps import AppConfig


class WorkspacesConfig(AppConfig):
    name = "apps.workspaces"
    label = "mcp_workspaces"
    verbose_name = "Workspaces"
