"""Log filters that keep the demo's one planned failure short. Any other is logged in full."""

import logging

_PLANNED = "ConnectionError: The courier hung up without answering."
_SUMMARY = "The courier for Atlantis hung up, as planned. Its run is in doubt in the console."


def shorten_planned(record: logging.LogRecord) -> bool:
    if _is_planned(record):
        record.msg, record.args = _SUMMARY, ()
    return True


def drop_planned(record: logging.LogRecord) -> bool:
    return not _is_planned(record)


def _is_planned(record: logging.LogRecord) -> bool:
    return record.getMessage().rstrip().endswith(_PLANNED)
