"""Who sends what, and whether it is still allowed."""
