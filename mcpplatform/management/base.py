from typing import Any

from django.core.management import BaseCommand, CommandError, call_command
from django.db import connection

from apps.access.errors import InvalidChange, NotAllowed
from apps.endpoint import health


class PlatformCommand(BaseCommand):
    """A command that needs the database to be up to date."""

    requires_system_checks: Any = []

    def handle(self, *args: Any, **options: Any) -> None:
        if not health.is_migrated():
            if connection.vendor != "sqlite":
                raise CommandError("The database needs migrating. Run: mcpplatform migrate")
            call_command("migrate", verbosity=0, skip_checks=True)
        try:
            self.run(**options)
        except (InvalidChange, NotAllowed) as error:
            raise CommandError(str(error)) from None

    def run(self, **options: Any) -> None:
        raise NotImplementedError


def add_tools_option(parser: Any) -> None:
    # Listed for --help. The command line takes it before settings load.
    parser.add_argument("--tools", metavar="FILE_OR_MODULE", help="toolsets to load; repeatable")
