"""Judges whether a column that stays text would be ordered wrongly, and says what to do."""

from __future__ import annotations

import re

from sshmr.worker.logs.stamps import TIME_LIKE
from sshmr.worker.sql.lookalikes import AMOUNT, MOST_WORDS, Examples, shape
from sshmr.worker.sql.quoting import literal

_IN_ORDER = re.compile(r"[$€£]?0[0,]*(\.0+)?[^0]*")  # amounts of one such shape sort as texts do


def misleads(examples: Examples) -> bool:
    """Whether the texts are mostly amounts, in another order than their values."""
    amounts, words = examples["amounts"], examples["words"]
    if not amounts or len(words) > min(MOST_WORDS, len(amounts)):
        return False
    first, *other_shapes = set(map(shape, amounts))
    has_gap = examples["gap"] is not None
    return bool(words or has_gap or other_shapes) or not _IN_ORDER.fullmatch(first)


def stays_harmless(examples: Examples, text: str) -> str:
    """For texts that do not mislead so far, returns the test that a later one changes nothing."""
    amounts, words = examples["amounts"], examples["words"]
    if amounts and not words:
        digits = "".join(r"\d" if c == "0" else rf"\x{{{ord(c):x}}}" for c in shape(amounts[0]))
        return f"regexp_full_match({text}, '{digits}')"
    known = ", ".join(map(literal, [*words, *amounts, examples["gap"] or ""]))
    return f"{text} IN ({known}) OR NOT regexp_full_match({text}, {literal(AMOUNT)})"


def why_text(examples: Examples, is_json: bool) -> str:
    """Returns the reason, with advice."""
    amounts, odd = examples["amounts"], [*examples["words"], examples["gap"]][0]
    if odd is not None:
        fix = "use try_cast" if is_json else "give nullstr for such values, or use try_cast"
        return f"it has the value {odd[:40]!r}: {fix}"
    shown = " and ".join(map(repr, dict.fromkeys([amounts[0], amounts[-1]])))
    if any(re.fullmatch(TIME_LIKE, amount) for amount in amounts):
        return f"no known format reads all its times, such as {shown}: use strptime"
    if any(re.search(r"\d ?(?:[num]?s|m|h)$", amount) for amount in amounts):
        return f"it has durations, such as {shown}: cast it to INTERVAL"
    if grouped := [amount for amount in amounts if re.search(r"\d[,' ]\d", amount)]:
        fix = "use replace and a cast" if is_json else "give decimal_separator or thousands"
        return f"it has the value {grouped[0]!r}: {fix}"
    if any(amount[-1].isalpha() for amount in amounts):
        return f"it has units, as in {shown}: take the number out with regexp_extract"
    how = "in quotes" if is_json else "that a number would not keep as written"
    return f"it has values {how}, such as {shown}: cast it to DOUBLE if they are numbers"
