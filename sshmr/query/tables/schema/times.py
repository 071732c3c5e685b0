"""The type of a column of time stamps, and the SQL that reads them."""

from __future__ import annotations

import re
from collections.abc import Collection

from sshmr.query.tables.zones import in_host_zone
from sshmr.worker.logs import stamps
from sshmr.worker.sql.inference import Form
from sshmr.worker.sql.quoting import literal

# strptime reads these several times as fast as a pattern's groups are read.
_USUAL_CLOCKS = {
    "DATE": [""],
    "TIMESTAMP": [" %H:%M:%S", " %H:%M:%S,%f", " %H:%M", " %I:%M:%S %p", " %I:%M %p"],
    "TIMESTAMPTZ": [" %H:%M:%S %z", ":%H:%M:%S %z"],
}


def stamp_form(name: str, traits: Collection[str]) -> Form | None:
    """Returns the narrowest form that holds stamps with these traits, if any type holds them.

    Its `format` is None where a cast reads them.
    """
    clock, zone, is_fine = "clock" in traits, "zone" in traits, "nanoseconds" in traits
    if is_fine and "far" in traits:
        return None
    type_name = f"TIMESTAMP{'TZ' * zone}{'_NS' * is_fine}" if clock else "DATE"
    places = 9 if is_fine else 6
    if "not strict" in traits or (zone and "no zone" in traits):
        return Form(type_name, stamps.pattern(name, clock, places, zone), name)
    return Form(type_name, stamps.strict_iso(clock, places, zone))


def read_stamp(text: str, form: Form) -> str:
    """Returns the value of a text that matches the form's pattern. It is NULL for no real day."""
    groups = ", ".join(map(literal, re.findall(r"\?P<(\w+)>", form.pattern)))
    found = f"regexp_extract({text}, {literal(f'^ *{form.pattern} *$')}, [{groups}])"
    local = _as_iso(str(form.format), has_clock=form.type != "DATE")
    value = f"TRY_CAST({local} AS {form.type.replace('TZ', '')})"
    if "TZ" in form.type:
        offset = f"coalesce(nullif(s.offset, ''), MAP {stamps.ZONES}[s.zone])"
        zoned = f"TRY_CAST({local} || {offset} AS {form.type})"
        value = f"coalesce({zoned}, {as_instant(value, form.type)})"
    value = _with("s", found, value)
    if form.type in _USUAL_CLOCKS and re.fullmatch(r"(%[bdmyY]\W*){3}", str(form.format)):
        formats = [f"{form.format}{clock}" for clock in _USUAL_CLOCKS[form.type]]
        return f"coalesce(try_strptime({text}, {formats})::{form.type}, {value})"
    return value


def _as_iso(name: str, has_clock: bool) -> str:
    """Returns the groups `s` as an ISO stamp without a zone. Each step costs DuckDB memory."""
    year, month, clock = "s.year", "s.month", ""
    if "%y" in name:
        year = f"CASE WHEN s.year >= '{stamps.FIRST_SHORT_YEAR}' THEN '19' ELSE '20' END, s.year"
    if "%b" in name:
        month = f"list_position({list(stamps.MONTHS)}, lower(left(s.month, 3)))"
    if has_clock:
        afternoon = "s.hour::INTEGER % 12 + 12 * (lower(s.half) = 'pm')::INTEGER"
        hour = f"CASE s.half WHEN '' THEN lpad(s.hour, 2, '0') ELSE ({afternoon})::VARCHAR END"
        rest = "lpad(s.minute, 2, '0'), ':', lpad(s.second, 2, '0'), '.', s.fraction, '0'"
        clock = f", ' ', {hour}, ':', {rest}"
    return f"concat({year}, '-', {month}, '-', s.day{clock})"


def as_instant(stamp: str, type_name: str) -> str:
    """Returns the time `stamp` of the file's host as a TIMESTAMPTZ or a TIMESTAMPTZ_NS."""
    instant = in_host_zone("t")
    if type_name.endswith("_NS"):
        shift = f"1000 * (epoch_us({instant}) - epoch_us(t))"
        instant = f"timezone('UTC', make_timestamp_ns(epoch_ns(t) + {shift}))"
    return _with("t", stamp, instant)


def _with(variable: str, value: str, body: str) -> str:
    """Returns `body`, with the value computed only once."""
    return f"list_transform([{value}], lambda {variable}: {body})[1]"
