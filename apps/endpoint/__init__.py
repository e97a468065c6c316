"""`/mcp`: a small ASGI application, mounted ahead of Django's handler."""
