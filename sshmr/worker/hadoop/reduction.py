"""The reduction under Hadoop's rules: where keys end, their order and partition, and aggregators.

A record travels as its escaped key, a TAB and its value, behind the comparator's token and a TAB
where there is one. Such lines sort bytewise as Hadoop sorts their keys.
"""

from __future__ import annotations

import math
import os
import re
import struct
from collections import Counter, deque
from decimal import Decimal
from functools import lru_cache, partial
from itertools import accumulate, chain, groupby, islice, repeat
from operator import itemgetter
from typing import Callable, Iterable, Iterator, Tuple

from sshmr.worker.codec.keys import encode_key
from sshmr.worker.codec.tokens import SEPARATOR, escape, unescape
from sshmr.worker.errors import Refusal
from sshmr.worker.inputs.text import with_lf_endings
from sshmr.worker.jobapi import Step
from sshmr.worker.operators.function import changed_key
from sshmr.worker.operators.records import Records, Text, decode
from sshmr.worker.operators.reductions import Operator, TextReduction
from sshmr.worker.operators.rendering import as_text
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.runs import BLOCK_LINES, LineBatch, split_lines
from sshmr.worker.shuffle.sorting import expand
from sshmr.worker.spec import HadoopRules, KeyLayout, KeySpec

KeyValue = Tuple[bytes, bytes]
_NOT_CONTROLS = bytes(range(0x0E, 0x100))
_NUMBER = re.compile(rb"-?(?:\d+(?:\.\d+)?|\.\d+)")
# Reverses the order of the bytes that an encoded key may hold, and yields no TAB or LF.
_MIRROR = bytes.maketrans(bytes(range(SEPARATOR[0], 256)), bytes(range(255, SEPARATOR[0] - 1, -1)))
CountedValues = Iterator[Tuple[bytes, int]]  # in order, each with how often it occurs
_LONG = re.compile(rb" *[-+]?\d{1,1000} *")
_DOUBLE = re.compile(rb"\s*([-+]?(?:NaN|Infinity|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?))[dDfF]?\s*")


def splitter(layout: KeyLayout) -> Callable[[bytes], KeyValue]:
    """Returns a function that splits a line into key and value. Too few fields are all key."""
    separator, count = os.fsencode(layout["separator"]), layout["key_fields"]

    def split(line: bytes) -> KeyValue:
        fields = line[:-1].split(separator, count)
        return separator.join(fields[:count]), fields[count] if len(fields) > count else b""

    return split


def records_of(block: bytes, layout: KeyLayout) -> Iterator[KeyValue]:
    block = b"".join(with_lf_endings([block], cr_ends_line=True))
    return map(splitter(layout), split_lines(block))


def joined(records: Iterable[KeyValue], separator: str) -> bytes:
    between = os.fsencode(separator)
    return b"".join([b"%s%s%s\n" % (key, between, value) for key, value in records])


def is_plain(block: bytes, layout: KeyLayout) -> bool:
    """Tells whether each line is a key, a tab and a value, with no other control bytes."""
    if layout != {"separator": "\t", "key_fields": 1}:
        return False
    controls = b"\n" + block.translate(None, _NOT_CONTROLS)
    return b"\n\n" not in controls and not controls.translate(None, b"\t\n")


def rejoined(blocks: Iterable[bytes], layout: KeyLayout, separator: str) -> Iterator[bytes]:
    """Yields a program's output as a part file holds it."""
    for block in blocks:
        unchanged = separator == "\t" and is_plain(block, layout)
        yield block if unchanged else joined(records_of(block, layout), separator)


def _selected(key: bytes, specs: list[KeySpec], separator: str) -> Iterator[bytes | None]:
    """Yields the bytes that each spec covers, or None where the key ends before they start."""
    between = os.fsencode(separator)
    widths = [len(field) + len(between) for field in key.split(between)]
    starts = [0, *accumulate(widths)]  # of each field, and of the one that would follow the last
    for spec in specs:
        first, last, last_char = spec["first"], spec["last"], spec["last_char"]
        start = starts[first - 1] + spec["first_char"] - 1 if first < len(starts) else len(key)
        end = len(key)
        if 0 < last < len(starts):
            end = starts[last - 1] + last_char if last_char else starts[last] - len(between)
        yield key[start:end] if start < len(key) else None


def sort_token(key: bytes, rules: HadoopRules) -> bytes:
    """Returns bytes that sort as KeyFieldBasedComparator sorts the key."""
    specs, token = rules["sort_on"], b""
    for spec, field in zip(specs, _selected(key, specs, rules["field_separator"])):
        item: object = field
        if spec["numeric"] and field is not None:
            item = Decimal(number[0].decode()) if (number := _NUMBER.match(field)) else 0
        encoded = encode_key(item) + SEPARATOR
        token += encoded.translate(_MIRROR) if spec["reverse"] else encoded
    return token


def partition_hash(key: bytes, rules: HadoopRules) -> int:
    specs = rules["partition_on"]
    if specs is None:
        return _java_hash(1, memoryview(key).cast("b"))
    if not specs:
        units = key.decode(errors="replace").encode("utf-16-be")
        return _java_hash(0, struct.unpack(f">{len(units) // 2}H", units))
    chosen = b"".join(filter(None, _selected(key, specs, rules["field_separator"])))
    return _java_hash(0, memoryview(chosen).cast("b"))


def _java_hash(total: int, units: Iterable[int]) -> int:
    for unit in units:
        total = (31 * total + unit) & 0x7FFFFFFF  # the sign bit never reaches the others
    return total


class HadoopReduction(TextReduction):
    def __init__(
        self, context: Context, step: Step, combiner: Operator | None, reducer: Operator | None
    ) -> None:
        super().__init__(context, step, combiner, reducer)
        rules = context.job["hadoop"]
        assert rules
        self.combines |= rules["aggregate"]
        self.key_of = lambda line: unescape(line.split(b"\t", self._tokens + 1)[-2])
        self._rules = rules
        self._tokens = 1 if rules["sort_on"] else 0  # fields before the key
        self._sort_token = lru_cache(1024)(partial(sort_token, rules=rules))

    def deal(self, count: int, ranges: list[bytes] | None, lines: list[bytes]) -> list[list[bytes]]:
        lines.sort()  # first, so that each key is hashed once
        if count == 1:
            return [lines]
        buckets: list[list[bytes]] = [[] for _ in range(count)]
        for key, members in groupby(lines, self.key_of):
            buckets[partition_hash(key, self._rules) % count] += members
        return buckets

    def _encode(self, records: Iterable[KeyValue]) -> list[bytes]:
        if self._tokens:
            return [b"%s\t%s\t%s\n" % (self._sort_token(k), escape(k), v) for k, v in records]
        return [b"%s\t%s\n" % (escape(key), value) for key, value in records]

    def _decode(self, line: bytes) -> KeyValue:
        parts = line.split(b"\t", self._tokens + 1)
        return unescape(parts[-2]), parts[-1][:-1]

    def _text(self, batches: Iterable[LineBatch], separator: str) -> Iterator[bytes]:
        for block in self.context.stepping(expand(batches)):
            unchanged = separator == "\t" and not self._tokens and 0x0C not in block
            yield block if unchanged else joined(map(self._decode, split_lines(block)), separator)

    def _aggregate(self, batches: Iterable[LineBatch], final: bool) -> Iterator[list[KeyValue]]:
        counted = (
            zip(map(self._decode, self.context.watch(lines)), counts or repeat(1))
            for lines, counts in batches
        )
        results = aggregated(chain.from_iterable(counted), final)
        return iter(lambda: list(islice(results, BLOCK_LINES)), [])

    def lines_of(self, block: bytes) -> list[bytes]:
        layout = self._rules["map_output"]
        if not self._tokens and is_plain(block, layout):
            return split_lines(block)
        return self._encode(records_of(block, layout))

    def combine(self, batch: LineBatch, keys: set[bytes]) -> Iterable[list[bytes]]:
        if self._rules["aggregate"] or not self.combiner:
            return map(self._encode, self._aggregate([batch], final=False))
        # A combiner stands for both sides, so its key may end where either side's does.
        splits = splitter(self._rules["map_output"]), splitter(self._rules["reduce_output"])

        def parse(line: bytes) -> KeyValue:
            for split in splits:
                if (record := split(line))[0] in keys:
                    return record
            raise changed_key(decode(record[0]))

        blocks = with_lf_endings(self._run(self.combiner, [batch]), cr_ends_line=True)
        return (self._encode(map(parse, split_lines(block))) for block in blocks)

    def _run(self, operator: Operator, batches: Iterable[LineBatch]) -> Iterator[bytes]:
        blocks = self._text(batches, self._rules["reduce_input_separator"])
        return as_text(operator.reduce_text(Text(blocks)))

    def read(self, batches: Iterator[LineBatch]) -> Records:
        separator = self._rules["output_separator"]
        if self._rules["aggregate"]:
            return Text(joined(some, separator) for some in self._aggregate(batches, final=True))
        if not self.reducer:
            return Text(self._text(batches, separator))
        first = list(islice(batches, 1))
        output = self._run(self.reducer, chain(first, batches))
        if not first:
            deque(output, maxlen=0)  # Hadoop runs an empty partition's reducer, and keeps nothing
        return Text(rejoined(output, self._rules["reduce_output"], separator))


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
        while not terms or (terms[-1] and math.isfinite(terms[-1])):
            repeated = chain.from_iterable(repeat(number, times) for number, times in numbers)
            terms.append(math.fsum(chain(repeated, [-term for term in terms])))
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


# Each gives a key's result. Unless it is among the combiners below, it also combines.
TYPES: dict[str, Callable[[CountedValues], bytes]] = {
    "LongValueSum": lambda values: b"%d" % sum(_long(text) * times for text, times in values),
    "DoubleValueSum": lambda values: _double_sum(values)[0],
    "LongValueMax": lambda values: b"%d" % max(map(_long, _distinct(values))),
    "LongValueMin": lambda values: b"%d" % min(map(_long, _distinct(values))),
    "StringValueMax": lambda values: max(_distinct(values)),
    "StringValueMin": lambda values: min(_distinct(values)),
    "UniqValueCount": lambda values: b"%d" % sum(1 for _ in _distinct(values)),
    "ValueHistogram": _statistics,
}
_COMBINERS: dict[str, Callable[[CountedValues], Iterable[bytes]]] = {
    "DoubleValueSum": _double_sum,
    "UniqValueCount": _distinct,
    "ValueHistogram": lambda values: [b"%s\t%d" % entry for entry in _histogram(values).items()],
}
_BY_PREFIX = {name.lower().encode() + b":": name for name in TYPES}


def aggregated(records: Iterable[tuple[KeyValue, int]], final: bool) -> Iterator[KeyValue]:
    """`-reducer aggregate`: the mapper names each key's aggregator, as in `LongValueSum:word`.

    Takes sorted records with their repeats. Until it is `final`, a key keeps its type.
    """
    for key, group in groupby(records, lambda entry: entry[0][0]):
        prefix, colon, name = key.partition(b":")
        if not (kind := _BY_PREFIX.get(prefix.lower() + colon)):
            message = f"-reducer aggregate found no type in the key {decode(key[:80])!r}"
            raise Refusal(message, next=f"print TYPE:KEY<TAB>VALUE, with one of {', '.join(TYPES)}")
        values = ((value, times) for (_, value), times in group)
        try:
            if final or kind not in _COMBINERS:
                yield name if final else key, TYPES[kind](values)
            else:
                yield from zip(repeat(key), _COMBINERS[kind](values))
        except ValueError as error:
            message = f"-reducer aggregate cannot use a value: {error}"
            fix = "have the mapper skip such records, or choose another type"
            raise Refusal(message, key=decode(key[:80]), next=fix) from None
