"""Joins the parts into one stream, in key order where the keys are known."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from sshmr.worker.shuffle.merging import expand, merge
from sshmr.worker.shuffle.runs import Block, split_lines

MERGE_BYTES = 4 << 20


def _blocks(path: Path, size: int) -> Iterator[Block]:
    offset = 0
    while True:
        # Opened for each block, since there may be more parts than descriptors.
        with open(path, "rb") as part:
            part.seek(offset)
            block = part.read(size) + part.readline()
        if not block:
            return
        offset += len(block)
        yield b"", block, b""


def joined(paths: Sequence[Path], orders: set[str | None]) -> Iterator[bytes]:
    """`orders` is what the parts' tasks reported. Parts in no known order follow each other."""
    if len(paths) > 1 and orders in ({"ranked"}, {"sorted"}):
        size = max(4096, min(1 << 18, MERGE_BYTES // len(paths)))
        blocks = expand(merge(_blocks(path, size) for path in paths))
    else:
        blocks = (block for path in paths for _, block, _ in _blocks(path, 1 << 20))
    return map(_without_ranks, blocks) if "ranked" in orders else blocks


def _without_ranks(block: bytes) -> bytes:
    """A rank is the first two fields of a line."""
    return b"".join([line.split(b"\t", 2)[2] for line in split_lines(block)])
