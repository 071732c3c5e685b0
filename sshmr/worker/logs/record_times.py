"""Finds the time of a log's record: a usual key in JSON and logfmt, or else the first stamp.

Times are whole microseconds since 1970, so that the edge of a window is exact.
"""

from __future__ import annotations

import functools
import json
import re
import time
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from importlib import import_module
from typing import Iterator, Match, Pattern

from sshmr.worker.inputs.model import Malformed
from sshmr.worker.logs import stamps

SECOND = 10**6
TIME_KEYS = """time ts timestamp @timestamp __realtime_timestamp @t t asctime datetime date_time
    time_iso8601 time_local eventtime event_time startutc timereported msec
    date""".split()  # noqa: SIM905

_HOUR, _DAY = 3600 * SECOND, 24 * 3600 * SECOND
_TO_THE_MINUTE = "year", "month", "day", "hour", "minute", "half", "offset", "zone"
_MINUTE = re.compile(r":[0-5]\d|T\d{6}")  # what every stamp has
_EPOCH = re.compile(r"\d{9,19}(?:\.\d+)?")
_LEADING_EPOCH = re.compile(
    r"\[?(1\d{9}(?:\.\d+|(?=\])|(?:\d{3})+\b))|(?:\S+ ){1,2}msg=audit\((\d+\.\d+)"
)
_LOGFMT = re.compile(r"""([\w.@-]+)=("(?:[^"\\]|\\.)*"|'[^']*'|\S*(?: [-+]\d{4}\b)?)""")
_AREAS = "Africa|America|Asia|Atlantic|Australia|Europe|Indian|Pacific"
_COLON_MILLIS = re.compile(r"(:\d\d:\d\d):(?=\d{3}\b)")
_QUOTED = re.compile(r"[ (\[,]'[\d/-]+[ T][\d:.+-]+$")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# A zone that the formats leave out: a name of several, a place, or the hours of GMT+8.
_FURTHER_ZONE = re.compile(rf" ?(CST|IST)\b|[ \[]((?:{_AREAS})/[\w/-]+)|(?<=[TC])([-+]\d)\b")
# A stack trace's lines, whose times are data: those that are indented, and an exception's own.
_IN_A_TRACE = re.compile(
    r"\s+(?![\s\d\[]|INFO|WARN|[A-Z][a-z]{2} +\d)"
    r"|(?:SEVERE|WARNING|INFO|DETAIL|HINT|CONTEXT): +[A-Za-z]"  # of Java, and PostgreSQL
    r"|(?:Caused by: )?(?:(?:[\w$]+\.)+[A-Z]|[A-Z]\w*[a-z][A-Z]|OSE|Exc)[\w$]*: +[^\d]"
)
_REACH = 48  # characters of a stamp on either side of its minute


class RecordTimes:
    """Gives the times of one file's lines. No record is from after the file's last change."""

    def __init__(self, mtime_ns: int) -> None:
        self._modified = mtime_ns // 1000
        self._usual: Pattern[str] | None = None  # the last stamp's, which is tried first
        self._lead = 0  # that stamp's characters before its minute
        self._own_key: tuple[str, ...] = ()  # the logger's, once a record has had no other
        self._minute = functools.lru_cache(maxsize=4096)(self._start_of_minute)

    def of(self, line: bytes) -> int | None:
        """Returns None for a line without a time, which belongs to the record before it."""
        text = line.decode("latin-1").lstrip("\0\xef\xbb\xbf")
        if text[4:6] == " <":  # a year before syslog's priority
            text = re.sub(r"<\d+>", "", text, count=1)
        if "\x1b" in text or not text.isascii():
            text = _COLOUR.sub("", text).replace("\xe2\x80\xaf", " ")  # a narrow space before PM
        if ".m." in text or _COLON_MILLIS.search(text):
            text = _COLON_MILLIS.sub(r"\1.", text).replace("a.m.", "AM").replace("p.m.", "PM")
        if _IN_A_TRACE.match(text):
            return None
        if text[:1] == "{":
            with suppress(ValueError, RecursionError):
                return self._by_key(json.loads(text, parse_float=str))
        if "=" in text and _LOGFMT.match(text):
            pairs = {key: value.strip("\"'") for key, value in reversed(_LOGFMT.findall(text))}
            if (found := self._by_key(pairs)) is not None:
                return found
        if epoch := _LEADING_EPOCH.match(text):
            return _from_epoch(epoch[1] or epoch[2])
        return self._first_stamp(text)

    def of_field(self, value: object) -> int | None:
        text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
        return _from_epoch(text) if _EPOCH.fullmatch(text) else self._first_stamp(text)

    def _by_key(self, record: dict[str, object]) -> int | None:
        values = {key.lower(): value for key, value in record.items()}
        found = {}
        for key in filter(values.get, (*self._own_key, *TIME_KEYS)):
            if (instant := self.of_field(values[key])) is not None:
                if key in self._own_key:
                    return instant
                found[key] = instant
        if len(found) == 1:
            self._own_key = tuple(found)
        if found:  # a time in the future, or long before the latest, is the message's own data
            latest = max((t for t in found.values() if t <= self._modified + _HOUR), default=None)
            return next(t for t in found.values() if latest is None or abs(t - latest) <= _HOUR)
        # Some firewalls write the two apart.
        return self._first_stamp(f"{values.get('date')} {values.get('time')} {values.get('tz')}")

    def _first_stamp(self, text: str) -> int | None:
        for minute in _MINUTE.finditer(text):
            at = minute.start()
            if text.rfind("?", 0, at) > max(text.rfind(" ", 0, at), text.rfind("\t", 0, at)):
                continue  # in a URL's query, which a client has chosen
            if "'" in text and text[0] != "{" and _QUOTED.search(text, max(0, at - _REACH), at):
                continue  # a value in a message, as SQLAlchemy shows a statement's parameters
            if self._usual and at >= self._lead:
                found = self._usual.match(text, at - self._lead)
                if found and found["minute"] and at < found.end():
                    return self._instant(found)
            if (instant := self._stamp_around(text, at)) is not None:
                return instant
        return None

    def _stamp_around(self, text: str, at: int) -> int | None:
        """Tries every format. The longest reading counts, and it must be the only one."""
        if not re.search(r"\d[-/. ]|[a-z] +\d|\d{8}", text[max(0, at - _REACH) : at]):
            return None
        matches = [found for pattern in _patterns() for found in _covering(pattern, text, at)]
        longest = max((len(found[0]) for found in matches), default=0)
        readings = {self._instant(found): found for found in matches if len(found[0]) == longest}
        instants = [instant for instant in readings if instant is not None]
        if len(instants) > 1:
            latest = self._modified + _DAY
            instants = [one for one in instants if latest - 3650 * _DAY < one < latest] or instants
        if len(instants) > 1:
            raise _unclear(f"{readings[instants[0]][0]!r} does not show which number is the day")
        if instants and not re.match(stamps.SHORT_DATE, (found := readings[instants[0]])[0]):
            self._usual, self._lead = found.re, at - found.start()
        return instants[0] if instants else None

    def _instant(self, found: Match[str]) -> int | None:
        *parts, second, fraction = found.group(*_TO_THE_MINUTE, "second", "fraction")
        after, further = found.string[found.end() :], _FURTHER_ZONE.match(found.string, found.end())
        ends_with_offset = found["offset"] and found.end("offset") == found.end()
        if ends_with_offset and re.match("[a-z%]|-[A-Z]", after):
            if after[0] == "-" and ":" not in found["offset"]:
                raise _unclear(f"{found['offset']} may be a zone or a number")
            parts[6] = parts[6] if after[0] == "-" else None  # as in +12ms
        elif further and further[1] and further[1] not in time.tzname:
            raise _unclear(f"{further[1]} names several zones, and is not this host's")
        elif further and not found["offset"]:
            parts[6:] = further[3] and f"{further[3][0]}0{further[3][1]}", further[2]
        if (minute := self._minute(*parts)) is None:
            return None
        return minute + int(second or 0) * SECOND + int((fraction or "")[:6].ljust(6, "0"))

    def _start_of_minute(
        self, year: str, month: str, day: str, hour: str, minute: str, *rest: str | None
    ) -> int | None:
        half, offset, zone = rest
        hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
        try:
            tzinfo = import_module("zoneinfo").ZoneInfo(zone) if zone and "/" in zone else None
        except (ImportError, KeyError, ValueError):
            raise _unclear(f"this host's Python does not know the zone {zone}") from None
        if offset := offset or stamps.ZONES.get(zone or ""):
            digits = offset[1:].replace(":", "")
            ahead = timedelta(hours=int(digits[:2]), minutes=int(digits[2:] or 0))
            tzinfo = timezone(-ahead if offset[0] == "-" else ahead)
        latest = date.fromtimestamp((self._modified + _DAY) // SECOND)
        for number in [year] if year else map(str, range(latest.year, latest.year - 9, -1)):
            with suppress(ValueError, OverflowError):
                when = stamps.date_of(number, month, day)
                if year or when <= latest:
                    clock = datetime(*when.timetuple()[:3], hours, int(minute), tzinfo=tzinfo)
                    first, later = (int(clock.replace(fold=n).timestamp()) * SECOND for n in (0, 1))
                    # Of two times that the clocks showed alike, the later, unless it is to come.
                    return later if first < later <= self._modified else first
        return None


@functools.lru_cache(maxsize=None)
def _patterns() -> list[Pattern[str]]:
    # Without its year, a stamp must not be the start of one that has it, as `date` writes them.
    ends = {stamps.WITHOUT_YEAR: r"(?![.,:]?\d|(?: ?[AP]M)?(?: [-+\w]{1,5})? 20\d\d\b)"}
    texts = [stamps.pattern(name) + ends.get(name, "") for name in stamps.FORMATS]
    texts += map(stamps.pattern, stamps.ONLY_IN_LOGS)
    return [re.compile(rf"(?<!\d){text}", re.ASCII) for text in texts]


def _covering(pattern: Pattern[str], text: str, at: int) -> Iterator[Match[str]]:
    for found in pattern.finditer(text, max(0, at - _REACH), at + _REACH):
        is_the_hour = len(found["year"] or "") == 2 and text[found.end("year") :][:1] == ":"
        if found.start() < at < found.end() and found["minute"] and not is_the_hour:
            yield found


def _unclear(why: str) -> Malformed:
    return Malformed(why, "read the file with read_regex and strptime, and put the time in a WHERE")


def _from_epoch(text: str) -> int:
    """Seconds, milliseconds, microseconds and nanoseconds are told apart by their size."""
    number = Decimal(text)
    return int(number.scaleb(6 - 3 * max(0, (number.adjusted() - 8) // 3)))
