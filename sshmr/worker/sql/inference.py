"""Infers a column's type from its texts, without ever choosing one that would change a value.

A `Profile` sums up the values seen so far. Profiles from different files and hosts merge into the
profile of all their values. The maps hold every value to the same patterns.
"""

from __future__ import annotations

import re
from datetime import datetime
from decimal import Decimal
from typing import Any, Callable, Collection, Iterable, NamedTuple, TypedDict

MOST_FIELDS = 200  # objects with more keys than this are maps, not records


class Spelling(TypedDict):
    """How a table writes its values."""

    nulls: list[str]
    decimal_separator: str
    thousands: str
    date_format: str | None
    timestamp_format: str | None


class Profile(TypedDict):
    kinds: list[str]  # of JSON values: "text", "number", "boolean", "object" and "list"
    fits: list[str] | None  # the forms that hold every value; None until there is one
    scale: int  # the most digits after a number's point
    digits: int  # and before it
    oddity: str | None  # a value that is no number, among numbers or not
    fields: dict[str, Profile]  # a list's items are under ""


class Form(NamedTuple):
    """One way to write the values of one type. Python and RE2 read each pattern alike."""

    type: str
    pattern: str
    format: str | None = None  # for strptime
    holds: Callable[[str], object] | None = None  # a further test, which may raise ValueError


def _is_exact_double(text: str) -> bool:
    """Whether the nearest double prints as the same number. Measurements have an exponent."""
    text = text.strip()
    if len(text) <= 15 or "e" in text.lower():
        return abs(float(text)) != float("inf") or "n" in text.lower()
    value = float(text)
    return Decimal(text) in map(Decimal, (repr(value), f"{value:.15e}", f"{value:.16e}")) and (
        abs(value) < 2**53
    )


def _is_date(text: str) -> object:
    text = text.strip()
    return datetime(int(text[:4]), int(text[5:7]), int(text[8:10]))


def _written(type_name: str, pattern: str, date_format: str) -> Form:
    python = date_format.replace("%-", "%").replace("%g", "%f").replace("%n", "%f")
    return Form(
        type_name, pattern, date_format, lambda text: datetime.strptime(text.strip(), python)
    )


_WHOLE = r"-?(?:0|[1-9]\d*)"  # 007 and +4930 are codes
_FIXED = r"(?:-?(?:0|[1-9]\d*)(?:\.\d*)?|[-+]?\.\d+|\+(?:0|[1-9]\d*)\.\d*)"
_EXPONENT = r"(?:[eE][-+]\d+|e\d+)"
_FLOAT = rf"{_FIXED}{_EXPONENT}?|{_WHOLE}\.\d+E\d+|[-+]?(?i:nan|inf|infinity)"  # 0E8 is a code
_DATE = r"\d{4}-\d\d-\d\d"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d{1,%d})?)?"
_ZONE = r"(?:Z| UTC| ?[-+](?:[01]\d)(?::?[0-5]\d)?)"
_SECONDS = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,%d})?"

# The first that fits is chosen.
FORMS = {
    "boolean": Form("BOOLEAN", "(?i:true|false)"),
    "bigint": Form("BIGINT", _WHOLE, None, lambda text: -(2**63) <= int(text) < 2**63),
    "hugeint": Form("HUGEINT", r"-?(?:0|[1-9]\d{0,37})"),
    "double": Form("DOUBLE", _FLOAT, None, _is_exact_double),
    "decimal": Form("DECIMAL", _FIXED),
    "date": Form("DATE", _DATE, None, _is_date),
    "time": Form("TIME", _CLOCK % 6),
    "timestamp": Form("TIMESTAMP", f"{_DATE}(?:[ T]{_CLOCK % 6})?", None, _is_date),
    "timestamp_ns": Form("TIMESTAMP_NS", f"{_DATE}(?:[ T]{_CLOCK % 9})?", None, _is_date),
    "timestamptz": Form("TIMESTAMPTZ", f"{_DATE}[ T]{_SECONDS % 6}{_ZONE}", None, _is_date),
    "timestamptz_ns": Form("TIMESTAMPTZ_NS", f"{_DATE}[ T]{_SECONDS % 9}{_ZONE}", None, _is_date),
}
NUMBERS = ("bigint", "hugeint", "double", "decimal")
for _mark in "/.-":
    _days = {
        _mark.join(["%d", "%m", "%Y"]): rf"\d\d?\{_mark}\d\d?\{_mark}\d{{4}}",
        _mark.join(["%m", "%d", "%Y"]): rf"\d\d?\{_mark}\d\d?\{_mark}\d{{4}}",
        _mark.join(["%Y", "%m", "%d"]): rf"\d{{4}}\{_mark}\d\d?\{_mark}\d\d?",
    }
    _times = {
        "": "",
        " %H:%M": r" \d\d?:\d\d",
        " %H:%M:%S": r" \d\d?:\d\d:\d\d",
        " %I:%M %p": r" \d\d?:\d\d [AP]M",
        " %I:%M:%S %p": r" \d\d?:\d\d:\d\d [AP]M",
    }
    for _day, _day_pattern in _days.items():
        for _time, _time_pattern in _times.items():
            _type = "TIMESTAMP" if _time else "DATE"
            FORMS[_day + _time] = _written(_type, _day_pattern + _time_pattern, _day + _time)


_MISSING = r"(?i:n/?a|null|none|-+|\?|#[a-z/0]+[!?]?)"
_GROUPED = r"(?:0|[1-9]\d*|[1-9]\d{0,2}(?:(?:,\d{3})+|(?:\.\d{3})+,\d+|(?:[' \xa0]\d{3})+))"
_ADORNED = rf"[-+(\u2212]?[$€£]? ?{_GROUPED}(?:[.,]\d+)? ?[-%$€£)]?".replace(r"\u2212", "\u2212")
FORMS["missing"] = Form("VARCHAR", _MISSING)
# Numbers as people write them. They stay text, but must not be sorted as text unnoticed.
FORMS["adorned"] = Form("VARCHAR", f"{_MISSING}|{_ADORNED}")


def forms_for(spelling: Spelling) -> dict[str, Form]:
    """A format that the query gives takes the place of the guesses for its type."""
    forms = dict(FORMS)
    for type_name, given in (
        ("DATE", spelling["date_format"]),
        ("TIMESTAMP", spelling["timestamp_format"]),
    ):
        if given:
            forms = {n: f for n, f in forms.items() if not (f.format and f.type == type_name)}
            zoned = "TIMESTAMPTZ" if "%z" in given.lower() else type_name
            forms = {f"given {type_name}": _written(zoned, ".*", given), **forms}
    return forms


def new_profile() -> Profile:
    return Profile(kinds=[], fits=None, scale=0, digits=0, oddity=None, fields={})


class Profiler:
    """Adds values to profiles."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling, self._forms = spelling, forms_for(spelling)

    def texts(self, profile: Profile, values: Iterable[str]) -> None:
        if profile["fits"] != []:
            self._narrow(profile, set(values).difference(self._spelling["nulls"]), self._forms)

    def json_values(self, profile: Profile, values: Iterable[Any]) -> None:
        by_type: dict[type, list[Any]] = {}
        for value in values:
            by_type.setdefault(type(value), []).append(value)
        for value_type, some in by_type.items():
            if value_type in _KINDS and _KINDS[value_type] not in profile["kinds"]:
                profile["kinds"].append(_KINDS[value_type])
            if value_type is str:  # "1" is not 1
                self._narrow(
                    profile, set(some), [n for n in self._forms if n not in _NOT_IN_QUOTES]
                )
            elif value_type in (int, float):
                self._narrow(profile, set(map(repr, some)), NUMBERS)
            elif value_type is list:
                items = profile["fields"].setdefault("", new_profile())
                self.json_values(items, (item for value in some for item in value))
            elif value_type is dict:
                self.objects(profile, some, None, MOST_FIELDS)

    def objects(
        self, profile: Profile, objects: list[Any], wanted: Collection[str] | None, most: int
    ) -> None:
        """Of a key that is not `wanted`, only the name is kept."""
        columns: dict[str, list[Any]] = {}
        for one in objects:
            for key, value in one.items():
                columns.setdefault(key, []).append(value)
        for key, values in columns.items():
            if key in profile["fields"] or len(profile["fields"]) <= most:
                field = profile["fields"].setdefault(key, new_profile())
                if wanted is None or key.lower() in wanted:
                    self.json_values(field, values)

    def _narrow(self, profile: Profile, values: set[str], allowed: Collection[str]) -> None:
        if not values or profile["fits"] == []:
            return
        numbers = self._as_plain_numbers(values)
        fits = [
            name
            for name in (allowed if profile["fits"] is None else profile["fits"])
            if name in allowed
            and _all_fit(self._forms[name], numbers if name in NUMBERS else values)
        ]
        if "decimal" in fits:
            parts = [text.strip(" +-").partition(".") for text in numbers]
            profile["digits"] = max(profile["digits"], *(len(whole) for whole, _, _ in parts))
            profile["scale"] = max(profile["scale"], *(len(fraction) for _, _, fraction in parts))
        if not profile["oddity"] and set(fits) <= {"missing", "adorned"}:
            odd = (
                v
                for v in sorted(values)
                if not _all_fit(FORMS["double"], self._as_plain_numbers({v}))
            )
            profile["oddity"] = next(odd, min(values))[:40]
        profile["fits"] = fits

    def _as_plain_numbers(self, values: set[str]) -> set[str]:
        thousands, point = self._spelling["thousands"], self._spelling["decimal_separator"]
        if thousands:
            values = {value.replace(thousands, "") for value in values}
        if point != ".":
            values = {value.replace(".", "?").replace(point, ".") for value in values}
        return values


_KINDS = {
    str: "text",
    int: "number",
    float: "number",
    bool: "boolean",
    dict: "object",
    list: "list",
}
_NOT_IN_QUOTES = ("boolean", "missing", "adorned", *NUMBERS)


def _all_fit(form: Form, values: Collection[str]) -> bool:
    if not _may_match(form, next(iter(values))):
        return False
    if not all(map(re.compile(f" *(?:{form.pattern}) *", re.ASCII).fullmatch, values)):
        return False
    try:
        return form.holds is None or all(map(form.holds, values))
    except ValueError:
        return False


def _may_match(form: Form, value: str) -> bool:
    """Spares compiling the patterns of dozens of date formats for every column."""
    if form.format is None or form.pattern == ".*":
        return True
    return value.count(form.format[2]) == 2 and value.count(":") == form.format.count(":")


def merge(into: Profile, other: Profile) -> None:
    into["kinds"] += [kind for kind in other["kinds"] if kind not in into["kinds"]]
    if into["fits"] is None:
        into["fits"] = other["fits"]
    elif other["fits"] is not None:
        into["fits"] = [name for name in into["fits"] if name in other["fits"]]
    into["scale"] = max(into["scale"], other["scale"])
    into["digits"] = max(into["digits"], other["digits"])
    into["oddity"] = into["oddity"] or other["oddity"]
    for key, field in other["fields"].items():
        merge(into["fields"].setdefault(key, new_profile()), field)
