"""Finds where lines end, in a stream of bytes and at any offset of a file."""

from __future__ import annotations

import itertools
import re
from collections import deque
from typing import Callable, Counter, Iterable, Iterator

from sshmr.worker.inputs import limits
from sshmr.worker.inputs.model import MalformedLine
from sshmr.worker.inputs.planned import OpenFile

LineTest = Callable[[bytes], bool]
_LF = re.compile(rb"\n")
_ANY_LINE_END = re.compile(rb"\r\n?|\n")
_NULS_AFTER_LF = re.compile(rb"\0(?<=\n\0)\0*")
_NULS_AFTER_ANY_LINE_END = re.compile(rb"\0(?<=[\r\n]\0)\0*")


def seek_line(file: OpenFile, offset: int, cr_ends_line: bool) -> Iterator[int]:
    """Yields rising offsets. The last is the first line start from `offset` on, or the end."""
    line_end = _ANY_LINE_END if cr_ends_line else _LF
    position = offset - 1
    while True:
        window = file.at(position, limits.SCAN_BYTES + 1)  # the extra byte keeps a CRLF together
        found = line_end.search(window)
        if found and found.start() < limits.SCAN_BYTES:
            yield position + found.end()
            return
        if len(window) <= limits.SCAN_BYTES:
            yield max(offset, position + len(window))
            return
        position += limits.SCAN_BYTES
        yield position


def whole_lines(
    chunks: Iterable[bytes], limit: int, cr_ends_line: bool = False, keeps_last: LineTest = bool
) -> Iterator[bytes]:
    """Regroups `chunks` so that no line and no CRLF is cut.

    A last line without an LF gains one, and is then offered to `keeps_last`.
    """
    held: list[bytes] = []
    size = 0  # of the line that has not ended yet
    for chunk in chunks:
        if size + len(chunk) > limit:
            first = (_ANY_LINE_END if cr_ends_line else _LF).search(chunk)
            if size + (first.start() if first else len(chunk)) > limit:
                raise _too_long(limit)
        cut = chunk.rfind(b"\n") + 1
        if cr_ends_line and not cut:
            cut = chunk.rfind(b"\r", 0, -1) + 1  # a final CR may be half of a CRLF
        if cut:
            whole = not held and cut == len(chunk)
            block = chunk if whole else b"".join([*held, memoryview(chunk)[:cut]])
            held, size = [], 0
            yield block
        if cut < len(chunk):
            held.append(chunk[cut:])
            size += len(chunk) - cut
    if held:
        block = b"".join([*held, b"\n"])
        held.clear()
        if keeps_last(block):
            yield block


def _too_long(limit: int) -> MalformedLine:
    return MalformedLine(
        f"a line is longer than {limit // limits.MIB} MiB",
        "check that the file is text, or read it in one piece with --format whole or path",
    )


def with_lf_endings(chunks: Iterable[bytes], cr_ends_line: bool) -> Iterator[bytes]:
    held = b""  # a CR that may be half of a CRLF
    for chunk in chunks:
        if held or b"\r" in chunk:
            chunk = held + chunk
            held = b"\r" if chunk.endswith(b"\r") else b""
            chunk = chunk[: len(chunk) - len(held)].replace(b"\r\n", b"\n")
            if cr_ends_line:
                chunk = chunk.replace(b"\r", b"\n")
        yield chunk
    if held:
        yield b"\n" if cr_ends_line else held


def has_only_cr_endings(chunks: Iterator[bytes]) -> tuple[bool, Iterator[bytes]]:
    """Looks ahead for an LF, and returns the answer with the whole stream again."""
    taken: deque[bytes] = deque()
    size, has_lf = 0, False
    for chunk in chunks:
        taken.append(chunk)
        size, has_lf = size + len(chunk), b"\n" in chunk
        if has_lf or size > limits.LINE_BYTES:
            break
    again = (taken.popleft() for _ in range(len(taken)))  # which frees each as it is read
    return not has_lf, itertools.chain(again, chunks if has_lf else map(_refuse_lf, chunks))


def _refuse_lf(chunk: bytes) -> bytes:
    if b"\n" in chunk:  # so the CRs were data, and all that came before was one line
        raise _too_long(limits.LINE_BYTES)
    return chunk


def without_leading_nuls(
    chunks: Iterable[bytes], skipped: Counter[str], cr_ends_line: bool = False
) -> Iterator[bytes]:
    """Drops the NULs that a crash or logrotate's copytruncate leaves in front of a line."""
    nuls = _NULS_AFTER_ANY_LINE_END if cr_ends_line else _NULS_AFTER_LF
    before = b"\n"
    for chunk in chunks:
        if b"\0" in chunk:
            kept = nuls.sub(b"", before + chunk)[1:]
            if len(kept) < len(chunk):
                skipped["nul_bytes"] += len(chunk) - len(kept)
            chunk = kept
        if chunk:
            before = chunk[-1:]
            yield chunk
