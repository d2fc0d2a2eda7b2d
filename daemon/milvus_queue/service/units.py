"""Durations, sizes and times as people type them. Each raises ValueError, with an example."""

import re
from datetime import datetime

import humanfriendly

_NUMBER = r"\d+(?:\.\d+)?"
_SPAN = re.compile(rf"({_NUMBER})\s*([A-Za-z]+)\s*")
_SIZE = re.compile(rf"{_NUMBER}\s*(?:[kmgt]i?b?|b|bytes?)|0", re.IGNORECASE)


def duration(text: str, *, bare_seconds: bool = True) -> float:
    """In seconds. Where a bare number could as well mean days, set `bare_seconds` off."""
    text = text.strip()
    if re.fullmatch(_NUMBER, text) and (bare_seconds or not float(text)):
        return float(text)
    parts = _SPAN.findall(text)
    # A capital M is as likely to be months as minutes.
    if parts and not _SPAN.sub("", text) and all(unit != "M" for _, unit in parts):
        units = [(n, {"hr": "h", "hrs": "h"}.get(unit.lower(), unit)) for n, unit in parts]
        try:
            return float(sum(humanfriendly.parse_timespan(f"{n} {unit}") for n, unit in units))
        except humanfriendly.InvalidTimespan:
            pass
    raise ValueError(f"{text!r} is not a clear duration; write it like 15s, 90 min, 1h30m or 7d")


def size(text: str) -> int:
    """In bytes."""
    if not _SIZE.fullmatch(text.strip()):
        raise ValueError(f"{text!r} is not a clear size; write it like 500MB, 20GB or 1.5GiB")
    return int(humanfriendly.parse_size(re.sub(r"(?i)i$", "iB", text.strip())))


def moment(text: str, now: float) -> float:
    """In seconds since the epoch. With no zone it is local time; a duration is that long ago."""
    text = text.strip()
    try:
        parsed = datetime.fromisoformat(re.sub(r"\s*(UTC|GMT|Z)$", "Z", text.upper()))
    except ValueError:
        try:
            return now - duration(text.removesuffix("ago"), bare_seconds=False)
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
