"""Ten teams with six tools each, so that the catalog has what the loaded history speaks of."""

from mcpplatform import Toolset


def _act(order: str) -> str:
    """Acts on an order."""
    return order


for _team in range(10):
    _toolset = globals()[f"kit{_team}"] = Toolset(f"kit{_team}", team=f"team{_team}")
    for _number in range(6):
        _toolset.tool(_act, name=f"tool{_number}", read_only=_number >= 4)
del _toolset
