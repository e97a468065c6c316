"""Encryption at rest. Rotating the secret key rewraps one row, however much is sealed."""

import hmac
import logging
from base64 import urlsafe_b64encode
from contextlib import suppress

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.conf import settings
from django.db import connection
from django.utils.crypto import salted_hmac

from apps.protocol import wire
from apps.protocol.wire import Json
from apps.runtime.models import DataKey

logger = logging.getLogger("mcpplatform.secrets")

_data_keys: list[bytes] = []


class Unsealable(Exception):
    """Sealed under a secret key that this process does not have."""


def seal(value: Json) -> str:
    return Fernet(_keys()[0]).encrypt(wire.encode(value)).decode()


def unseal(token: str) -> Json:
    # Another process may have added a key since this one looked.
    for find_keys in (_keys, load_keys):
        with suppress(InvalidToken):
            return wire.decode(MultiFernet([Fernet(key) for key in find_keys()]).decrypt(token))
    raise Unsealable("Add the previous secret key to MCP_OLD_SECRET_KEYS to read this value.")


def fingerprint(value: Json) -> str:
    """Lets secrets be compared, without letting someone who holds the database guess them."""
    return hmac.new(_keys()[0], wire.encode(value), "sha256").hexdigest()


def load_keys() -> list[bytes]:
    """Unwrap the data keys, and move any that an old secret key wrapped to the present one."""
    present, *old = map(_wrapper, [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS])
    rows = list(DataKey.objects.order_by("id"))
    keys = [key for row in rows if (key := _unwrap(row, present, old))]
    if not keys:
        if rows:
            logger.warning(
                "The secret key has changed. Secrets stored earlier cannot be read until "
                "MCP_OLD_SECRET_KEYS holds the previous one."
            )
        wrapped = present.encrypt(Fernet.generate_key()).decode()
        number = rows[-1].id + 1 if rows else 1
        DataKey.objects.get_or_create(id=number, defaults={"wrapped": wrapped})
        return load_keys()
    # A key made inside a transaction would vanish with a rollback.
    if not connection.in_atomic_block:
        _data_keys[:] = keys
    return keys


def _keys() -> list[bytes]:
    return _data_keys or load_keys()


def _wrapper(secret_key: str) -> Fernet:
    derived = salted_hmac("mcpplatform.data-key", "", secret_key, algorithm="sha256")
    return Fernet(urlsafe_b64encode(derived.digest()))


def _unwrap(row: DataKey, present: Fernet, old: list[Fernet]) -> bytes | None:
    for wrapper in (present, *old):
        with suppress(InvalidToken):
            key = wrapper.decrypt(row.wrapped)
            if wrapper is not present:
                DataKey.objects.filter(id=row.id).update(wrapped=present.encrypt(key).decode())
            return key
    return None
