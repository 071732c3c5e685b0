"""Judges which uses of a column that stays text would give a wrong answer, and says what to do."""

import re
from collections.abc import Collection, Sequence
from enum import Flag, auto
from typing import NamedTuple

from sshmr.worker.logs.stamps import DATE_LIKE, SHORT_DATE, TIME_LIKE
from sshmr.worker.sql.inference import AMOUNT, MOST_WORDS, Profile, shape
from sshmr.worker.sql.quoting import literal

# A column's name and then those of struct fields, with these for a list's items and a map's values.
FieldPath = tuple[str, ...]
ITEMS, VALUES = "[]", "{}"

# Amounts of one such shape sort as texts do.
_IN_ORDER = re.compile(r"(?:[$€£]|[A-Z]{3} )?0[0,]*(\.0+)?[^0]*|0000-00-00[ T]?[0:.,]*Z?")
_DURATION = r"(?:[\d.]+ ?(?:[uµμm]?s|sec|min|[mhd]|(?:second|minute|hour|day)s?) ?)+|0"
_DECORATED = r"[-+$€£ ]*(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?[ %$€£]*"
_WHOLE = r" *[-+]?\d+ *"
_YES_AND_NO = ({"yes", "no"}, {"Yes", "No"}, {"YES", "NO"})


class Use(Flag):
    """What a query may do with text that is right only for some texts."""

    NONE = 0
    ORDER = auto()  # 9 is greater than 100
    CONVERSION = auto()  # that the query does not ask for: v = 0 rounds 0.4
    DATE = auto()  # a cast puts 13/01/26 in the year 13
    EQUALITY = auto()  # 2026-01-13 is not 01/13/2026
    TRUTH = auto()  # Yes is not 'yes' or 'true', as it is in DuckDB


class Doubt(NamedTuple):
    """What the compiler must know of values that stay text, or JSON."""

    why: str  # they do, with advice
    unsafe: Use = Use.NONE
    is_unproven: bool = False  # a value past the sample could make a further use unsafe
    is_json: bool = False
    is_extracted: bool = False  # they are numbers, and text only after ->> or ->
    truths: Collection[str] = ()  # the texts that it has, or may have, for true and false


def names_in(path: FieldPath) -> list[str]:
    return [step for step in path if step not in (ITEMS, VALUES)]


def doubt_about(path: FieldPath, profile: Profile, formats: Sequence[str], kind: str) -> Doubt:
    """Judges a column by its examples. `formats` are the stamp formats that fit all its values."""
    why, amounts = _why_text(".".join(names_in(path)), profile, formats, kind), profile["amounts"]
    words = profile["words"]
    if kind == "csv" and re.fullmatch("(?i)(yes|no|true|false)+", "".join(words + amounts)):
        truths = next((pair for pair in _YES_AND_NO if set(words) <= pair), ())
        why = f"it has {' and '.join(map(repr, words))}: compare it with true or false, unquoted"
        return Doubt(why, Use.TRUTH, is_unproven=True, truths=truths)
    if len(words) > MOST_WORDS:
        return Doubt(why)
    dates = [text.strip() for text in amounts if re.search(DATE_LIKE, text)]
    # Days such as 13/01/2026 and 01/13/2026 are spelt alike, but share no format.
    spellings = {re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", text))[:5] for text in dates}
    is_unread = not (formats or words or profile["gaps"])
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
        return f"regexp_full_match({text}, '{digits}|')"
    else:
        is_usual = f"{text} IN ({', '.join(map(literal, ['', *words, *amounts]))})"
    return f"{is_usual} OR NOT regexp_full_match({text}, {literal(AMOUNT)})"


def _why_text(column: str, profile: Profile, formats: Sequence[str], kind: str) -> str:
    amounts, odd = profile["amounts"], profile["words"] + profile["gaps"]
    if len(formats) > 1:
        return f"its dates could be {' or '.join(formats)}: give one as dateformat"
    has_options = kind in ("csv", "logfmt", "regex")
    cause, fix = _how_to_read(column, amounts, "try_cast" if odd else "cast", has_options)
    if odd:
        return f"it has the value {odd[0][:40]!r}: {'give nullstr, or ' * has_options}{fix}"
    shown = " and ".join(map(repr, dict.fromkeys(amounts[:1] + amounts[-1:])))
    return f"{'its times stay as written' if formats else cause}, such as {shown}: {fix}"


def _how_to_read(column: str, amounts: list[str], cast: str, has_options: bool) -> tuple[str, str]:
    """Returns why the amounts are text, and what gives their values."""
    marks = "".join(sorted(set(re.findall(r"[$€£%]", "".join(amounts)))))
    if any(re.fullmatch(TIME_LIKE, amount) for amount in amounts):
        return "no one format reads all its times", f"use {cast.replace('cast', 'strptime')}"
    if marks and all(re.fullmatch(_DECORATED, amount) for amount in amounts):
        return "it has symbols", f"write {cast}(translate({column}, '{marks}, ', '') AS DOUBLE)"
    if not any(re.search(r"[^-+\d.,' \xa0eE]", amount) for amount in amounts):
        if not any(re.search(r"\d[,' \xa0]\d|\.\d+\.", amount) for amount in amounts):
            return "its numbers stay as written", f"write {cast}({column} AS DOUBLE)"
        fix = "give decimal_separator or thousands" if has_options else f"use replace and {cast}"
        return "it has separators", fix
    if all(re.fullmatch(_DURATION, amount) for amount in amounts):
        return "it has durations", f"write {cast}(translate({column}, 'µμ', 'uu') AS INTERVAL)"
    return "it has units or signs", "take the number and its unit out with regexp_extract"
