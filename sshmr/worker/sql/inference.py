"""Infers a column's type from its texts, without ever choosing one that would change a value.

A `Profile` sums up the values seen so far. Profiles from different files and hosts merge into the
profile of all their values. The maps hold every value to the same patterns.
"""

from __future__ import annotations

import re
from datetime import datetime
from decimal import Decimal
from typing import Any, Callable, Collection, Iterable, NamedTuple, TypedDict

from sshmr.worker.logs import stamps
from sshmr.worker.sql import lookalikes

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
    fits: list[str] | None  # the forms and stamp formats that hold every value; None: no value yet
    traits: list[str]  # what some of the values have, as `_number_traits` and `_stamp_traits` say
    scale: int  # the most digits after a number's point
    digits: int  # and before it
    examples: lookalikes.Examples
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
    return stamps.date_of(*text.strip().split("-"))


def _written(type_name: str, pattern: str, date_format: str) -> Form:
    python = date_format.replace("%-", "%").replace("%g", "%f").replace("%n", "%f")
    return Form(
        type_name, pattern, date_format, lambda text: datetime.strptime(text.strip(), python)
    )


_WHOLE = r"-?(?:0|[1-9]\d*)"  # 007 and +4930 are codes
_FIXED = r"(?:-?(?:0|[1-9]\d*)(?:\.\d*)?|[-+]?\.\d+|\+(?:0|[1-9]\d*)\.\d*)"
_EXPONENT = r"(?:[eE][-+]\d+|e\d+)"
_FLOAT = rf"{_FIXED}{_EXPONENT}?|{_WHOLE}\.\d+E\d+|[-+]?(?i:nan|inf|infinity)"  # 0E8 is a code
# In a log, the version 3.10 is not 3.1, and 1234e56 is a commit.
PADDED, BARE_EXPONENT = r"\.\d+0\b", r"(?:^|[ -])\d+e\d"

# The first that fits is chosen.
FORMS = {
    "boolean": Form("BOOLEAN", "(?i:true|false)"),
    "bigint": Form("BIGINT", _WHOLE, None, lambda text: -(2**63) <= int(text) < 2**63),
    "hugeint": Form("HUGEINT", r"-?(?:0|[1-9]\d{0,37})"),
    "double": Form("DOUBLE", _FLOAT, None, _is_exact_double),
    "decimal": Form("DECIMAL", _FIXED),
    "date": Form("DATE", stamps.strict_iso(clock=False), None, _is_date),
    "time": Form("TIME", r"(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d{1,6})?)?"),
}
NUMBERS = ("bigint", "hugeint", "double", "decimal")


def forms_for(spelling: Spelling) -> dict[str, Form]:
    """Returns the forms in the order of choice, which starts with the query's own formats."""
    forms = dict(FORMS)
    for type_name, given in (
        ("DATE", spelling["date_format"]),
        ("TIMESTAMP", spelling["timestamp_format"]),
    ):
        if given:
            zoned = "TIMESTAMPTZ" if "%z" in given.lower() else type_name
            forms = {f"given {type_name}": _written(zoned, ".*", given), **forms}
    return forms


def new_profile() -> Profile:
    examples = lookalikes.Examples(amounts=[], words=[], gap=None)
    return Profile(kinds=[], fits=None, traits=[], scale=0, digits=0, examples=examples, fields={})


class Profiler:
    """Adds values to profiles."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling, self._forms = spelling, forms_for(spelling)

    def texts(self, profile: Profile, values: Iterable[str]) -> None:
        if profile["fits"] != [] or len(profile["examples"]["words"]) <= lookalikes.MOST_WORDS:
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
        if not values:
            return
        numbers = self._as_plain_numbers(values)
        earlier = profile["fits"]
        fits = [
            name
            for name in (allowed if earlier is None else earlier)
            if name in allowed
            and _all_fit(self._forms[name], numbers if name in NUMBERS else values)
        ]
        if "decimal" in fits:
            parts = [text.strip(" +-").partition(".") for text in numbers]
            profile["digits"] = max(profile["digits"], *(len(whole) for whole, _, _ in parts))
            profile["scale"] = max(profile["scale"], *(len(fraction) for _, _, fraction in parts))
        traits = _number_traits(numbers) if {"double", "decimal"}.intersection(fits) else set()
        for name in stamps.formats_of(next(iter(values))) if earlier is None else earlier:
            if name in stamps.FORMATS and (found := _stamp_traits(name, values)):
                fits.append(name)
                traits |= found
        profile["fits"], profile["traits"] = fits, sorted(traits.union(profile["traits"]))
        is_amount = fits and "boolean" not in fits
        (lookalikes.add_amounts if is_amount else lookalikes.add_texts)(profile["examples"], values)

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
_NOT_IN_QUOTES = ("boolean", *NUMBERS)


def _all_fit(form: Form, values: Collection[str]) -> bool:
    if not all(map(re.compile(f" *(?:{form.pattern}) *", re.ASCII).fullmatch, values)):
        return False
    try:
        return form.holds is None or all(map(form.holds, values))
    except ValueError:
        return False


def _number_traits(numbers: Collection[str]) -> set[str]:
    """Returns how many places the numbers have, and PADDED or BARE_EXPONENT if any matches."""
    text = " ".join(numbers)
    traits = {f"places {count}" for count in set(map(len, re.findall(r"\.(\d+)", text)))}
    return traits | {trait for trait in (PADDED, BARE_EXPONENT) if re.search(trait, text)}


def _stamp_traits(name: str, values: Collection[str]) -> set[str]:
    """Returns what decides the type of stamps in this format, or nothing if any does not fit."""
    match = stamps.matcher(name)
    if not match(next(iter(values))) or not all(found := list(map(match, values))):
        return set()
    try:
        days = [
            stamps.date_of(*day) for day in {m.group("year", "month", "day") for m in found if m}
        ]
    except ValueError:
        return set()
    traits = set() if all(1677 < day.year < 2262 for day in days) else {"far"}
    # Stamps that differ only in their digits have the same traits.
    shapes = lookalikes.shape("\n".join(values)).split("\n")
    for one in filter(None, dict(zip(shapes, found)).values()):
        is_zoned = bool(one["offset"] or one["zone"])
        has = {
            "zone" if is_zoned else "no zone": True,
            "clock": one["hour"],
            "nanoseconds": len(one["fraction"] or "") > 6,
            "not strict": not re.fullmatch(stamps.strict_iso(zone=is_zoned), one[0].strip()),
        }
        traits.update(filter(has.get, has))
    return traits


def merge(into: Profile, other: Profile) -> None:
    into["kinds"] += [kind for kind in other["kinds"] if kind not in into["kinds"]]
    if into["fits"] is None:
        into["fits"] = other["fits"]
    elif other["fits"] is not None:
        into["fits"] = [name for name in into["fits"] if name in other["fits"]]
    into["scale"] = max(into["scale"], other["scale"])
    into["digits"] = max(into["digits"], other["digits"])
    into["traits"] = sorted({*into["traits"], *other["traits"]})
    lookalikes.merge_examples(into["examples"], other["examples"])
    for key, field in other["fields"].items():
        merge(into["fields"].setdefault(key, new_profile()), field)
