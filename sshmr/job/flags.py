"""How an option is declared, and how the values that users give become its stored form."""

import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

from sshmr.errors import UsageError
from sshmr.wording import parse_size

# The headings of --help, in order.
INPUT = "Input (quote the patterns)"
WORK = "The job"
KEYS = "Keys and partitions"
OUTPUT = "Output"
NEEDS = "What one task needs"
LIMITS = "Resources and failures"

_AGE = re.compile(r"(\d+(?:\.\d+)?) ?([smhdw])")
# Python reads 10.30 as ten o'clock, and takes a digit or a zone's sign after a date for the T.
_MISREAD = re.compile(r"\d{4}-?\d\d-?\d\d([\d+-]|.\d\d(:?\d\d)?[.,])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600, "w": 7 * 24 * 3600}


class Flag(NamedTuple):
    """An option of the command line, which is also a keyword of the library."""

    metavar: str | None = None
    parse: Callable[[str, Any], Any] | None = None  # takes the flag, for messages, and the value
    choices: Iterable[str] = ()
    heading: str = ""
    help: str = ""
    short: str | None = None
    long: str | None = None  # where it is not the field's name

    def spelling(self, field: str) -> str:
        return self.long or "--" + field.replace("_", "-")


def path(flag: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        advice = "sshmr.map_reduce takes data that is in memory"
        raise UsageError(f"{flag} must be a path, not {type(value).__name__}", next=advice)
    if value == "":  # which would stand for the current folder
        raise UsageError(f"{flag} is empty", next="look for an unset variable")
    return os.fsdecode(value)


def absolute_path(flag: str, value: object) -> str:
    """Expands ~ too, which no shell does in output="~/out" or --output=~/out."""
    return os.path.abspath(os.path.expanduser(path(flag, value)))


def several(_flag: str, value: object) -> list[Any]:
    """Returns a list, from one value or many."""
    is_many = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    return list(value) if is_many else [value]  # type: ignore[call-overload]


def each(parse: Callable[[str, object], str]) -> Callable[[str, object], list[str]]:
    return lambda flag, value: [parse(flag, one) for one in several(flag, value)]


def commands(flag: str, value: object) -> list[str]:
    if not all(str(one).strip() for one in several(flag, value)):
        raise UsageError(f"{flag} is empty", next="look for an unset variable")
    return list(dict.fromkeys(several(flag, value)))


def output_folder(flag: str, value: object) -> str | None:
    return None if value == "-" else absolute_path(flag, value)


def size(flag: str, value: object) -> object:
    return parse_size(flag, value) if isinstance(value, str) else value


def delimiter(_flag: str, value: object) -> object:
    return "\t" if value in ("\\t", "tab") else value


def moment(flag: str, value: object) -> float:
    """Turns an age, a date or a time into seconds since 1970. The default zone is local."""
    if isinstance(value, timedelta):
        return time.time() - value.total_seconds()
    text = value.isoformat() if isinstance(value, date) else str(value).strip()
    if age := _AGE.fullmatch(text):
        return time.time() - float(age[1]) * _SECONDS[age[2]]
    with suppress(ValueError, OverflowError):
        if not _MISREAD.match(text):
            return datetime.fromisoformat(re.sub("[zZ]$", "+00:00", text)).timestamp()
    advice = "write 30m, 2h, 3d, 2026-03-02 or 2026-03-02T10:00Z"
    raise UsageError(f"{flag} {text!r} is not an age, a date or a time", next=advice)


def variables(flag: str, value: object) -> dict[str, str]:
    if isinstance(value, Mapping):
        return dict(value)
    settings = list(map(str, several(flag, value)))
    for number, setting in enumerate(settings, 1):
        if not re.match(r"[^\s=]*=", setting):  # which is not shown, as any part may be a secret
            raise UsageError(f"{flag} number {number} is not NAME=VALUE")
    return dict(setting.split("=", 1) for setting in settings)


def statuses(flag: str, value: object) -> list[int]:
    words = " ".join(map(str, several(flag, value))).replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 4 and int(word) < 256 for word in words):
        raise UsageError(f"{flag} takes exit statuses from 0 to 255, such as 1 or 1,2")
    return list(map(int, words))
