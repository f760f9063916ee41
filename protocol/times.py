"""Times and durations as whole microseconds, and their spellings on the wire."""

import re
from datetime import date
from functools import lru_cache

SECOND = 1_000_000
_DAY = 86_400
_EPOCH = date(1970, 1, 1).toordinal()
_RFC_3339 = (
    r"(?a)(\d{4})-(\d\d)-(\d\d)[Tt ]([01]\d|2[0-3]):([0-5]\d):([0-5]\d|60)(?:\.(\d+))?"
    r"(?:[Zz]|([+-])([01]\d|2[0-3]):([0-5]\d))"
)


def micros(seconds: float) -> int:
    """Round half up, in IEEE doubles, so that every language gets the same integer (rule E6)."""
    return int(seconds * SECOND + 0.5)


def as_seconds(duration: int) -> float:
    return duration / SECOND if duration % SECOND else duration // SECOND


def whole_seconds(duration: int) -> int:
    """Rounded up, so that a wait of this long is always enough."""
    return max(0, -(-duration // SECOND))


@lru_cache(maxsize=256)
def parse_time(text: str) -> int:
    match = re.fullmatch(_RFC_3339, text)
    try:
        if match is None:
            raise ValueError
        year, month, day, hour, minute, second = map(int, match.groups()[:6])
        days = date(year, month, day).toordinal() - _EPOCH
    except ValueError:
        raise ValueError(f"{text!r} is not an RFC 3339 time such as 2030-01-31T09:00:00Z") from None
    fraction, sign, offset_hours, offset_minutes = match.groups()[6:]
    seconds = days * _DAY + hour * 3600 + minute * 60 + second
    if sign:
        offset = int(offset_hours) * 3600 + int(offset_minutes) * 60
        seconds -= offset if sign == "+" else -offset
    return seconds * SECOND + int((fraction or "")[:6].ljust(6, "0"))


@lru_cache(maxsize=16)
def format_time(ts: int) -> str:
    seconds, fraction = divmod(ts, SECOND)
    days, seconds = divmod(seconds, _DAY)
    clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{date.fromordinal(days + _EPOCH).isoformat()}T{clock}.{fraction:06}Z"
