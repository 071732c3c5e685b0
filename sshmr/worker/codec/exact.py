"""Numbers that add up to the same total in any order.

Text is read as ints and as decimals of unbounded length. A sum of floats is kept as a few floats
that add up to it exactly, and is rounded once, at the end.
"""

from __future__ import annotations

import math
import re
import reprlib
from contextlib import suppress
from decimal import MAX_PREC, Context, Decimal
from functools import reduce
from itertools import repeat
from typing import Any, Sequence, Union

from sshmr.worker.codec import arrays
from sshmr.worker.errors import Refusal

Exact = Union[int, Decimal]
UNBOUNDED = Context(prec=MAX_PREC)

# The bounds keep a few bytes of input from becoming megabytes of digits.
MAX_DIGITS = 4000
_WHOLE = re.compile(r"[-+]?[0-9]{1,4000}")
_DECIMAL = re.compile(
    r"[-+]?([0-9]{1,4000}(\.[0-9]{0,4000})?|\.[0-9]{1,4000})([eE][-+]?[0-9]{1,3})?"
)
_has_long_exponent = re.compile(rb"[eE][-+]?[0-9]{4}").search
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


def number(key: Any, value: Any, option: str) -> Exact:
    """Reads a value as a number, or refuses it. A float gives the decimal that it prints as."""
    if arrays.is_scalar(value):
        value = arrays.to_python(value)
    if isinstance(value, int):
        return int(value)
    text = str(value) if isinstance(value, Decimal) else _as_text(value)
    if isinstance(value, float):
        text = float.__repr__(value)
    if isinstance(text, str):
        if _WHOLE.fullmatch(text := text.strip()):
            return Decimal(text) if isinstance(value, Decimal) else int(text)
        if _DECIMAL.fullmatch(text):
            return Decimal(text)
    show = reprlib.Repr()
    show.maxstring = 200
    advice = "leave out or convert records like this one in the mapper"
    if isinstance(text, str) and not text:
        advice = (
            "a tab, and not a space, comes before the number; --aggregate count needs none\n"
            "for a table with commas or semicolons, add --format csv"
        )
    record = f"key {show.repr(_as_text(key))}, value {show.repr(_as_text(value))}"
    raise Refusal(f"{option} met a value that is not a number", record=record, next=advice)


def _as_text(item: Any) -> Any:
    return item.decode("utf-8", "surrogateescape") if isinstance(item, bytes) else item


def numbers(keys: Sequence[Any], values: Sequence[Any], option: str) -> Sequence[Exact | float]:
    """Like `number` for each value, except that floats stay floats."""
    kinds = set(map(type, values))
    if kinds <= {int}:
        return values
    with suppress(ValueError, ArithmeticError):  # then `number` finds the value at fault
        if all(kind.__module__ == "numpy" and kind.__name__[:3] in "flo int uin" for kind in kinds):
            values = [value.item() for value in values]
            kinds = set(map(type, values))
        if kinds <= {int, float} and math.isfinite(sum(values)):
            return values
        if kinds == {bytes}:
            return _parse(b"\n".join(values), len(values))
        if kinds == {str} or kinds == {Decimal}:
            parsed = _parse("\n".join(map(str, values)).encode(), len(values))
            return parsed if kinds == {str} else values
    return [_number_or_float(key, value, option) for key, value in zip(keys, values)]


def fixed_point(values: Sequence[Any]) -> tuple[list[int], int] | None:
    """Fields that all have the same decimal places, as ints without the point, and the places."""
    if not values or type(values[0]) is not bytes:
        return None
    try:
        lines = b"\n".join(values) + b"\n"
        shapes = lines.translate(_DIGITS_AS_ZERO)
        places = len(values[0].partition(b".")[2])
        points = shapes.translate(None, b"0+-\n")
        if points != (b"." * len(values) if places else b"") or b"0" * MAX_DIGITS in shapes:
            return None
        if places and shapes.count(b".%b\n" % (b"0" * places)) != len(values):
            return None
        whole = list(map(int, lines.replace(b".", b"").split(b"\n")[:-1]))
    except (TypeError, ValueError):
        return None
    return (whole, places) if len(whole) == len(values) else None


def from_fixed_point(numbers: list[Any], places: int) -> list[Any]:
    return list(map(UNBOUNDED.scaleb, numbers, repeat(Decimal(-places)))) if places else numbers


def _number_or_float(key: Any, value: Any, option: str) -> Exact | float:
    exact = number(key, value, option)
    is_float = isinstance(value, float) or (arrays.is_scalar(value) and value.dtype.kind == "f")
    return float(value) if is_float else exact


def _parse(lines: bytes, count: int) -> list[Exact]:
    """Parses one number per line with no Python code for each, or raises."""
    # int and Decimal alone would also take 1_000 and nan.
    marks = lines.translate(None, b"0123456789+-\n")
    exponents = marks.replace(b".", b"")
    texts = lines.decode().split("\n")
    is_odd = exponents.strip(b"eE") or (exponents and _has_long_exponent(lines))
    if is_odd or len(texts) != count or max(map(len, texts)) > MAX_DIGITS:
        raise ValueError("not all are plain numbers")
    return list(map(UNBOUNDED.create_decimal if marks else int, texts))


def partial_sums(terms: Sequence[Any]) -> list[Any]:
    """Few numbers with exactly the same sum. If a term is a float, then so is the last of them."""
    kinds = set(map(type, terms))
    if kinds == {int}:
        return [sum(terms)]
    if float not in kinds:
        return [reduce(UNBOUNDED.add, terms)]
    floats = list(terms) if len(kinds) == 1 else [t for t in terms if type(t) is float]
    sums = [] if len(kinds) == 1 else partial_sums([t for t in terms if type(t) is not float])
    if len(floats) == 1:
        return sums + floats
    rounded: list[float] = []
    try:
        while rest := math.fsum(floats):  # what the sums so far have left out
            rounded.append(rest)
            floats.append(-rest)
    except OverflowError:
        rest_exactly = map(Decimal.from_float, floats + rounded)
        return [*partial_sums([*sums, *rest_exactly]), 0.0]
    return sums + (rounded or [0.0])


def rounded_quotient(terms: Sequence[Any], count: int) -> float | int:
    """The float nearest to the exact sum over the count. Past all floats, the nearest int."""
    numerator, denominator = 0, 1
    for term in terms:
        top, bottom = term.as_integer_ratio()
        numerator, denominator = numerator * bottom + top * denominator, denominator * bottom
    denominator *= count
    try:
        return numerator / denominator
    except OverflowError:
        return (2 * numerator + denominator) // (2 * denominator)


def is_integer(value: Exact) -> bool:
    """Whether it comes from numbers that were all written without a fraction."""
    return isinstance(value, int) or value.same_quantum(1)


def simplest(value: Decimal) -> Exact | float:
    """Picks one spelling for each number, so that 1.0 and 1.00 give the same result."""
    nearest = float(text := str(value))
    if len(text) <= 15 and "E" not in text:  # so few digits always survive in a float
        return int(nearest) if nearest.is_integer() else nearest
    if value == int(value):
        return int(value)
    if math.isfinite(nearest) and Decimal(repr(nearest)) == value:
        return nearest
    return value.normalize(UNBOUNDED)
