"""All that revisions before 2026-07-28 need, in front of the same handlers."""
