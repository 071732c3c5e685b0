"""`-reducer aggregate`: the mapper names each key's aggregator, as in `LongValueSum:word`."""

from __future__ import annotations

import math
import re
from collections import Counter
from decimal import Decimal
from itertools import chain, groupby, repeat
from operator import itemgetter
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Tuple

from sshmr.worker.errors import Refusal
from sshmr.worker.hadoop.keys import KeyValue
from sshmr.worker.operators.records import decode

CountedValues = Iterator[Tuple[bytes, int]]  # in order, each with how often it occurs
_LONG = re.compile(rb" *[-+]?\d{1,1000} *")
_DOUBLE = re.compile(rb"\s*([-+]?(?:NaN|Infinity|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?))[dDfF]?\s*")


class Aggregator(NamedTuple):
    combine: Callable[[CountedValues], Iterable[bytes]]
    report: Callable[[CountedValues], bytes]


def _long(text: bytes) -> int:
    if not _LONG.fullmatch(text):
        raise ValueError(f"{decode(text[:80])!r} is not a whole number")
    return int(text)


def _double(text: bytes) -> float:
    if not (match := _DOUBLE.fullmatch(text)):
        raise ValueError(f"{decode(text[:80])!r} is not a number")
    return float(match[1])


def java_double(number: float) -> bytes:
    if not math.isfinite(number):
        return repr(number).replace("inf", "Infinity").replace("nan", "NaN").encode()
    if number == 0 or 1e-3 <= abs(number) < 1e7:
        return repr(number).encode()
    shortest = Decimal(repr(abs(number)))
    digits = "".join(map(str, shortest.as_tuple().digits)).rstrip("0")
    sign = "-" if number < 0 else ""
    return f"{sign}{digits[0]}.{digits[1:] or 0}E{shortest.adjusted()}".encode()


def _double_sum(values: CountedValues) -> list[bytes]:
    """Returns the sum and then what rounding left out, so that combining changes no result."""
    numbers = [(_double(text), times) for text, times in values]
    terms: list[float] = []
    try:
        while True:
            repeated = chain.from_iterable(repeat(number, times) for number, times in numbers)
            terms.append(math.fsum(chain(repeated, [-term for term in terms])))
            if not (terms[-1] and math.isfinite(terms[-1])):
                break
    except (OverflowError, ValueError):  # where Java gives Infinity or NaN
        terms = [sum(number * times for number, times in numbers)]
    return [java_double(term) for term in terms if term] or [b"0.0"]


def _histogram(values: CountedValues) -> Counter[bytes]:
    counts: Counter[bytes] = Counter()
    for text, times in values:
        item, tab, count = text.rpartition(b"\t")
        counts[item if tab else text] += times * (_long(count) if tab else 1)
    return counts


def _statistics(values: CountedValues) -> bytes:
    counts = sorted(_histogram(values).values())
    size = len(counts)
    mean, squares = sum(counts) / size, 0.0
    for count in counts:  # sum() would round otherwise than Java from Python 3.12 on
        squares += (count - mean) * (count - mean)
    whole = b"%d\t%d\t%d\t%d" % (size, counts[0], counts[size // 2], counts[-1])
    return b"\t".join([whole, java_double(mean), java_double(math.sqrt(squares / size))])


def _distinct(values: CountedValues) -> Iterator[bytes]:
    return map(itemgetter(0), groupby(values, itemgetter(0)))


def _folding(fold: Callable[[CountedValues], bytes]) -> Aggregator:
    return Aggregator(lambda values: [fold(values)], fold)


def _longs(choose: Callable[[Any], int]) -> Aggregator:
    return _folding(lambda values: b"%d" % choose(map(_long, _distinct(values))))


TYPES = {
    "LongValueSum": _folding(lambda values: b"%d" % sum(_long(v) * times for v, times in values)),
    "DoubleValueSum": Aggregator(_double_sum, lambda values: _double_sum(values)[0]),
    "LongValueMax": _longs(max),
    "LongValueMin": _longs(min),
    "StringValueMax": _folding(lambda values: max(_distinct(values))),
    "StringValueMin": _folding(lambda values: min(_distinct(values))),
    "UniqValueCount": Aggregator(_distinct, lambda some: b"%d" % sum(1 for _ in _distinct(some))),
    "ValueHistogram": Aggregator(
        lambda values: [b"%s\t%d" % entry for entry in _histogram(values).items()], _statistics
    ),
}
_BY_PREFIX = {name.lower().encode() + b":": aggregator for name, aggregator in TYPES.items()}


def aggregated(records: Iterable[tuple[KeyValue, int]], final: bool) -> Iterator[KeyValue]:
    """Takes sorted records with their repeats. Until it is `final`, a key keeps its type."""
    for key, group in groupby(records, lambda entry: entry[0][0]):
        kind, colon, name = key.partition(b":")
        if not (aggregator := _BY_PREFIX.get(kind.lower() + colon)):
            raise Refusal(
                f"-reducer aggregate found no type in the key {decode(key[:80])!r}",
                next=f"print TYPE:KEY<TAB>VALUE, where TYPE is one of {', '.join(TYPES)}",
            )
        values = ((value, times) for (_, value), times in group)
        try:
            if final:
                yield name, aggregator.report(values)
            else:
                yield from zip(repeat(key), aggregator.combine(values))
        except ValueError as error:
            raise Refusal(
                f"-reducer aggregate cannot use a value: {error}",
                key=decode(key[:80]),
                next="have the mapper skip such records, or choose another type",
            ) from None
