"""This machine's time zone, as the offsets that its C library gives.

The programs that write logs ask the same library. A zone's name would not do: `TZ=JST-9` has none,
nor has a copied /etc/localtime, and DuckDB's rules for a name may be older than the machine's.
"""

from __future__ import annotations

import os
import time
from typing import Sequence, TypedDict

_MACRO = "in_host_zone"
_DAY = 24 * 3600
# From 1900 to 2100. Since 1940, no zone has changed its clocks twice within a step.
_PROBES = range(-25_567 * _DAY, 47_482 * _DAY, 6 * _DAY)
_RECENT = range(15_000 * _DAY, 24_000 * _DAY, 6 * _DAY)  # from 2011 to 2035


class Zone(TypedDict):
    """Tells whether two machines are in one zone, whatever they call it."""

    name: str  # for messages
    checksum: int  # of its recent offsets


def local_zone(_: object = None) -> Zone:
    time.tzset()
    setting = os.environ.get("TZ", "/etc/localtime").lstrip(":") or "UTC"
    name = os.path.realpath(setting).partition("zoneinfo/")[2] if setting[0] == "/" else setting
    checksum = sum(time.localtime(probe).tm_gmtoff * probe for probe in _RECENT)
    is_true = name and not (name.endswith("UTC") and checksum)  # Docker mounts a zone over UTC's
    return Zone(name=name if is_true else time.strftime("%Z (%z)"), checksum=checksum)


def local_periods() -> list[tuple[int, int]]:
    """Returns the start and the offset of each of the zone's periods, in seconds and in order.

    A start is by the clock on the wall just after the change. The first period has no real start.
    A time that the clocks showed twice thus falls in the later period, and one that they skipped
    in the earlier, as in DuckDB.
    """
    time.tzset()
    periods = [(_PROBES.start, time.localtime(_PROBES.start).tm_gmtoff)]
    for after in _PROBES:
        if (offset := time.localtime(after).tm_gmtoff) != periods[-1][1]:
            before = after - _PROBES.step
            while after - before > 1:
                middle = (before + after) // 2
                has_changed = time.localtime(middle).tm_gmtoff == offset
                before, after = (before, middle) if has_changed else (middle, after)
            periods.append((after + offset, offset))
    return periods


def in_host_zone(timestamp: str) -> str:
    """Returns the SQL of the TIMESTAMPTZ for a TIMESTAMP that was written on the file's host.

    It calls a macro that the map defines, or for uploads the query's prelude. The argument is
    computed several times, so it is best a column.
    """
    return f"{_MACRO}({timestamp})"


def zone_macro(periods: Sequence[tuple[int, int]] = ()) -> str:
    """Returns the SQL that defines the macro, by default for this machine's zone."""
    instant = f"make_timestamptz(epoch_us(stamp) - {_offset(periods or local_periods())})"
    any_instant = f"CASE WHEN isinf(stamp) THEN stamp::TIMESTAMPTZ ELSE {instant} END"
    return f"CREATE OR REPLACE MACRO {_MACRO}(stamp) AS {any_instant};\n"


def needs_zone(sql: str) -> bool:
    return f"{_MACRO}(" in sql


def _offset(periods: Sequence[tuple[int, int]]) -> str:
    """Returns a binary search for the offset at `stamp`, in microseconds."""
    if len(periods) == 1:
        return f"({periods[0][1]}000000)"
    half = len(periods) // 2
    earlier, later = periods[:half], periods[half:]
    is_earlier = f"epoch_us(stamp) < {later[0][0]}000000"
    return f"CASE WHEN {is_earlier} THEN {_offset(earlier)} ELSE {_offset(later)} END"
