"""How Hadoop reads a program's output as keys and values, and writes them out again."""

from __future__ import annotations

import os
from typing import Callable, Iterable, Iterator, Tuple

from sshmr.worker.shuffle.runs import split_lines
from sshmr.worker.spec import KeyLayout

KeyValue = Tuple[bytes, bytes]
_NOT_CONTROLS = bytes(range(0x0E, 0x100))


def end_lines_at_cr(block: bytes) -> bytes:
    return block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def splitter(layout: KeyLayout) -> Callable[[bytes], KeyValue]:
    """A function from a line with its LF to a key and a value. Too few fields are all key."""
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
    """Whether each line is a key, a tab and a value already, with no other control bytes."""
    if layout != {"separator": "\t", "key_fields": 1}:
        return False
    controls = b"\n" + block.translate(None, _NOT_CONTROLS)
    return b"\n\n" not in controls and not controls.translate(None, b"\t\n")


def rejoined(blocks: Iterable[bytes], layout: KeyLayout, separator: str) -> Iterator[bytes]:
    """A program's output as a part file holds it."""
    for block in blocks:
        unchanged = separator == "\t" and is_plain(block, layout)
        yield block if unchanged else joined(records_of(block, layout), separator)
