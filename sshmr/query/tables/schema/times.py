"""Time stamps in tables: their types, and the SQL that reads them."""

import re
from collections.abc import Collection

from sshmr.worker.logs import stamps
from sshmr.worker.logs.zone import in_host_zone
from sshmr.worker.sql.inference import Form
from sshmr.worker.sql.quoting import literal

INSTANTS = ("TIMESTAMPTZ", "TIMESTAMP WITH TIME ZONE")
# strptime reads these several times as fast as a pattern's groups are read.
_USUAL_CLOCKS = {
    "DATE": [""],
    "TIMESTAMP": [" %H:%M:%S", " %H:%M:%S,%f", " %H:%M", " %I:%M:%S %p", " %I:%M %p"],
    "TIMESTAMPTZ": [" %H:%M:%S %z", ":%H:%M:%S %z"],
}


def stamp_form(name: str, examples: Collection[str]) -> Form:
    """Returns the narrowest form for stamps of these shapes. As in DuckDB, nanoseconds are cut off.

    Its `format` is None where a cast reads them.
    """
    found = list(filter(None, map(stamps.matcher(name), examples)))
    clock, zone = any(m["hour"] for m in found), any(m["offset"] or m["zone"] for m in found)
    type_name = f"TIMESTAMP{'TZ' * zone}" if clock else "DATE"
    strict = f"(?:{stamps.strict_iso(clock, zone)}|-?infinity)"
    if all(re.fullmatch(strict, text.strip()) for text in examples):
        return Form(type_name, strict)
    return Form(type_name, f"(?:{stamps.pattern(name, clock, zone)}|-?infinity)", name)


def read_stamp(text: str, form: Form) -> str:
    """Returns the value of a text that matches the form's pattern. It is NULL for no real day."""
    groups = ", ".join(map(literal, re.findall(r"\?P<(\w+)>", form.pattern)))
    found = f"regexp_extract({text}, {literal(f'^ *{form.pattern} *$')}, [{groups}])"
    local = _as_iso(str(form.format), has_clock=form.type != "DATE")
    value = f"TRY_CAST({local} AS {form.type.replace('TZ', '')})"
    if "TZ" in form.type:
        offset = f"coalesce(nullif(s.offset, ''), MAP {stamps.ZONES}[s.zone])"
        zoned = f"TRY_CAST({local} || {offset} AS {form.type})"
        value = f"coalesce({zoned}, {as_instant(value)})"
    infinite = f"CASE WHEN {text} IN {stamps.INFINITE} THEN {text}::{form.type} END"
    value = f"coalesce(list_transform([{found}], lambda s: {value})[1], {infinite})"
    if re.fullmatch(r"(%[bdmyY]\W*){3}", str(form.format)):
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


def as_instant(stamp: str) -> str:
    """Returns the TIMESTAMP `stamp` of the file's host as a TIMESTAMPTZ."""
    return f"list_transform([{stamp}], lambda t: {in_host_zone('t')})[1]"  # computes it only once
