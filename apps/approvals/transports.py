"""One attempt to hand a notification to a mail server or a webhook."""

import hmac
import smtplib
import ssl
from base64 import b64decode, b64encode
from contextlib import closing, suppress
from email.message import EmailMessage
from email.utils import formatdate
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import unquote, urlsplit, urlunsplit

from django.conf import settings

from apps.approvals import wording
from apps.approvals.channels import SECRET_PREFIX
from apps.approvals.models import Channel, Delivery
from apps.protocol import wire
from apps.runtime import clock, sealing

PATIENCE = 10.0
_SMTP_PORTS = {"smtp": 25, "smtp+tls": 587, "smtps": 465}


def attempt(delivery: Delivery) -> str:
    """What went wrong, if anything. Never the far side's words, which may repeat the address."""
    try:
        address, secret = sealing.unseal(delivery.channel.sealed)
        if delivery.channel.kind == Channel.Kind.EMAIL:
            return _mail(delivery, address)
        return _post(delivery, address, secret)
    except sealing.Unsealable as error:
        return str(error)
    except smtplib.SMTPResponseException as error:
        return f"The mail server answered {error.smtp_code}."
    except (OSError, HTTPException, ValueError) as error:
        return f"It could not be sent: {type(error).__name__}."


def _post(delivery: Delivery, address: str, secret: str) -> str:
    is_slack = delivery.channel.kind == Channel.Kind.SLACK
    body = wire.encode(wording.for_slack(delivery.event) if is_slack else delivery.event)
    headers = {"Content-Type": "application/json", "User-Agent": "mcpplatform"}
    url = urlsplit(address)
    # http.client follows no redirect, so the request goes where the superuser said or nowhere.
    connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
    with closing(connect(url.netloc, timeout=PATIENCE)) as connection:
        target = urlunsplit(("", "", url.path or "/", url.query, ""))
        connection.request("POST", target, body, headers | _signed(delivery.id, body, secret))
        with connection.getresponse() as response:
            return "" if 200 <= response.status < 300 else f"It answered HTTP {response.status}."


def _signed(message_id: str, body: bytes, secret: str) -> dict[str, str]:
    """The headers of Standard Webhooks."""
    moment = str(int(clock.timestamp()))
    key = b64decode(secret.removeprefix(SECRET_PREFIX))
    signature = hmac.digest(key, f"{message_id}.{moment}.".encode() + body, "sha256")
    return {
        "webhook-id": message_id,
        "webhook-timestamp": moment,
        "webhook-signature": f"v1,{b64encode(signature).decode()}",
    }


def _mail(delivery: Delivery, address: str) -> str:
    if not settings.MCP_EMAIL_URL:
        return "MCP_EMAIL_URL is not set in the process that tried to send it."
    url = urlsplit(settings.MCP_EMAIL_URL)
    host, port = url.hostname or "", url.port or _SMTP_PORTS[url.scheme]
    server = (
        smtplib.SMTP_SSL(host, port, timeout=PATIENCE, context=ssl.create_default_context())
        if url.scheme == "smtps"
        else smtplib.SMTP(host, port, timeout=PATIENCE)
    )
    with closing(server):
        if url.scheme == "smtp+tls":
            server.starttls(context=ssl.create_default_context())
        if url.username:
            server.login(unquote(url.username), unquote(url.password or ""))
        server.send_message(_letter(delivery, address))
        with suppress(OSError):  # It has been accepted, however the goodbye goes.
            server.quit()
    return ""


def _letter(delivery: Delivery, address: str) -> EmailMessage:
    words, letter = wording.for_people(delivery.event), EmailMessage()
    letter["From"], letter["To"] = settings.MCP_EMAIL_FROM, address
    letter["Subject"], letter["Date"] = words.headline, formatdate(clock.timestamp())
    letter["Message-ID"] = f"<{delivery.id}@{urlsplit(words.url).hostname}>"
    letter["Auto-Submitted"] = "auto-generated"
    text = f"{words.details}\n\nOpen it in the console:\n{words.url}\n"
    letter.set_content(text, cte="quoted-printable")
    return letter
