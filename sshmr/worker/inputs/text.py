"""Turns a stream of bytes into whole lines of UTF-8, and refuses files that are not text."""

from __future__ import annotations

import codecs
import itertools
import re
from collections import deque
from typing import Callable, Counter, Iterable, Iterator

from sshmr.worker.errors import Refusal
from sshmr.worker.inputs import limits
from sshmr.worker.inputs.model import Malformed, MalformedLine
from sshmr.worker.inputs.planned import OpenFile

# Codecs without shift states, in which the bytes of LF and CR mean nothing else.
ASCII_LINE_ENDS = re.compile(
    r"utf-8|ascii|iso8859|cp125|cp437|cp8[56]|cp9[345]|koi8|mac-|gb|big5|euc_|shift_jis|tis-620"
)
_MARKS = {  # UTF-32's first, since one of them starts with UTF-16's
    codecs.BOM_UTF32_LE: ("utf-32", "utf-32-le"),
    codecs.BOM_UTF32_BE: ("utf-32", "utf-32-be"),
    codecs.BOM_UTF16_LE: ("utf-16", "utf-16-le"),
    codecs.BOM_UTF16_BE: ("utf-16", "utf-16-be"),
    codecs.BOM_UTF8: ("utf-8",),
}
_BOM_AT_LINE_START = re.compile(rb"(?<![^\r\n])(?:\xef\xbb\xbf)+")
_CONTAINERS = {
    "a zip archive or a spreadsheet": re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0\xa1\xb1"),
    "a tar archive": re.compile(rb".{257}ustar(\x0000|  \0)", re.DOTALL),
    "a Parquet table": re.compile(rb"PAR1\x15"),
    "compressed twice, or with a method that sshmr does not read": re.compile(
        rb"\x1f[\x8b\x9d]|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh[1-9]1AY&SY|\x04\x22\x4d\x18|7z\xbc\xaf"
        rb"|\x5d\0\0|\x78\x9c|\x78\xda[^\x80-\xbf]|\x89LZO|\xff\x06\0\0sNaPpY"
    ),
}
LineTest = Callable[[bytes], bool]
_LF = re.compile(rb"\n")
_ANY_LINE_END = re.compile(rb"\r\n?|\n")
_NULS_AFTER_LF = re.compile(rb"\0(?<=\n\0)\0*")
_NULS_AFTER_ANY_LINE_END = re.compile(rb"\0(?<=[\r\n]\0)\0*")


def codec_name(encoding: str | None) -> str:
    if encoding is None:
        return "utf-8"
    try:
        "\n".encode(encoding)  # lookup alone also knows codecs that are not for text
    except (LookupError, ValueError):
        raise Refusal(
            f"unknown encoding {encoding!r}",
            next="give --encoding a name that Python knows, such as utf-16, latin-1 or cp1252",
        ) from None
    name = codecs.lookup(encoding).name
    return "utf-8" if name == "utf-8-sig" else name


def objection(head: bytes, encoding: str | None) -> Malformed | None:
    """Why a file that starts with `head` would be misread as lines of text, if it would."""
    for kind, signature in _CONTAINERS.items():
        if signature.match(head):
            return Malformed(
                f"the file is not text: it is {kind}",
                "unpack or export it first, or hand it to the mapper with --format bytes or path",
            )
    return encoding_objection(head, encoding)


def encoding_objection(head: bytes, encoding: str | None) -> Malformed | None:
    for mark, names in _MARKS.items():
        if head.startswith(mark):
            if codec_name(encoding) in names:
                return None
            message = f"the file is {names[0].upper()}, by its byte order mark"
            return Malformed(message, f"use --encoding {names[0]}")
    if encoding is None and b"\0" in head:
        for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
            if _reads_as(head, name):
                return Malformed(
                    f"the file looks like {name[:6].upper()}",
                    f"use --encoding {name}, or --encoding utf-8 if its NUL bytes are data",
                )
    return None


def _reads_as(head: bytes, wide_codec: str) -> bool:
    """Whether it is text in that codec. Narrow text would lose its ASCII and its line ends."""
    decoded = head.decode(wide_codec, "replace")
    mostly_ascii = len(decoded.encode("ascii", "ignore")) > max(1, len(decoded) // 2)
    return "\0" not in decoded and (mostly_ascii or decoded.count("\n") > head.count(b"\n") // 2)


def as_utf8(chunks: Iterator[bytes], encoding: str | None, starts_file: bool) -> Iterator[bytes]:
    """Yields the text as UTF-8 without a BOM. UTF-8 input passes through unchecked."""
    if starts_file:
        head = take(chunks, limits.HEAD_BYTES)
        if problem := objection(head[: limits.HEAD_BYTES], encoding):
            raise problem
        chunks = itertools.chain([head], chunks)
    if codec_name(encoding) != "utf-8":
        chunks = _transcode(chunks, codec_name(encoding))
    if starts_file:
        first = next(filter(None, chunks), b"")
        yield first[len(codecs.BOM_UTF8) :] if first.startswith(codecs.BOM_UTF8) else first
    yield from chunks


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def take(chunks: Iterator[bytes], size: int) -> bytes:
    """Joins the next chunks, until they hold at least `size` bytes or the stream ends."""
    taken = []
    for chunk in chunks:
        taken.append(chunk)
        if (size := size - len(chunk)) <= 0:
            break
    return b"".join(taken)


def in_slices(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    return (chunk[at : at + size] for chunk in chunks for at in range(0, len(chunk), size))


def _transcode(chunks: Iterable[bytes], codec: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(codec)()
    try:
        for chunk in chunks:
            state = decoder.getstate()
            try:
                yield decoder.decode(chunk).encode()
            except UnicodeError:
                # Deliver everything before the fault, so that the error names its line.
                decoder.setstate(state)
                for offset in range(len(chunk)):
                    yield decoder.decode(chunk[offset : offset + 1]).encode()
        yield decoder.decode(b"", final=True).encode()
    except UnicodeError as error:
        raise undecodable(codec, error) from None


def undecodable(codec: str, error: UnicodeError) -> MalformedLine:
    fix = "name the file's encoding with --encoding"
    if codec in ("utf-16", "utf-32"):
        fix += f"; without a byte order mark it is {codec}-le or {codec}-be"
    return MalformedLine(f"the text is not valid {codec} ({getattr(error, 'reason', error)})", fix)


def without_boms(block: bytes) -> bytes:
    """Drops each BOM that starts a line, as files that were joined have them."""
    if 0xEF in block and codecs.BOM_UTF8 in block:  # the search for one byte is far quicker
        return _BOM_AT_LINE_START.sub(b"", block)
    return block


def not_utf8(error: UnicodeDecodeError) -> tuple[str, str]:
    """What is wrong with a record, and the fix."""
    return (
        f"the text is not UTF-8: it has the byte 0x{error.object[error.start]:02x}",
        "name the file's encoding, such as --encoding cp1252",
    )


def seek_line(file: OpenFile, offset: int, cr_ends_line: bool) -> Iterator[int]:
    """Yields rising offsets. The last is the first line start from `offset` on, or the end."""
    line_end = _ANY_LINE_END if cr_ends_line else _LF
    for position in itertools.count(offset - 1, limits.SCAN_BYTES):
        window = file.at(position, limits.SCAN_BYTES + 1)  # the extra byte keeps a CRLF together
        found = line_end.search(window)
        if found and found.start() < limits.SCAN_BYTES:
            yield position + found.end()
            return
        if len(window) <= limits.SCAN_BYTES:
            yield max(offset, position + len(window))
            return
        yield position + limits.SCAN_BYTES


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
