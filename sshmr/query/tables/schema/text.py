"""Judges which uses of a column that stays text would give a wrong answer, and says what to do."""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import Flag, auto
from typing import NamedTuple

from sshmr.worker.logs.stamps import DATE_LIKE, SHORT_DATE, TIME_LIKE
from sshmr.worker.sql.inference import AMOUNT, MOST_WORDS, Profile, shape
from sshmr.worker.sql.quoting import literal

# A column's name and then those of struct fields, with these for a list's items and a map's values.
FieldPath = tuple[str, ...]
ITEMS, VALUES = "[]", "{}"

_IN_ORDER = re.compile(r"[$€£]?0[0,]*(\.0+)?[^0]*")  # amounts of one such shape sort as texts do
_WHOLE = r" *[-+]?\d+ *"


class Use(Flag):
    """What a query may do with text that is right only for some texts."""

    NONE = 0
    ORDER = auto()  # 9 is greater than 100
    CONVERSION = auto()  # that the query does not ask for: v = 0 rounds 0.4
    DATE = auto()  # a cast puts 13/01/26 in the year 13
    EQUALITY = auto()  # 2026-01-13 is not 01/13/2026


class Doubt(NamedTuple):
    """What the compiler must know of values that stay text, or JSON."""

    why: str  # they do, with advice
    unsafe: Use = Use.NONE
    is_unproven: bool = False  # a value past the sample could make a further use unsafe
    is_json: bool = False


def names_in(path: FieldPath) -> list[str]:
    return [step for step in path if step not in (ITEMS, VALUES)]


def doubt_about(profile: Profile, formats: Sequence[str], is_json: bool) -> Doubt:
    """Judges a column by its examples. `formats` are the stamp formats that fit all its values."""
    why, amounts = _why_text(profile, formats, is_json), profile["amounts"]
    if len(profile["words"]) > MOST_WORDS:
        return Doubt(why)
    dates = [text.strip() for text in amounts if re.search(DATE_LIKE, text)]
    # Days such as 13/01/2026 and 01/13/2026 are spelt alike, but share no format.
    spellings = {re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", text))[:5] for text in dates}
    is_unread = not (formats or profile["words"] or profile["gaps"])
    hazards = {
        Use.ORDER: _sorts_wrongly(profile),
        Use.CONVERSION: not all(re.fullmatch(_WHOLE, text) for text in amounts),
        Use.DATE: not all(re.match(r"\d{4}[-/]\d", text) for text in dates),
        Use.EQUALITY: len(spellings) > 1
        or (is_unread and any(re.fullmatch(SHORT_DATE, text) for text in dates)),
    }
    unsafe = Use(sum(use.value for use, applies in hazards.items() if applies))
    return Doubt(why, unsafe, is_unproven=Use.ORDER | Use.CONVERSION not in unsafe)


def _sorts_wrongly(profile: Profile) -> bool:
    """Whether the texts are mostly amounts, in another order than their values."""
    amounts, words = profile["amounts"], profile["words"]
    if not amounts or len(words) > len(amounts):
        return False
    first, *other_shapes = set(map(shape, amounts))
    return bool(words or profile["gaps"] or other_shapes) or not _IN_ORDER.fullmatch(first)


def stays_harmless(profile: Profile, text: str) -> str:
    """Returns the test that a later value of an unproven column makes no further use unsafe."""
    amounts, words = profile["amounts"], profile["words"]
    if _sorts_wrongly(profile):
        is_usual = f"regexp_full_match({text}, '{_WHOLE}')"
    elif amounts and not words:
        digits = "".join(r"\d" if c == "0" else rf"\x{{{ord(c):x}}}" for c in shape(amounts[0]))
        return f"regexp_full_match({text}, '{digits}')"
    else:
        is_usual = f"{text} IN ({', '.join(map(literal, ['', *words, *amounts]))})"
    return f"{is_usual} OR NOT regexp_full_match({text}, {literal(AMOUNT)})"


def _why_text(profile: Profile, formats: Sequence[str], is_json: bool) -> str:
    amounts, odd = profile["amounts"], profile["words"] + profile["gaps"]
    if len(formats) > 1:
        return f"its dates could be {' or '.join(formats)}: give one as dateformat"
    has_times = any(re.fullmatch(TIME_LIKE, amount) for amount in amounts)
    if odd:
        fix = "use try_strptime" if has_times else "use try_cast"
        return f"it has the value {odd[0][:40]!r}: {'' if is_json else 'give nullstr, or '}{fix}"
    shown = " and ".join(map(repr, dict.fromkeys([amounts[0], amounts[-1]])))
    if has_times:
        cause = "strptime gets its times" if formats else "no one format reads all its times"
        return f"{cause}, such as {shown}: use what strptime makes of them"
    if any(re.search(r"\d ?(?:[num]?s|m|h)$", amount) for amount in amounts):
        return f"it has durations, such as {shown}: cast it to INTERVAL"
    if grouped := [amount for amount in amounts if re.search(r"\d[,' ]\d", amount)]:
        fix = "use replace and a cast" if is_json else "give decimal_separator or thousands"
        return f"it has the value {grouped[0]!r}: {fix}"
    if any(amount[-1].isalpha() for amount in amounts):
        return f"it has units, as in {shown}: take the number out with regexp_extract"
    how = "in quotes" if is_json else "that a number would not keep as written"
    return f"it has values {how}, such as {shown}: cast it to DOUBLE if they are numbers"
