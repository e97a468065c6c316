from django.apps import AppConfig


class UpstreamsConfig(AppConfig):
    name = "apps.upstreams"
    label = "mcp_upstreams"
    verbose_name = "Upstreams"

    def ready(self) -> None:
        from apps.runs.transitions import waits_closed
        from apps.upstreams import cancels

        waits_closed.connect(cancels.pass_on)
