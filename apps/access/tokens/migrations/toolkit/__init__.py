"""django-oauth-toolkit's tables in one step. Its own 22 would double a first start.

After upgrading it, run `mcpplatform makemigrations oauth2_provider`.
"""
