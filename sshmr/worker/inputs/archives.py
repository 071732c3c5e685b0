"""Recognises compressed files by content and unpacks them in bounded memory."""

from __future__ import annotations

import contextlib
import importlib
import re
import zlib
from typing import Any, Callable, Generator, Iterable

from sshmr.worker.errors import Failure
from sshmr.worker.inputs import limits
from sshmr.worker.inputs.model import Malformed
from sshmr.worker.inputs.text import in_slices, take

_KINDS = {  # the signature, the suffix, and how a whole file starts
    "gzip": (re.compile(rb"\x1f\x8b"), ".gz", b"\x1f\x8b"),
    # "BZh" alone could start a text.
    "bzip2": (re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"), ".bz2", b"BZh91AY&SY"),
    "xz": (re.compile(rb"\xfd7zXZ"), ".xz", b"\xfd7zXZ"),
    "zstd": (re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), ".zst", b"\x28\xb5\x2f\xfd"),
}
# Decompressors copy their unused input on every call, so they get little at a time.
_FEED_BYTES = 32 << 10


def recognise(head: bytes, path: str) -> str | None:
    """Names the compression of a file that starts with `head`."""
    for name, (signature, _, _) in _KINDS.items():
        if signature.match(head):
            return name
    # An archive cut or damaged inside its signature must fail, not pass as a line of text.
    for name, (_, suffix, start) in _KINDS.items():
        is_named = head and path.endswith(suffix)
        if is_named and (b"\0" in head or start.startswith(re.sub(rb"^BZh[1-8]", b"BZh9", head))):
            return name
    return None


def unpack(chunks: Iterable[bytes], name: str) -> Generator[bytes, None, None]:
    """Yields the content of every member, in blocks."""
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
        while block := take(pieces, limits.BLOCK_BYTES):
            yield block


def _library(name: str) -> tuple[Callable[[], Any], type[Exception]]:
    """Returns what makes a decompressor for one member, and the error that it raises."""
    if name == "gzip":
        return lambda: zlib.decompressobj(16 + zlib.MAX_WBITS), zlib.error
    if name == "bzip2":
        return importlib.import_module("bz2").BZ2Decompressor, OSError
    if name == "xz":
        lzma = importlib.import_module("lzma")
        return lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, limits.XZ_MEMORY_BYTES), lzma.LZMAError
    zstd = importlib.import_module("compression.zstd")
    return zstd.ZstdDecompressor, zstd.ZstdError


def _unpack_members(
    chunks: Iterable[bytes], name: str, new_member: Callable[[], Any], error: type[Exception]
) -> Generator[bytes, None, None]:
    # bz2.open and lzma.open take a damaged later member for trailing garbage, and ignore it.
    member = None
    padding_allowed = False  # zeros after a member, as tapes and block devices leave them
    for data in in_slices(chunks, _FEED_BYTES):
        has_more = False  # the member's output was cut off at a block
        while data or has_more:
            if member is None:
                if padding_allowed and data[0] == 0:
                    data = data.lstrip(b"\0")
                    continue
                member = new_member()
            try:
                content = member.decompress(data, limits.BLOCK_BYTES)
            except error as cause:
                raise _unreadable(name, str(cause)) from None
            yield content
            data = getattr(member, "unconsumed_tail", b"")  # all but zlib keep it themselves
            has_more = len(content) == limits.BLOCK_BYTES and not member.eof
            if member.eof:
                data, member = member.unused_data, None
                padding_allowed = name != "zstd"
    if member is not None:
        raise _unreadable(name, "it ends in the middle of the data")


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
                stdin.writelines(chunks)
        except Exception as error:
            feeding_errors.append(error)

    feeder = threading.Thread(target=feed, daemon=True)
    feeder.start()
    with process:
        try:
            yield from iter(lambda: stdout.read(limits.BLOCK_BYTES), b"")
            complaint = " ".join(stderr.read().decode(errors="replace").split())
            status = process.wait()
        finally:
            process.kill()
            feeder.join()
    if feeding_errors:
        raise feeding_errors[0]
    if status < 0:  # not the file's fault, so worth another attempt
        raise Failure(f"the zstd program was killed by signal {-status}")
    if status:
        raise _unreadable("zstd", complaint)


def _unreadable(name: str, cause: str) -> Malformed:
    if "Frame requires too much memory" in cause:
        limit = limits.ZSTD_WINDOW_BYTES // limits.MIB
        return Malformed(
            f"the zstd file needs too large a window: the limit is {limit} MiB",
            "compress it with --long=27 or less, or unpack it with zstd -d --long=31",
        )
    return Malformed(
        f"the {name} file is cut short or damaged ({cause})",
        "restore the file, or skip it with --allow-partial",
    )
