"""The OAuth way in: discovery, the built-in authorization server, and outside sign-in."""
