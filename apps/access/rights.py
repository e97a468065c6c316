"""The two queries behind every caller who is not in the cache.

They are SQL because the ORM takes longer to compile them than the database takes to answer,
and any change of access has every caller looked up again.
"""

from typing import Literal

from django.contrib.auth.models import User
from django.db import connection

from apps.access.models import Key

_KEY = """
SELECT k.*, u.username FROM mcp_access_key k JOIN auth_user u ON u.id = k.user_id
WHERE k.{column} = %s AND k.revoked_at IS NULL AND u.is_active
"""
_TEAMS_AND_GRANTS = """
SELECT t.name, m.role FROM mcp_access_membership m JOIN mcp_access_team t ON t.id = m.team_id
WHERE m.user_id = %s
UNION ALL
SELECT toolset, NULL FROM mcp_access_grant WHERE user_id = %s
UNION ALL
SELECT g.toolset, NULL FROM mcp_access_grant g
JOIN mcp_access_membership m ON m.team_id = g.team_id WHERE m.user_id = %s
"""


def usable_key(column: Literal["digest", "prefix"], value: str) -> Key | None:
    """Its `user` has an id and a name, and nothing else."""
    for key in Key.objects.raw(_KEY.format(column=column), [value]):
        key.user = User(id=key.user_id, username=vars(key)["username"])
        return key
    return None


def teams_and_grants(user_id: int) -> tuple[dict[str, str], frozenset[str]]:
    """The user's role in each of their teams, and the toolsets granted to them or their teams."""
    with connection.cursor() as cursor:
        cursor.execute(_TEAMS_AND_GRANTS, [user_id] * 3)
        rows = cursor.fetchall()
    teams = {name: role for name, role in rows if role}
    return teams, frozenset(name for name, role in rows if not role)
