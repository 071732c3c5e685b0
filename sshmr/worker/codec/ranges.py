"""Decodes a value from a file a block at a time, so that its bytes are never all in memory."""

import codecs
import io
import os
from binascii import a2b_base64
from typing import IO, Any, Iterator

from sshmr.worker.codec import arrays
from sshmr.worker.codec.tokens import SEPARATOR, unescape
from sshmr.worker.codec.values import DECODED, decode_tokens, decode_value

BLOCK_BYTES = 1 << 20


class FileRange:
    """Stands for bytes in a file, of which it reads those that are asked for."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self.file, self.start, self.size = file, start, size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self.size)
        return os.pread(self.file.fileno(), max(0, stop - start), self.start + start)

    def blocks(self, start: int = 0) -> Iterator[bytes]:
        return (self[at : at + BLOCK_BYTES] for at in range(start, self.size, BLOCK_BYTES))

    def index(self, byte: bytes, start: int = 0) -> int:
        """Where the byte next is, or else the range's size."""
        for block in self.blocks(start):
            if byte in block:
                return start + block.index(byte)
            start += len(block)
        return self.size


def decode_range(data: FileRange) -> Any:
    if len(data) <= BLOCK_BYTES:
        return decode_value(data[:])
    return decode_tokens(_tokens(data), data[:80])


def _tokens(data: FileRange) -> Iterator[Any]:
    start = 0
    while start < len(data):
        *whole, cut = (block := data[start : start + BLOCK_BYTES]).split(SEPARATOR)
        yield from whole
        start += len(block) - len(cut)
        size = data.index(SEPARATOR, start) - start
        token = FileRange(data.file, data.start + start, size)
        yield (DECODED, _decode_long(token)) if size > BLOCK_BYTES else token[:]
        start += size + 1


def _decode_long(token: FileRange) -> Any:
    if (tag := token[:1]) == b"%c" % arrays.LARGE:
        return arrays.decode(token)
    if tag in (b"x", b"b"):
        (body := io.BytesIO()).writelines(_unescaped(token))
        return body.getvalue()  # which copies nothing
    if tag not in (b"a", b"'"):
        return decode_value(token[:])
    value: Any = bytearray() if tag == b"a" else ""
    blocks = _unescaped(token)
    for block in blocks if tag == b"a" else codecs.iterdecode(blocks, "utf-8", "surrogatepass"):
        value += block  # in place, where a join would need all the blocks beside its result
    return value


def _unescaped(token: FileRange) -> Iterator[bytes]:
    at, unpack = 1, a2b_base64 if token[:1] == b"x" else unescape
    while block := token[at : at + BLOCK_BYTES]:
        if block.endswith(b"\x0c"):  # half of an escape
            block = token[at : at + BLOCK_BYTES + 1]
        yield unpack(block)
        at += len(block)
