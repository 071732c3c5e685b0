"""Infers a column's type from its texts, without ever choosing one that would change a value.

A `Profile` sums up the values seen so far. Profiles from different files and hosts merge into the
profile of all their values. The maps hold every value to the same patterns.

A profile also has examples of words and of amounts, which are numbers, durations, sizes and times.
They tell how the values are written, and whether a column only looks like text, as 9, 100 and N/A
do. That does not depend on how the values were spread over files.
"""

from __future__ import annotations

import re
from datetime import datetime
from decimal import Decimal
from itertools import chain, filterfalse, islice
from typing import Any, Callable, Collection, Iterable, Mapping, NamedTuple, TypedDict, TypeVar

from sshmr.worker.logs import stamps

T = TypeVar("T")

MOST_FIELDS = 200  # objects with more keys than this are maps, not records
MOST_WORDS = 9  # with more different words than this, a column is text whatever else it has

_GAP = r"(?i:n/?a|null|none|-*|\?|#[a-z/0]+[!?]?)"
# With more points than this and no comma, it would be an address such as 192.168.100.101.
_GROUPED = r"\d+(?:[,' \xa0]\d{3})*(?:[.,]\d*)?|\d+(?:\.\d{3}){1,2}|\d+(?:\.\d{3})+,\d*"
_NUMBER = rf"(?:{_GROUPED}|\.\d+)(?:[eE][-+]\d+)?"
_SIZE = "[KMGTP](?:i?B|i|b|bit|bps)?|B"
_TIME = "[nuµμm]?s|[mhd]|min|sec|(?:second|minute|hour|day)s?"
# After a space, any word in lower case is a unit. Without one, 2xx and 9ab are codes.
_UNIT = f"(?: ?(?:{_SIZE}|°[CF])| [a-zµμ]+B?|{_TIME}|k(?:i?B|b|bps)?|bytes)(?:/[a-z]+)?"
_SIGN = "(?:[A-Z]{3} )?[-+(<>~\N{MINUS SIGN}]?[$€£¥₹]? ?"
_SUFFIX = f" ?[-%$€£)]| [A-Z]{{3}}|(?:{_UNIT} ?{_NUMBER})*{_UNIT}"
_SPAN = r"(?:-?\d+ [a-z]+,? )*-?(?:\d+[-.])?\d+(?::[0-5]\d)+(?:\.\d+)?|-?P(?:T?[\d.]+[YMWDHS])+"
_PERIOD = r"(?:\d\d?|Q\d)[-/ ](?:19|20)\d\d"
AMOUNT = f" *(?:{_SIGN}{_NUMBER}(?:{_SUFFIX})?|{_SPAN}|{_PERIOD}|{stamps.TIME_LIKE}) *"
_ZEROS = str.maketrans("123456789", "000000000")
_LONGEST = 80  # of an amount


class Spelling(TypedDict):
    """How a table writes its values."""

    nulls: list[str]
    decimal_separator: str
    thousands: str
    date_format: str | None
    timestamp_format: str | None


class Profile(TypedDict):
    """What is known of the values of a column, or of a field inside it."""

    kinds: list[str]  # of JSON values: "text", "number", "boolean", "object" and "list"
    fits: list[str] | None  # the forms and stamp formats that hold every value; None: no value yet
    amounts: list[str]  # MOST_WORDS of them, and of each shape one with and one without a last 0
    words: list[str]  # up to one more than MOST_WORDS
    gaps: list[str]  # one text that stands for no value, such as N/A, if there is any
    fields: dict[str, Profile]  # a list's items are under ""


class Form(NamedTuple):
    """One way to write the values of one type. Python and RE2 read each pattern alike."""

    type: str
    pattern: str
    format: str | None = None  # for strptime
    holds: Callable[[str], object] | None = None  # a further test, which may raise ValueError


def _is_exact_double(text: str) -> bool:
    """Whether the nearest double prints as the same number. Measurements have an exponent."""
    text, value = text.strip(), float(text)
    if len(text) <= 15 or "e" in text.lower():
        return abs(value) != float("inf") or "n" in text.lower()
    printed = (repr(value), f"{value:.15e}", f"{value:.16e}")
    return Decimal(text) in map(Decimal, printed) and abs(value) < 2**53


_WHOLE = r"-?(?:0|[1-9]\d*)"  # 007 and +4930 are codes
_FIXED = r"(?:-?(?:0|[1-9]\d*)(?:\.\d*)?|[-+]?\.\d+|\+(?:0|[1-9]\d*)\.\d*)"
_EXPONENT = r"(?:[eE][-+]\d+|e\d+)"
_FLOAT = rf"{_FIXED}{_EXPONENT}?|{_WHOLE}\.\d+E\d+|[-+]?(?i:nan|inf|infinity)"  # 0E8 is a code

# The first that fits is chosen.
FORMS = {
    "boolean": Form("BOOLEAN", "(?i:true|false)"),
    "flag": Form("BOOLEAN", "(?i:t|f|true|false)"),  # as Postgres and R write a CSV
    "bigint": Form("BIGINT", _WHOLE, None, lambda text: -(2**63) <= int(text) < 2**63),
    "hugeint": Form("HUGEINT", r"-?(?:0|[1-9]\d{0,37})"),
    "double": Form("DOUBLE", _FLOAT, None, _is_exact_double),
    "decimal": Form("DECIMAL", _FIXED),
    "time": Form("TIME", r"(?:[01]?\d|2[0-3]):(?:[0-5]\d|[0-5]?\d:[0-5]?\d(?:\.\d+)?)|24:00:00"),
}
NUMBERS = ("bigint", "hugeint", "double", "decimal")
_KINDS = {str: "text", bool: "boolean", dict: "object", list: "list"}  # the others are numbers


def forms_for(spelling: Spelling) -> dict[str, Form]:
    """Returns the forms in the order of choice, which starts with the query's own formats."""
    given = {"TIMESTAMP": spelling["timestamp_format"], "DATE": spelling["date_format"]}
    return {**{f"given {k}": given_form(k, v) for k, v in given.items() if v}, **FORMS}


def given_form(type_name: str, written: str) -> Form:
    python = written.replace("%-", "%").replace("%g", "%f").replace("%n", "%f")
    zoned = "TIMESTAMPTZ" if "%z" in written.lower() else type_name
    return Form(zoned, ".*", written, lambda text: datetime.strptime(text.strip(), python))


def grouped(spelling: Spelling) -> str:
    """Returns the pattern of numbers with separators of thousands, unlike 10.0.0.1 or 3,4,5."""
    mark, point = re.escape(spelling["thousands"]), re.escape(spelling["decimal_separator"])
    return rf" *[-+]?[1-9](?:\d{{0,2}}|\d?(?:,\d\d)+)(?:{mark}\d{{3}})+(?:{point}\d*)? *"


def plain_numbers(texts: Collection[str], spelling: Spelling) -> Collection[str]:
    """Returns the texts without separators of thousands, and with a point before the fraction."""
    thousands, point = spelling["thousands"], spelling["decimal_separator"]
    if thousands:
        is_grouped = re.compile(grouped(spelling), re.ASCII).fullmatch
        texts = [text.replace(thousands, "") if is_grouped(text) else text for text in texts]
    return texts if point == "." else [text.replace(".", "?").replace(point, ".") for text in texts]


def merged(profiles: Collection[Profile] = ()) -> Profile:
    """Returns the profile of all their values together. Of none, it is that of no value."""
    kinds = list(dict.fromkeys(kind for profile in profiles for kind in profile["kinds"]))
    known = [profile["fits"] for profile in profiles if profile["fits"] is not None]
    fits = [name for name in known[0] if all(name in some for some in known)] if known else None
    fields = merged_fields(profile["fields"] for profile in profiles)
    whole = Profile(kinds=kinds, fits=fits, amounts=[], words=[], gaps=[], fields=fields)
    for profile in profiles:
        _add_examples(whole, profile["amounts"], profile["words"], profile["gaps"])
    return whole


def merged_fields(parts: Iterable[Mapping[str, Profile]]) -> dict[str, Profile]:
    found = by_key(entry for fields in parts for entry in fields.items())
    return {key: merged(profiles) for key, profiles in found.items()}


def by_key(pairs: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    """Returns the values of each key, in the order in which the keys first appear."""
    values: dict[str, list[T]] = {}
    for key, value in pairs:
        values.setdefault(key, []).append(value)
    return values


def add_texts(profile: Profile, texts: Iterable[str], spelling: Spelling) -> None:
    """Adds cells of a CSV or a log, which may stand for a value of any type."""
    if profile["fits"] != [] or len(profile["words"]) <= MOST_WORDS:
        _narrow(profile, set(texts).difference(spelling["nulls"]), spelling)


def add_json(profile: Profile, values: Iterable[Any], spelling: Spelling) -> None:
    """Adds what `json.loads` gave. The values of keys past MOST_FIELDS all share one profile."""
    fields = profile["fields"]
    kinded = ((_KINDS.get(type(value), "number"), value) for value in values if value is not None)
    for kind, some in by_key(kinded).items():
        if kind not in profile["kinds"]:
            profile["kinds"].append(kind)
        if kind == "text":  # "1" is not 1
            _narrow(profile, set(some), spelling, "boolean", "flag", *NUMBERS)
        elif kind == "number":
            _narrow(profile, set(map(repr, some)), spelling, "given DATE", "given TIMESTAMP")
        elif kind == "list":
            add_json(fields.setdefault("", merged()), chain.from_iterable(some), spelling)
        elif kind == "object":
            rest = []
            for key, items in by_key(chain.from_iterable(map(dict.items, some))).items():
                if key in fields or len(fields) <= MOST_FIELDS:
                    add_json(fields.setdefault(key, merged()), items, spelling)
                else:
                    rest += items
            if rest:
                add_json(next(iter(fields.values())), rest, spelling)


def _narrow(profile: Profile, texts: set[str], spelling: Spelling, *ruled_out: str) -> None:
    """Drops the forms and formats that one of the texts does not fit, and keeps examples."""
    if not texts:
        return
    forms, numbers, fits = forms_for(spelling), plain_numbers(texts, spelling), profile["fits"]
    if fits is None:
        fits = [*forms, *stamps.formats_of(next(iter(texts)))]
    left = (name for name in fits if name not in ruled_out)
    fits = [name for name in left if _all_fit(name, forms, numbers if name in NUMBERS else texts)]
    profile["fits"] = fits
    if fits and "flag" not in fits:
        _add_examples(profile, texts, (), ())
    elif len(profile["words"]) <= MOST_WORDS:
        is_gap, is_amount = (re.compile(pattern, re.ASCII).fullmatch for pattern in (_GAP, AMOUNT))
        others = (text for text in texts if len(text) > _LONGEST or not is_amount(text))
        words = list(islice(filterfalse(is_gap, others), MOST_WORDS + 1))
        rest = texts.difference(words) if len(words) <= MOST_WORDS else ()  # or they do not matter
        _add_examples(profile, filterfalse(is_gap, rest), words, filter(is_gap, rest))


def _add_examples(
    profile: Profile, amounts: Iterable[str], words: Iterable[str], gaps: Iterable[str]
) -> None:
    """Adds those that tell something new."""
    amounts = sorted({*profile["amounts"], *amounts})
    shapes = shape(re.sub("0(?= *\n)", "z", "\n".join([*amounts, ""]))).split("\n")
    profile["amounts"] = sorted({*amounts[:MOST_WORDS], *dict(zip(shapes, amounts)).values()})
    profile["words"] = sorted({*profile["words"], *words})[: MOST_WORDS + 1]
    profile["gaps"] = sorted({*profile["gaps"], *gaps})[:1]


def shape(text: str) -> str:
    """Returns the text with 0 for each digit."""
    return text.translate(_ZEROS)


def _all_fit(name: str, forms: Mapping[str, Form], texts: Collection[str]) -> bool:
    """Whether the form or the stamp format of that name holds every text."""
    texts = texts if name in FORMS else [text for text in texts if text not in stamps.INFINITE]
    try:
        if form := forms.get(name):
            matches = re.compile(f" *(?:{form.pattern}) *", re.ASCII).fullmatch
            return all(map(matches, texts)) and (not form.holds or all(map(form.holds, texts)))
        days = {m and m.group("year", "month", "day") for m in map(stamps.matcher(name), texts)}
        return all(day and stamps.date_of(*day) for day in days)
    except ValueError:
        return False
