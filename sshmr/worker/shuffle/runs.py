"""Sorted runs on disk: a run is a series of blocks, each checked before any of it is used."""

from __future__ import annotations

import hashlib
import io
import struct
from itertools import groupby
from operator import attrgetter
from typing import BinaryIO, Callable, Iterable, Iterator, List, NamedTuple, Optional, Tuple

from sshmr.worker.errors import Damaged

# Lines with their LF, and how often each is repeated (None: once each).
LineBatch = Tuple[List[bytes], Optional[List[int]]]
Block = Tuple[bytes, bytes, bytes]  # as stored: a header, the lines, and their counts as text

BLOCK_LINES = 1024
BLOCK_BYTES = 1 << 16
_HEADER = struct.Struct("!II32s")  # bytes of lines, bytes of counts, their digest


class Run(NamedTuple):
    path: str
    offset: int
    size: int
    records: int
    widest: int  # its largest block, which sets the memory needed to read it
    digest: str


def split_lines(block: bytes) -> list[bytes]:
    if block and block.find(b"\n") == len(block) - 1:
        return [block]  # one line may be huge, so it is not copied
    return io.BytesIO(block).readlines()  # unlike splitlines, this leaves CR alone


def count_lines(block: bytes) -> int:
    return len(block) - len(block.replace(b"\n", b""))  # unlike count, this skips with memchr


def leading_fields(count: int) -> Callable[[bytes], bytes]:
    """Returns a function from a line to its first fields. A line with too few is all key."""
    if count == 1:
        return lambda line: line[: line.find(9)]  # with no tab, -1 drops just the LF
    return lambda line: b"\t".join(line[:-1].split(b"\t", count)[:count])


def write_run(file: BinaryIO, batches: Iterable[LineBatch]) -> Run:
    start, records, widest, digest = file.tell(), 0, 0, hashlib.sha256()
    for lines, counts in batches:
        records += sum(counts) if counts else len(lines)
        for low, high in _block_bounds(lines):
            text = b"".join(lines[low:high])
            numbers = " ".join(map(str, counts[low:high])).encode() if counts else b""
            header = _HEADER.pack(len(text), len(numbers), hashlib.sha256(text + numbers).digest())
            file.writelines((header, text, numbers))
            digest.update(header)
            widest = max(widest, len(text))
    return Run(file.name, start, file.tell() - start, records, widest, digest.hexdigest())


def _block_bounds(lines: list[bytes]) -> Iterator[tuple[int, int]]:
    low, step = 0, BLOCK_LINES
    while low < len(lines):
        size = sum(map(len, lines[low : low + step]))
        if size <= BLOCK_BYTES or step == 1:
            yield low, low + step
            low += step
        step = max(1, min(BLOCK_LINES, step * (BLOCK_BYTES * 7 // 8) // size))


def read_blocks(runs: Iterable[Run]) -> Iterator[Block]:
    """Yields the blocks of one run after another, each once it has been checked."""
    for path, same_file in groupby(runs, attrgetter("path")):
        try:
            with open(path, "rb") as file:
                for run in same_file:
                    yield from _checked_blocks(file, run)
        except (OSError, ValueError, struct.error):
            raise Damaged("a partition file is missing or damaged", file=path) from None


def _checked_blocks(file: BinaryIO, run: Run) -> Iterator[Block]:
    digest, left = hashlib.sha256(), run.size
    file.seek(run.offset)
    while left > 0:
        header = file.read(_HEADER.size)
        text_size, numbers_size, expected = _HEADER.unpack(header)
        left -= _HEADER.size + text_size + numbers_size
        if left < 0 or text_size > run.widest:
            raise ValueError("a block is too long")
        text, numbers = file.read(text_size), file.read(numbers_size)
        if hashlib.sha256(text + numbers).digest() != expected:
            raise ValueError("a block fails its checksum")
        digest.update(header)
        yield header, text, numbers
    if digest.hexdigest() != run.digest:
        raise ValueError("the blocks are not the run's")


def read_batches(run: Run) -> Iterator[LineBatch]:
    for _, text, numbers in read_blocks([run]):
        yield split_lines(text), list(map(int, numbers.split())) or None
