"""The REST API under /api/v1/: a thin way in to the services that the console uses."""
