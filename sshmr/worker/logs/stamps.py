"""The ways in which logs and tables write a date or a time stamp.

Each format is a pattern that Python and RE2 read alike. It has no anchors, so it may also be
searched for in a line, and it has all the `GROUPS`, so one piece of code reads any match.
A format is named by its date in strptime's terms, and takes any usual clock and zone with it.
"""

from __future__ import annotations

import functools
import re
from datetime import date
from typing import Callable, Match

GROUPS = ("year", "month", "day", "hour", "minute", "second", "fraction", "half", "offset", "zone")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
FIRST_SHORT_YEAR = 69  # as in POSIX, 69 is 1969 and 68 is 2068
# CST and IST are left out, since each names the zones of several countries.
_ZONES = """HST-10 AKST-09 AKDT-08 PST-08 PDT-07 MST-07 MDT-06 CDT-05 EST-05 EDT-04 AST-04 ADT-03
    Z+00 z+00 UT+00 UTC+00 GMT+00 WET+00 WEST+01 BST+01 CET+01 CEST+02 EET+02 EEST+03 MSK+03 WAT+01
    CAT+02 SAST+02 EAT+03 IDT+03 PKT+05 WIB+07 HKT+08 SGT+08 JST+09 KST+09 AWST+08 ACST+0930
    ACDT+1030 AEST+10 AEDT+11 NZST+12 NZDT+13"""
ZONES = dict(re.findall(r"(\w+)([-+]\d+)", _ZONES))  # each name's offset

ISO = "%Y-%m-%d"
WITHOUT_YEAR = "%b %d %H:%M:%S"  # syslog's
INFINITE = ("infinity", "-infinity")  # as PostgreSQL writes them, beside any format
_TEMPLATES = {
    ISO: "{Y}-{m}-{d}{time}",
    "%Y/%m/%d": "{Y}/{m}/{d}{time}",  # nginx's error log, and Go's log
    "%Y.%m.%d": r"{Y}\.{m}\.{d}{time}",
    "%Y%m%dT%H%M%S": r"{Y}(?P<month>\d\d)(?P<day>\d\d)T{digits}{zone}",
    "%Y-%b-%d": "{Y}[- ]{b}(?:-| +){d}{time}",
    "%d/%b/%Y": "{d}[-/]{b}[-/]{Y}{time}",  # access logs, and Tomcat
    "%d %b %Y": r"{d}\.? {b},? {Y}{time}",  # RFC 2822, and Redis
    "%d-%b-%y": "{d}[- ]{b}[- ]{y}{time}",  # RFC 850, and spreadsheets
    "%b %d, %Y": "{b} {d},? {Y}{time}",  # Java's and JavaScript's
    "%a %b %d %H:%M:%S %Y": "{b} +{d} {clock}{zone} {Y}",  # ctime, date, Apache's error log
    "%a %b %d %H:%M:%S %Y %z": "{b} +{d} {clock} {Y} (?P<offset>[-+][01]\\d[0-5]\\d)",  # git
    WITHOUT_YEAR: "{b} +{d} {clock}",
}
# One text may fit several of these. With dots, a short year needs a clock: 5.4.72 is a version.
for _mark, _year in ("/", "Y"), (".", "Y"), ("-", "Y"), ("/", "y"), (".", "y"), ("-", "y"):
    for _order in ("dmY", "mdY") if _year == "Y" else ("dmy", "mdy", "ymd"):
        _date = re.escape(_mark).join(f"{{{part}}}" for part in _order)
        _time = " {clock}{zone}" if _mark + _year == ".y" else "{time}"
        _TEMPLATES[_mark.join(f"%{part}" for part in _order)] = _date + _time
FORMATS = tuple(_TEMPLATES)
ONLY_IN_LOGS = {
    "%m%d %H:%M:%S": r"^[IWEF](?P<month>\d\d)(?P<day>\d\d) {clock}",  # Kubernetes' own
    "%d %b %H:%M:%S %Y": r"{d} {b} {clock}{zone}(?: {Y}\b)?",  # `date` in Britain
}
_TEMPLATES.update(ONLY_IN_LOGS)

_MONTH = (
    "(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_WEEKDAY = "(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:[a-z]{0,3}day)?"
_HOUR, _MINUTE = r"[01]\d|2[0-3]", r"[0-5]\d"
_OFFSET = r"[-+][01]\d(?::?[0-5]\d)?"
_ANY_ZONE = r"\b[A-Z]{2,4}\b|\b[A-Z][a-z]+/[A-Za-z_]+\b"
_FILLER = rf"(?:[-\d/.,:+ ()\[\]TZ]|{_MONTH}|{_WEEKDAY}|[AaPp][Mm]|{_ANY_ZONE})"
SHORT_DATE = r"\d\d?[-/.]\d\d?[-/.]\d+"  # whose order of day, month and year is open
DATE_LIKE = (
    r"\d{1,4}[-/]\d\d?[-/]\d{1,4}|\d\d(?:\d\d)?\.\d\d\.\d\d|\d\d?\.\d\d?\.(?:19|20)\d\d"
    rf"|\d{{8}}T\d{{6}}(?:\.\d+)?|\d+\.?[-/ ]{_MONTH}|{_MONTH}[-/. ]+\d+"
)
ZONED = r"\d:\d\d(?::[\d.]+)? *[-+A-Za-z]"  # an ISO clock with an offset or a name
IN_UTC = re.compile(r"%[HMSfgnp][ (.0]*(?:Z|UTC|GMT|\+00(?::?00)?)(?![-+%])")  # a strptime format
# Any text that a reader would take for a time, whether or not it has one of the formats.
TIME_LIKE = rf"(?:{_FILLER}{{0,24}}[ T:_[-])?(?:\d\d?:\d\d|{DATE_LIKE})(?:[^\d.]{_FILLER}{{0,32}})?"
_ANY_DAY = (
    rf"\d{{1,4}}[-/]\d\d?[-/]\d{{1,4}}|\d\d?[-/ ]{_MONTH}[-/ ]\d{{4}}|{_MONTH} +\d\d?(?:, \d{{4}})?"
)
_ANY_CLOCK = rf"\d\d?:\d\d:\d\d(?:[.,]\d+)?(?: ?(?:Z|UTC|GMT|[AP]M|{_OFFSET})\b)?"
TIME_IN_TEXT = rf"\b(?:{_WEEKDAY},? +)?(?:(?:{_ANY_DAY})(?:[ T:]+{_ANY_CLOCK}|\b)|{_ANY_CLOCK})"


def pattern(name: str, clock: bool = True, zone: bool = True) -> str:
    """Returns the format's pattern. The options leave out its clock or its zones."""
    fraction = r"(?:[.,](?P<fraction>\d{1,9}))?"
    zones = "|".join(sorted(ZONES, key=len, reverse=True))
    # Go and JavaScript add the zone's name to its offset.
    offset = rf"(?:GMT|UTC)?(?P<offset>{_OFFSET})(?: [A-Z]{{2,4}}T| UTC| \([A-Za-z ]+\))?"
    parts = {
        "Y": r"(?P<year>\d{4})",
        "y": r"(?P<year>\d\d)",
        "m": r"(?P<month>\d\d?)",
        "b": rf"(?P<month>{_MONTH})\.?",
        "d": r"(?P<day>\d\d?)",
        "clock": rf"(?P<hour>{_HOUR}|\d):(?P<minute>{_MINUTE})"
        rf"(?::(?P<second>{_MINUTE}){fraction})?(?: ?(?P<half>[AP]M|[ap]m))?",
        "digits": f"(?P<hour>{_HOUR})(?P<minute>{_MINUTE})(?P<second>{_MINUTE}){fraction}",
        "zone": rf"(?: ?(?:{offset}|\(?(?P<zone>{zones})\b\)?))?" if zone else "",
    }
    parts["time"] = f"(?:(?:[Tt:_]|,? +){parts['clock']}{parts['zone']})?" if clock else ""
    found = f"(?:{_WEEKDAY},? +)?{_TEMPLATES[name].format(**parts)}"
    return found + "".join(f"(?P<{group}>)" for group in GROUPS if f"<{group}>" not in found)


def strict_iso(clock: bool = True, zone: bool = False) -> str:
    """Returns the pattern of the ISO stamps that DuckDB's own cast reads. A zone is required."""
    day = r"\d{4}-\d\d-\d\d"
    time = rf"[ T](?:{_HOUR}):{_MINUTE}(?::{_MINUTE}(?:\.\d{{1,9}})?)?"
    if zone:
        return f"{day}{time}(?:Z| UTC|{_OFFSET})"
    return f"{day}(?:{time})?" if clock else day


@functools.lru_cache(maxsize=None)
def matcher(name: str) -> Callable[[str], Match[str] | None]:
    """Returns a function that matches a whole text, less the spaces around it."""
    return re.compile(f" *{pattern(name)} *", re.ASCII).fullmatch


def formats_of(text: str) -> list[str]:
    """Returns the formats that the text fits. Most texts are spared compiling all the patterns."""
    start = rf" *(?:{_WEEKDAY},? +)?(?:\d+\.\d\d?\.\d+(?![.\d])|(?!\d+\.\d)(?:{DATE_LIKE}))"
    if not re.match(start, text):
        return list(FORMATS) if text in INFINITE else []
    return [ISO] if matcher(ISO)(text) else [name for name in FORMATS if matcher(name)(text)]


def date_of(year: str, month: str, day: str) -> date:
    """Returns the date for a match's groups, or raises ValueError if there is no such day."""
    century = 0 if len(year) != 2 else 1900 if int(year) >= FIRST_SHORT_YEAR else 2000
    number = int(month) if month.isdigit() else MONTHS.index(month[:3].lower()) + 1
    return date(century + int(year), number, int(day))
