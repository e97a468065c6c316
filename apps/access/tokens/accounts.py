"""The user behind an outside issuer's subject, and the teams that their groups give them."""

import hashlib
import re

from django.contrib.auth.models import User
from django.db import IntegrityError, transaction

from apps.access import audit, people
from apps.access.models import Membership, Role
from apps.access.tokens.issuers import Issuer
from apps.access.tokens.models import OutsideAccount
from apps.protocol.wire import Json, JsonObject

MAX_SUBJECT = 255
MAX_EMAIL = 254


def user_for(issuer: Issuer, claims: JsonObject) -> User | None:
    """Takes verified claims. None for a user who is disabled here."""
    subject = claims.get(issuer.subject_claim)
    if not (isinstance(subject, str) and 0 < len(subject) <= MAX_SUBJECT and subject.isprintable()):
        return None
    same = OutsideAccount.objects.filter(issuer=issuer.issuer, subject=subject)
    account = same.select_related("user").first()
    if account is None:
        try:
            account = _create(issuer, subject, claims)
        except IntegrityError:  # Another request made it first.
            account = same.first() or _create(issuer, subject, claims)
    if not account.user.is_active:
        return None
    if claims["iat"] > account.groups_as_of:
        with transaction.atomic():
            if same.filter(groups_as_of__lt=claims["iat"]).update(groups_as_of=claims["iat"]):
                _follow_groups(issuer, account.user, _groups(issuer, claims))
    return account.user


@transaction.atomic
def _create(issuer: Issuer, subject: str, claims: JsonObject) -> OutsideAccount:
    """Always a new user: whoever has this name or address already is someone else."""
    called = str(claims.get("preferred_username") or claims.get("email") or subject)
    stem = re.sub(r"[^A-Za-z0-9._+-]", "_", called.partition("@")[0])[:64]
    username = f"{stem}@{issuer.name}"
    if User.objects.filter(username__iexact=username).exists():
        mark = hashlib.sha256(f"{issuer.issuer} {subject}".encode()).hexdigest()[:12]
        username = f"{stem}-{mark}@{issuer.name}"
    email = str(claims.get("email", "")) if claims.get("email_verified") is True else ""
    user = User.objects.create_user(username, email[:MAX_EMAIL] if email.isprintable() else "")
    audit.record("user.added", username, by=issuer.name, issuer=issuer.issuer, sub=subject)
    return OutsideAccount.objects.create(user=user, issuer=issuer.issuer, subject=subject)


def _groups(issuer: Issuer, claims: JsonObject) -> list[str]:
    found: Json = claims
    # Auth0's claims are URLs, with dots of their own; Keycloak's are nested.
    name = issuer.groups_claim
    for step in [name] if name in claims else name.split("."):
        found = found.get(step) if isinstance(found, dict) else None
    return [each for each in (found if isinstance(found, list) else [found]) if type(each) is str]


def _follow_groups(issuer: Issuer, user: User, groups: list[str]) -> None:
    """Teams that the mapping does not name are left to the operator."""
    wanted = _roles(issuer, groups)
    held = dict(Membership.objects.filter(user=user).values_list("team__name", "role"))
    for team in _roles(issuer, list(issuer.teams)):
        if team in wanted and held.get(team) != wanted[team]:
            people.join(user, team, wanted[team])
        elif team in held and team not in wanted:
            people.leave(user, team)


def _roles(issuer: Issuer, groups: list[str]) -> dict[str, str]:
    places = (place.partition(":") for group in groups for place in issuer.places(group))
    pairs = [(team, role or Role.MEMBER.value) for team, _, role in places]
    return dict(sorted(pairs, key=lambda pair: Role.values.index(pair[1])))  # The highest wins.
