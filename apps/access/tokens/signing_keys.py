"""Each issuer's published keys: cached, refreshed, and never fetched at a stranger's pace."""

import logging
import math
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

import jwt
from django.conf import settings

from apps.access.tokens import fetching
from apps.access.tokens.fetching import FetchFailed
from apps.access.tokens.issuers import Issuer
from apps.protocol.wire import Json, JsonObject

logger = logging.getLogger("mcpplatform.oauth")

FRESH_FOR = 300.0
PAUSE_BETWEEN_FETCHES = 10.0
# While the issuer is away, its last keys serve for this long.
USABLE_FOR = 6 * 3600.0
MAX_BYTES = 256 * 1024


class KeySet:
    def __init__(self, issuer: Issuer) -> None:
        self.issuer = issuer
        self.discovered: JsonObject = {}
        self.published: list[JsonObject] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetching = threading.Lock()

    @property
    def usable(self) -> bool:
        return time.monotonic() - self._fetched_at < USABLE_FOR

    @property
    def is_due(self) -> bool:
        now = time.monotonic()
        stale = now - self._fetched_at >= FRESH_FOR
        rested = now - self._tried_at >= PAUSE_BETWEEN_FETCHES
        return stale and rested and not self._fetching.locked()

    def find(self, key_id: Json, algorithm: str) -> jwt.PyJWK | None:
        for key in self.published if self.usable else ():
            named = key.get("kid") == key_id or (key_id is None and len(self.published) == 1)
            if named and key.get("alg", algorithm) == algorithm:
                with suppress(jwt.PyJWTError, ValueError, TypeError, KeyError):
                    return jwt.PyJWK(key, algorithm)
        return None

    def refresh(self, *, missing: bool) -> None:
        """Blocks on the network. Only a caller whose key is `missing` waits for another's fetch."""
        if not (missing or self.is_due):
            return
        if not self._fetching.acquire(blocking=missing):
            return
        try:
            if time.monotonic() - self._tried_at >= PAUSE_BETWEEN_FETCHES:
                self._try_to_fetch()
        finally:
            self._fetching.release()

    def _try_to_fetch(self) -> None:
        try:
            self.published = self._fetch()
            self._fetched_at = time.monotonic()
        except FetchFailed as error:
            logger.warning(
                "The keys of the issuer %s are out of reach: %s.", self.issuer.name, error
            )
        finally:
            self._tried_at = time.monotonic()

    def _fetch(self) -> list[JsonObject]:
        issuer = self.issuer
        if issuer.sign_in or not issuer.jwks_uri:
            found = self._get(f"{issuer.issuer.rstrip('/')}/.well-known/openid-configuration")
            if found.get("issuer") != issuer.issuer:
                raise FetchFailed("its configuration names another issuer")
            self.discovered = found
        keys = self._get(issuer.jwks_uri or str(self.discovered.get("jwks_uri"))).get("keys")
        if not isinstance(keys, list):
            raise FetchFailed("its key set has no list of keys")
        return [key for key in keys if isinstance(key, dict) and key.get("use", "sig") == "sig"]

    def _get(self, url: str) -> JsonObject:
        named = [urlsplit(each).hostname for each in (self.issuer.issuer, self.issuer.jwks_uri)]
        trusted = [*filter(None, named), *settings.MCP_OAUTH_TRUSTED_HOSTS]
        try:
            return fetching.get(url, limit=MAX_BYTES, trusted_hosts=trusted).content
        except FetchFailed as error:
            raise FetchFailed(f"{url[:200]!r} {error}") from None


_key_sets: dict[str, KeySet] = {}


def of(issuer: Issuer) -> KeySet:
    return _key_sets.get(issuer.issuer) or _key_sets.setdefault(issuer.issuer, KeySet(issuer))
