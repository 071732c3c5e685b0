"""Gives a year to each of syslog's traditional stamps, such as `Oct  5 12:00:00`.

A file's last line is from no later than its last change, and each other line from about the time
of the next or before. So the years are found from the file's end, whichever split is being read.
"""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import date, timedelta
from itertools import groupby
from typing import Iterator

from sshmr.worker.inputs import Split, SplitReader, limits
from sshmr.worker.inputs.planned import opened
from sshmr.worker.logs.stamps import date_of

_PRIORITY = rb"(?:<\d+>)?"
_DAY = rb"[A-Z][a-z][a-z] +\d\d? |\d{4}-\d\d-\d\d"
_LINES_OF_A_DAY = re.compile(rb"(?m)^%s(%s).*\n(?:%s\1.*\n)*" % (_PRIORITY, _DAY, _PRIORITY))
_HOUR = re.compile(rb"\n%s((?:%s)[T ]?\d\d):" % (_PRIORITY, _DAY))
_GRACE = timedelta(days=1)  # for a writer in another zone, or a time of change that was rounded
_LEAP = timedelta(days=7)  # a longer step between lines may be a wrong clock's
_DISORDER = timedelta(days=90)  # as where rotated logs were joined with the newest first


def starts_without_year(block: bytes) -> bool:
    """Whether one of the block's first lines has a traditional stamp."""
    return any(day[:1].isalpha() for day in _LINES_OF_A_DAY.findall(block, 0, limits.HEAD_BYTES))


def with_years(reader: SplitReader, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields the reader's blocks with the year and a space before each line that lacks one."""
    dates: list[date | None] = []  # left empty while all stamps have a year
    index, current = -1, b""

    def dated(run: re.Match[bytes]) -> bytes:
        nonlocal index, current, dates
        index, current = index + (run[1] != current), run[1]
        if current[:1].isdigit():
            return run[0]
        if not dates:
            modified = date.fromtimestamp(reader.split["file"]["mtime_ns"] // 10**9)
            dates = _dates([day for day, _ in groupby(_days_to_the_end(reader))], modified)
        year = b"%04d " % found.year if (found := dates[index]) else b""
        return year + run[0][:-1].replace(b"\n", b"\n" + year) + b"\n"

    return (_LINES_OF_A_DAY.sub(dated, block) for block in blocks)


def _days_to_the_end(reader: SplitReader) -> Iterator[bytes]:
    for split in (reader.split, *_later_splits(reader.split)):
        again = SplitReader(split, reader.format.options, reader.copy)
        for block in again.read(again.format.all_lines):
            yield from _LINES_OF_A_DAY.findall(block)


def _later_splits(split: Split) -> Iterator[Split]:
    """Yields the rest of the file, less each MiB that ends in the hour in which it starts.

    Were all of it read, the work on a large file would grow with the square of its size.
    """
    size = split["file"]["size"]
    for start in range(split["end"], size, limits.MIB):
        end = min(start + limits.MIB, size)
        with opened(split["file"]) as file:
            first, last = (_HOUR.search(file.at(at, limits.HEAD_BYTES)) for at in (start, end))
        if end == size or not (first and last and first[1] == last[1]):
            yield {**split, "start": start, "end": end}


def _dates(days: list[bytes], modified: date) -> list[date | None]:
    """Returns the date of each day, or None for one that does not exist.

    Where the days leap away and straight back, a clock was wrong, as it is after some machines
    boot. That is no sign that a year has passed.
    """
    dates: list[date | None] = []
    latest, after, leapt_from = modified + _LEAP, modified, None
    for day in reversed(days):
        found = _last_such(day, min(after + _DISORDER, latest))
        if found and abs(after - found) > _LEAP:
            back = leapt_from and _last_such(day, leapt_from + timedelta(days=1))
            if back and leapt_from and leapt_from - back <= _LEAP:
                found, leapt_from = back, None
            else:
                leapt_from = after
        elif found and found.year != after.year:
            leapt_from = None  # the days since the leap have run through New Year, so it was real
        # A line that would lie in the future goes back a year, and takes no others along.
        dates.append(found and _last_such(day, min(found, modified + _GRACE)))
        after = min(found or after, latest)
    return dates[::-1]


def _last_such(day: bytes, limit: date) -> date | None:
    """Returns the last date with that month and day up to `limit`. One with a year is as it is."""
    for year in range(limit.year, limit.year - 9, -1):  # 29 February may be eight years back
        with suppress(ValueError):
            if day[:1].isdigit():
                return date.fromisoformat(day.decode())
            if (found := date_of(str(year).zfill(4), *day.decode().split())) <= limit:
                return found
    return None
