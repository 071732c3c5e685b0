"""This machine's time zone, as the offsets that its C library gives.

The programs that write logs ask the same library. A zone's name would not do: `TZ=JST-9` has none,
nor has a copied /etc/localtime, and DuckDB's rules for a name may be older than the machine's.
"""

from __future__ import annotations

import time
from typing import NamedTuple, Sequence

IN_HOST_ZONE = "in_host_zone"
_DAY = 24 * 3600
# From 1900 to 2100. Since 1940, no zone has changed its clocks twice within a step.
_PROBES = range(-25_567 * _DAY, 47_482 * _DAY, 6 * _DAY)


class Period(NamedTuple):
    """A stretch of time with one offset from UTC. It lasts until the next one starts."""

    start: int  # in seconds since 1970, by the clock on the wall just after the change
    offset: int


def local_periods() -> list[Period]:
    """Returns the zone's periods in order. The first also stands for all earlier times.

    A time that the clocks showed twice thus falls in the later period, and one that they skipped
    in the earlier, as in DuckDB.
    """
    time.tzset()
    periods = [Period(_PROBES.start, time.localtime(_PROBES.start).tm_gmtoff)]
    for after in _PROBES:
        offset = time.localtime(after).tm_gmtoff
        if offset != periods[-1].offset:
            before = after - _PROBES.step
            while after - before > 1:
                middle = (before + after) // 2
                if time.localtime(middle).tm_gmtoff == offset:
                    after = middle
                else:
                    before = middle
            periods.append(Period(after + offset, offset))
    return periods


def zone_macro() -> str:
    """Returns the SQL that defines IN_HOST_ZONE as this machine's zone."""
    instant = f"make_timestamptz(epoch_us(stamp) - {_offset(local_periods())})"
    return f"CREATE OR REPLACE MACRO {IN_HOST_ZONE}(stamp) AS {instant};\n"


def zone_for(sql: str) -> str:
    """Returns `zone_macro` if the SQL calls it. Other queries are spared the search for changes."""
    return zone_macro() if f"{IN_HOST_ZONE}(" in sql else ""


def _offset(periods: Sequence[Period]) -> str:
    """Returns a binary search for the offset at `stamp`, in microseconds."""
    if len(periods) == 1:
        return f"({periods[0].offset}000000)"
    half = len(periods) // 2
    earlier, later = periods[:half], periods[half:]
    is_earlier = f"epoch_us(stamp) < {later[0].start}000000"
    return f"CASE WHEN {is_earlier} THEN {_offset(earlier)} ELSE {_offset(later)} END"
