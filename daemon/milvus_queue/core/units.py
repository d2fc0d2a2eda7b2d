"""Amounts as people write them. Each parser raises ValueError, with an example."""

import re
from datetime import datetime

import humanfriendly

_NUMBER = r"\d+(?:\.\d+)?"
_SPAN = re.compile(rf"({_NUMBER})\s*([A-Za-z]+)\s*")
_DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d{8})([T ].*)?")  # Python takes any character for the T
_LONGEST_S = 100 * 365 * 86400  # timers overflow not far past this
_SIZE = re.compile(rf"{_NUMBER}\s*(?:[kmgt]i?b?|b|bytes?)|0", re.IGNORECASE)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(text: str, *, bare_seconds: bool = True) -> float:
    """In seconds. Where a bare number could as well mean days, set `bare_seconds` off."""
    seconds = _seconds(text.strip(), bare_seconds)
    if seconds is None or seconds > _LONGEST_S:
        raise ValueError(
            f"{text!r} is not a clear duration; write it like 15s, 90 min, 1h30m or 7d"
        )
    return seconds


def _seconds(text: str, bare_seconds: bool) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text) if bare_seconds or not float(text) else None
    parts = _SPAN.findall(text)
    # A capital M is as likely to be months as minutes.
    if not parts or _SPAN.sub("", text) or any(unit == "M" for _, unit in parts):
        return None
    units = [(n, {"hr": "h", "hrs": "h"}.get(unit.lower(), unit)) for n, unit in parts]
    try:
        return float(sum(humanfriendly.parse_timespan(f"{n} {unit}") for n, unit in units))
    except (humanfriendly.InvalidTimespan, OverflowError):
        return None


def size(text: str) -> int:
    """In bytes."""
    if not _SIZE.fullmatch(text.strip()):
        raise ValueError(f"{text!r} is not a clear size; write it like 500MB, 20GB or 1.5GiB")
    return int(humanfriendly.parse_size(re.sub(r"(?i)i$", "iB", text.strip())))


def moment(text: str, now: float) -> float:
    """In seconds since the epoch. With no zone it is local time; a duration is that long ago."""
    text = text.strip()
    try:
        if text.lower() == "now":
            return now
        if not _DATE.fullmatch(text.upper()):
            return now - duration(text.removesuffix("ago"), bare_seconds=False)
        parsed = datetime.fromisoformat(re.sub(r"\s*(UTC|GMT|Z)$", "Z", text.upper(), count=1))
    except ValueError:
        raise ValueError(
            f"{text!r} is not a clear time; write it like '2027-01-01 10:00', "
            "2027-01-01T10:00:00+01:00, or 2h for two hours ago"
        ) from None
    if parsed.timestamp() != parsed.replace(fold=1).timestamp():
        raise ValueError(
            f"the clocks change at {text!r}; add a zone, like 2027-10-31T02:30:00+01:00"
        )
    return parsed.timestamp()
