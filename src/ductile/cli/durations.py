"""Parsing durations on the command line."""

import re

from ductile.errors import InputError

_LONGEST_WAIT_DAYS = 7


def parse_duration(text: str, flag: str = "--time-limit") -> float:
    """Return the seconds in a duration such as `1h30m`."""
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    part = r"([0-9]+(?:\.[0-9]+)?)([dhms])"
    if not re.fullmatch(f"(?:{part})+", text):
        raise InputError(f"{flag} must be a time with units, such as 90s, 50m or 1h30m, not {text!r}")
    return sum(float(number) * units[unit] for number, unit in re.findall(part, text))


def parse_wait(text: str, flag: str) -> float:
    if not 1 <= (seconds := parse_duration(text, flag)) <= _LONGEST_WAIT_DAYS * 86400:
        raise InputError(f"{flag} must be from 1s to {_LONGEST_WAIT_DAYS}d")
    return seconds
