"""Finds what an existing server must change for 2026-07-28. Needs no settings and no database."""
