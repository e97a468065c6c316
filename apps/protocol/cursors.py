"""A cursor names the last item that was sent, so it holds while the list changes."""

from base64 import b64decode, urlsafe_b64encode

from apps.protocol.errors import ProtocolError


def after(listing: str, name: str) -> str:
    return urlsafe_b64encode(f"{listing}:{name}".encode()).decode()


def read(listing: str, cursor: str) -> str:
    try:
        owner, separator, name = b64decode(cursor, b"-_", validate=True).decode().partition(":")
    except ValueError:
        owner = separator = name = ""
    if owner != listing or not separator:
        raise ProtocolError("Invalid cursor. List again without one.")
    return name
