"""What ends an execution early. None is an `Exception`, so an author's handler lets them pass."""

import sysconfig
import traceback
from pathlib import Path

import asgiref
import django

_PLUMBING = (
    str(Path(__file__).parent.parent),
    *django.__path__,
    *asgiref.__path__,
    f"{sysconfig.get_path('stdlib')}/",
    "<",
)
_INSTALLED = sysconfig.get_path("purelib")


class Stop(BaseException):
    pass


class Released(Stop):
    """The run's new state is stored, and the claim is given up."""


class Abandoned(Stop):
    """The database is away. The lease will lapse, and the sweeper will take it from there."""


class Cancelled(Stop):
    pass


class Halted(Stop):
    """The run may not go on. The text tells the caller why."""


class Misuse(Halted):
    """The workflow broke a rule of replay. The text tells its author what to change."""

    def __str__(self) -> str:
        frames = traceback.extract_tb(self.__traceback__)
        own = [frame for frame in frames if _is_authors(frame.filename)]
        own = [frame for frame in own if not frame.filename.startswith(_INSTALLED)] or own
        # The caller reads this too, so the file's folder stays out of it.
        place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        return f"The workflow was stopped{place}. {self.args[0]}"


def _is_authors(filename: str) -> bool:
    if filename.startswith(_INSTALLED):  # Which may lie inside the standard library's folder.
        return not filename.startswith(_PLUMBING[:-2])
    return not filename.startswith(_PLUMBING)
