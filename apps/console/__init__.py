"""The console under /admin/: read-only pages with explicit actions, scoped by team."""
