"""Recognises compressed files by content and unpacks them in bounded memory."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import zlib
from typing import Callable, Generator, Iterable, Iterator, Protocol

from sshmr.worker.errors import Failure
from sshmr.worker.inputs import limits
from sshmr.worker.inputs.model import Malformed
from sshmr.worker.inputs.text import in_slices, peek

_SIGNATURES = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),  # "BZh" alone could start a text
    "xz": re.compile(rb"\xfd7zXZ"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}
_BY_SUFFIX = {
    ".gz": ("gzip", b"\x1f\x8b"),
    ".bz2": ("bzip2", b"BZh91AY&SY"),
    ".xz": ("xz", b"\xfd7zXZ"),
    ".zst": ("zstd", b"\x28\xb5\x2f\xfd"),
}
# Decompressors copy their unused input on every call, so they get little at a time.
_FEED_BYTES = 32 << 10


def recognise(head: bytes, path: str) -> str | None:
    """The compression of a file that starts with `head`."""
    for name, signature in _SIGNATURES.items():
        if signature.match(head):
            return name
    suffix = os.path.splitext(path)[1]
    if head and suffix in _BY_SUFFIX:
        # An archive cut or damaged inside its signature must fail, not pass as a line of text.
        name, start = _BY_SUFFIX[suffix]
        if b"\0" in head or start.startswith(re.sub(rb"^BZh[1-8]", b"BZh9", head)):
            return name
    return None


def unpack(chunks: Iterable[bytes], name: str) -> Generator[bytes, None, None]:
    """Yield the content of every member, in blocks."""
    if name == "zstd":
        chunks = _within_window_limit(chunks)
    try:
        pieces = _unpack_members(chunks, name, *_library(name))
    except ImportError:
        if name != "zstd":
            raise Malformed(
                f"this host's Python was built without {name} support",
                "name another Python with `python:` in the inventory, or unpack the file",
            ) from None
        pieces = _unpack_with_zstd_program(chunks)
    with contextlib.closing(pieces):
        block: list[bytes] = []
        size = 0
        for piece in pieces:
            block.append(piece)
            size += len(piece)
            if size >= limits.BLOCK_BYTES:
                yield b"".join(block)
                block, size = [], 0
        if size:
            yield b"".join(block)


def _within_window_limit(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Reads the first frame's header (RFC 8878), since zstd reports a large window as damage."""
    head, chunks = peek(iter(chunks), 18)
    if head.startswith(b"\x28\xb5\x2f\xfd") and len(head) > 5:
        flags = head[4]
        if flags & 0x20:  # a single segment, whose window is all of its content
            start = 5 + (0, 1, 2, 4)[flags & 3]
            window = int.from_bytes(head[start : start + (1 << (flags >> 6))], "little")
        else:
            window = (8 + (head[5] & 7)) << (7 + (head[5] >> 3))
        if window > limits.ZSTD_WINDOW_BYTES:
            raise Malformed(
                f"the zstd file needs a window of {window // limits.MIB:,} MiB, "
                f"and the limit is {limits.ZSTD_WINDOW_BYTES // limits.MIB} MiB",
                "compress it with --long=27 or less, or unpack it with zstd -d --long=31",
            )
    yield from chunks


class _Member(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _GzipMember:
    """Gives zlib the interface that the other decompressors share."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
        self.eof = False
        self.needs_input = True
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        content = self._stream.decompress(self._stream.unconsumed_tail + data, max_length)
        self.eof = self._stream.eof
        self.needs_input = len(content) < max_length
        self.unused_data = self._stream.unused_data
        return content


def _library(name: str) -> tuple[Callable[[], _Member], type[Exception]]:
    if name == "gzip":
        return _GzipMember, zlib.error
    if name == "bzip2":
        import bz2

        return bz2.BZ2Decompressor, OSError
    if name == "xz":
        import lzma

        return lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, limits.XZ_MEMORY_BYTES), lzma.LZMAError
    zstd = importlib.import_module("compression.zstd")
    return zstd.ZstdDecompressor, zstd.ZstdError


def _unpack_members(
    chunks: Iterable[bytes], name: str, new_member: Callable[[], _Member], error: type[Exception]
) -> Generator[bytes, None, None]:
    # bz2.open and lzma.open take a damaged later member for trailing garbage, and ignore it.
    member = None
    padding_allowed = False  # zeros after a member, as tapes and block devices leave them
    for data in in_slices(chunks, _FEED_BYTES):
        while data or (member is not None and not member.needs_input):
            if member is None:
                if padding_allowed and data[0] == 0:
                    data = data.lstrip(b"\0")
                    continue
                member = new_member()
            try:
                content = member.decompress(data, limits.BLOCK_BYTES)
            except error as cause:
                raise _damaged(name, str(cause)) from None
            yield content
            data = b""
            if member.eof:
                data, member = member.unused_data, None
                padding_allowed = name != "zstd"
    if member is not None:
        raise _damaged(name, "it ends in the middle of the data")


def _unpack_with_zstd_program(chunks: Iterable[bytes]) -> Generator[bytes, None, None]:
    import subprocess
    import threading

    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(["zstd", "-dcq"], stdin=pipe, stdout=pipe, stderr=pipe)
    except (FileNotFoundError, PermissionError):
        raise Malformed(
            "the file is compressed with zstd, which this host cannot unpack",
            "install the zstd program on the host, or use Python 3.14 or later there",
        ) from None
    stdin, stdout, stderr = process.stdin, process.stdout, process.stderr
    assert stdin and stdout and stderr
    feeding_errors: list[Exception] = []

    def feed() -> None:
        try:
            with contextlib.suppress(BrokenPipeError), stdin:  # zstd's status says why it left
                for chunk in chunks:
                    stdin.write(chunk)
        except Exception as error:
            feeding_errors.append(error)

    feeder = threading.Thread(target=feed, daemon=True)
    feeder.start()
    try:
        yield from iter(lambda: stdout.read(limits.BLOCK_BYTES), b"")
        complaint = " ".join(stderr.read().decode(errors="replace").split())
        status = process.wait()
    finally:
        process.kill()
        process.wait()
        stdout.close()
        stderr.close()
        feeder.join()
    if feeding_errors:
        raise feeding_errors[0]
    if status < 0:  # not the file's fault, so worth another attempt
        raise Failure(f"the zstd program was killed by signal {-status}")
    if status:
        raise _damaged("zstd", complaint)


def _damaged(name: str, cause: str) -> Malformed:
    return Malformed(
        f"the {name} file is cut short or damaged ({cause})",
        "restore the file, or skip it with --allow-partial",
    )
