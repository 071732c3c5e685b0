"""Hadoop's keys: where they end in a program's output, and how they sort and partition."""

from __future__ import annotations

import os
import re
import struct
from decimal import Decimal
from typing import Callable, Iterable, Iterator, Tuple

from sshmr.worker.codec.keys import encode_key
from sshmr.worker.codec.tokens import SEPARATOR
from sshmr.worker.shuffle.runs import split_lines
from sshmr.worker.spec import HadoopRules, KeyLayout, KeySpec

KeyValue = Tuple[bytes, bytes]
_NOT_CONTROLS = bytes(range(0x0E, 0x100))
_NUMBER = re.compile(rb"-?(?:\d+(?:\.\d+)?|\.\d+)")
# Reverses the order of the bytes that an encoded key may hold, and yields no TAB or LF.
_MIRROR = bytes.maketrans(bytes(range(SEPARATOR[0], 256)), bytes(range(255, SEPARATOR[0] - 1, -1)))


def end_lines_at_cr(block: bytes) -> bytes:
    return block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def splitter(layout: KeyLayout) -> Callable[[bytes], KeyValue]:
    """Returns a function that splits a line into key and value. Too few fields are all key."""
    separator, count = os.fsencode(layout["separator"]), layout["key_fields"]

    def split(line: bytes) -> KeyValue:
        fields = line[:-1].split(separator, count)
        return separator.join(fields[:count]), fields[count] if len(fields) > count else b""

    return split


def records_of(block: bytes, layout: KeyLayout) -> Iterator[KeyValue]:
    return map(splitter(layout), split_lines(end_lines_at_cr(block)))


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
    starts = [0]  # of each field, and of the one that would follow the last
    for field in key.split(between):
        starts.append(starts[-1] + len(field) + len(between))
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
