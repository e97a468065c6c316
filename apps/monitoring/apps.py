from django.apps import AppConfig


class MonitoringConfig(AppConfig):
    name = "apps.monitoring"
    label = "mcp_monitoring"
    verbose_name = "Monitoring"

    def ready(self) -> None:
        from apps.monitoring import totals
        from apps.traffic.buckets import flushing

        flushing.connect(totals.add_buckets)
