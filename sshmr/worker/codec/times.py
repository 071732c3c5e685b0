"""Dates and times as values: taken apart into strings and numbers, and built again."""

from __future__ import annotations

from typing import Any

from sshmr.worker.codec.tokens import type_name
from sshmr.worker.errors import Refusal


def take_apart(value: Any) -> tuple[Any, ...]:
    kind = type(value).__name__
    if kind == "date":
        return (kind, value.isoformat())
    clock, zone = value.replace(tzinfo=None).isoformat(), value.tzinfo
    if type_name(zone) == "zoneinfo.ZoneInfo" and zone.key:
        return (kind, clock, value.fold, None, zone.key)
    # A pytz zone keeps its offset through arithmetic, as a fixed one does.
    if zone and zone.utcoffset(None) is None and not type_name(zone).startswith("pytz."):
        raise Refusal(
            f"a {kind}'s time zone is a {type_name(zone)}, whose rules cannot reach a reducer",
            next="use zoneinfo.ZoneInfo, or yield value.astimezone(datetime.timezone.utc)",
        )
    return (kind, clock, value.fold, value.utcoffset(), value.tzname())


def build(parts: list[Any]) -> Any:
    from datetime import date, datetime, time

    if parts[0] == "date":
        return date.fromisoformat(parts[1])
    kind, clock, fold, offset, zone_name = parts
    naive = time.fromisoformat(clock) if kind == "time" else datetime.fromisoformat(clock)
    return naive.replace(tzinfo=_build_zone(offset, zone_name), fold=fold)


def _build_zone(offset: Any, name: str | None) -> Any:
    if offset is not None:
        from datetime import timezone

        zone = timezone(offset)
        return zone if name is None or name == zone.tzname(None) else timezone(offset, name)
    if name is None:
        return None
    try:
        from zoneinfo import ZoneInfo

        return ZoneInfo(name)
    except (ImportError, KeyError):
        raise Refusal(
            f"a value is in the time zone {name}, which this host does not know",
            next="install tzdata there, or yield value.astimezone(datetime.timezone.utc)",
        ) from None


def build_timedelta(parts: list[Any]) -> Any:
    from datetime import timedelta

    return timedelta(*parts)
