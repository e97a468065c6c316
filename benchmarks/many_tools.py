"""As many ordinary tools as MANY_TOOLS says."""

import os

from mcpplatform import Toolset

many = Toolset("many", team="bench", prefix="")

for number in range(int(os.environ["MANY_TOOLS"])):

    @many.tool(name=f"find_{number}", read_only=True)
    def find(customer: str, tags: list[str], limit: int = 20, least: float = 0) -> int:
        """Count the orders of a customer that have all of these tags."""
        return limit
