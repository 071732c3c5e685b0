"""Numbers that add up to the same total in any order: ints, and decimals of unbounded length."""

from __future__ import annotations

import math
import re
import reprlib
from itertools import islice
from typing import TYPE_CHECKING, Any, Iterable, Union

from sshmr.worker.errors import Refusal
from sshmr.worker.operators.streams import decode

if TYPE_CHECKING:
    from decimal import Decimal

Number = Union[int, "Decimal"]
TERMS_AT_ONCE = 8192

# The bounds keep a few bytes of input from becoming megabytes of digits.
_WHOLE = re.compile(r"[-+]?[0-9]{1,4000}")
_DECIMAL = re.compile(
    r"[-+]?([0-9]{1,4000}(\.[0-9]{0,4000})?|\.[0-9]{1,4000})([eE][-+]?[0-9]{1,3})?"
)


def number(key: Any, value: Any, option: str) -> Number:
    if isinstance(value, int):
        return int(value)
    text = decode(value) if isinstance(value, bytes) else value
    if isinstance(value, float):
        text = float.__repr__(value)  # 0.1 means the decimal that the user sees
    elif type(value).__name__ == "Decimal":
        text = str(value)
    if isinstance(text, str):
        if _WHOLE.fullmatch(text := text.strip()):
            return int(text)
        if _DECIMAL.fullmatch(text):
            from decimal import Decimal

            return Decimal(text)
    shown = (decode(part) if isinstance(part, bytes) else part for part in (key, value))
    show = reprlib.Repr()
    show.maxstring = 200
    raise Refusal(
        f"{option} met a value that is not a number",
        record="key {}, value {}".format(*map(show.repr, shown)),
        next="a tab, and not a space, comes before the number; --aggregate count needs none\n"
        "for a table with commas or semicolons, add --format csv"
        if text == ""
        else "leave out or convert records like this one in the mapper",
    )


def total(numbers: Iterable[Number]) -> Number:
    result: Number = 0
    rest = iter(numbers)
    while terms := list(islice(rest, TERMS_AT_ONCE)):
        if type(result) is int and {int}.issuperset(map(type, terms)):
            result = sum(terms, result)
        else:
            from decimal import MAX_PREC, Context, localcontext

            with localcontext(Context(prec=MAX_PREC)):
                result = sum(terms, result)
    return result


def negated(value: Number) -> Number:
    return -value if isinstance(value, int) else value.copy_negate()  # unary minus would round


def simplest(value: Number) -> Number | float:
    """One spelling for each number, so that 1.0 and 1.00 give the same whichever came first."""
    if isinstance(value, int) or value == int(value):
        return int(value)
    from decimal import MAX_PREC, Context, Decimal

    nearest = float(value)
    if math.isfinite(nearest) and Decimal(repr(nearest)) == value:
        return nearest
    return value.normalize(Context(prec=MAX_PREC))


def quotient(value: Number, count: int) -> int | float:
    """Whole where it is whole, and otherwise the nearest float."""
    numerator, denominator = value.as_integer_ratio()
    whole, rest = divmod(numerator, denominator * count)
    return numerator / (denominator * count) if rest else whole
