"""A notification as people read it. In it, only the platform's own link is a link."""

import re
from typing import NamedTuple

from apps.approvals.outbox import TEST
from apps.protocol.wire import JsonObject

_LOOKALIKES = str.maketrans({"<": "‹", ">": "›", "@": "(at)", "&": "＆"})
# What makes a mail or chat program take text for an address.
_LINKING = re.compile(r"[.。．｡](?=[^\W\d_])|:(?=[^\s\d])|(?<=[^\W\d_]):(?=\d)")


class Words(NamedTuple):
    headline: str  # Holds nothing that a caller chose.
    details: str
    url: str


def for_people(event: JsonObject) -> Words:
    data = event["data"]
    if event["type"] == TEST:
        details = f"Requests for approval by the team {data['team']} will be announced here."
        return Words("A test from mcpplatform", details, data["url"])
    people = "one approver" if data["quorum"] == 1 else f"{data['quorum']} approvers"
    details = (
        f"{inert(data['requester'])} asks: {inert(data['message'])}\n"
        f"It needs {people} of {data['team']} by {data['expires_at'][:16].replace('T', ' ')} UTC."
    )
    return Words(f"Approval needed: {inert(data['tool'])}", details, data["url"])


def for_slack(event: JsonObject) -> JsonObject:
    words = for_people(event)
    linked = f"{words.headline} <{words.url}|Open in the console>"
    return {
        "text": linked,
        "blocks": [
            {"type": "section", "text": {"type": "mrkdwn", "text": linked, "verbatim": True}},
            {
                "type": "section",
                "text": {"type": "plain_text", "text": words.details, "emoji": False},
            },
        ],
        "unfurl_links": False,
    }


def inert(text: str) -> str:
    """On one line, and with nothing that could mention someone or be clicked."""
    printable = "".join(each if each.isprintable() else " " for each in text)
    return _LINKING.sub(r"[\g<0>]", " ".join(printable.split())).translate(_LOOKALIKES)
