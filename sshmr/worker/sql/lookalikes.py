"""Sorts a column's texts into words and amounts, which are numbers, durations, sizes and times.

A few examples of each tell whether the column only looks like text, as 9, 100 and N/A do. They are
chosen so that the verdict does not depend on how the values were spread over files and blocks.
"""

from __future__ import annotations

import functools
import re
from itertools import filterfalse, islice
from typing import Callable, Collection, TypedDict

from sshmr.worker.logs.stamps import TIME_LIKE

MOST_WORDS = 3  # with more different words than this, a column is text whatever else it has

_GAP = r"(?i:n/?a|null|none|-*|\?|#[a-z/0]+[!?]?)"
_NUMBER = r"(?:\d+(?:[.,' \xa0]\d{3})*(?:[.,]\d*)?|\.\d+)(?:[eE][-+]\d+)?"
_UNIT = r"(?:[nuµμm]?s|m|min|h|d|[kKMGTP](?:i?B|i|b)?|B|bytes|sec|(?:second|minute|hour|day)s?)"
_SIGN = "[-+(<>~\N{MINUS SIGN}]?[$€£]? ?"
_SUFFIX = f" ?[-%$€£)]|(?: ?{_UNIT} ?{_NUMBER})* ?{_UNIT}"
AMOUNT = f" *(?:{_SIGN}{_NUMBER}(?:{_SUFFIX})?|{TIME_LIKE}) *"
_ZEROS = str.maketrans("123456789", "000000000")
_LONGEST = 80  # of an amount


class Examples(TypedDict):
    amounts: list[str]  # MOST_WORDS different ones and two shapes, where there are as many
    words: list[str]  # up to one more than MOST_WORDS
    gap: str | None  # a text that stands for no value, such as N/A


def shape(text: str) -> str:
    """Returns the text with 0 for each digit."""
    return text.translate(_ZEROS)


def add_texts(examples: Examples, texts: Collection[str]) -> None:
    if len(examples["words"]) > MOST_WORDS:
        return
    is_gap, is_amount = _matcher(_GAP), _matcher(AMOUNT)
    others = (text for text in texts if len(text) > _LONGEST or not is_amount(text))
    words = list(islice(filterfalse(is_gap, others), MOST_WORDS + 1))
    gaps = [] if len(words) > MOST_WORDS else list(filter(is_gap, texts))
    amounts = [] if len(words) > MOST_WORDS else list(set(texts).difference(words, gaps))
    merge_examples(examples, Examples(amounts=amounts, words=words, gap=min(gaps, default=None)))


def add_amounts(examples: Examples, amounts: Collection[str]) -> None:
    known = examples["amounts"]
    if len(known) < MOST_WORDS or len(set(map(shape, known))) == 1:
        ordered = sorted({*known, *amounts})
        shapes = shape("\n".join(ordered)).split("\n")
        other = (text for text, its in zip(ordered, shapes) if its != shapes[0])
        examples["amounts"] = sorted({*ordered[:MOST_WORDS], *islice(other, 1)})


def merge_examples(into: Examples, other: Examples) -> None:
    add_amounts(into, other["amounts"])
    into["words"] = sorted({*into["words"], *other["words"]})[: MOST_WORDS + 1]
    into["gap"] = other["gap"] if into["gap"] is None else into["gap"]


@functools.lru_cache(maxsize=None)
def _matcher(pattern: str) -> Callable[[str], object]:
    return re.compile(pattern, re.ASCII).fullmatch
