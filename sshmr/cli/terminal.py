"""Writing to a terminal, where a file name, a key or a task's stderr must stay text."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

from sshmr.errors import JobFailed

# Controls other than tab and newline, marks that reorder text, and bytes that were no UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    def spelled(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"\\x{code & 0xFF:02x}" if code < 0x100 or code >> 8 == 0xDC else f"\\u{code:04x}"

    return _UNSAFE.sub(spelled, text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def say(text: str) -> None:
    with suppress(OSError):  # a closed terminal must not change how the job ends
        print(printable(text), file=sys.stderr)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        if count < 1024:
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def clock(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return (
        f"{minutes}:{rest:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
    )


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def write_results(blocks: Iterator[bytes], retry: str = "sshmr resume prints it again") -> None:
    """Bytes go to a pipe or a file unchanged. A reader that stops early, like head, is no error."""
    out = sys.stdout.buffer
    if out.isatty():
        blocks = (printable(block.decode(errors="surrogateescape")).encode() for block in blocks)
    try:
        out.writelines(blocks)
        out.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())  # or exiting flushes again
        if not isinstance(error, BrokenPipeError):
            raise JobFailed(f"cannot write the result: {error.strerror}", next=retry) from None


def write_lines(lines: Iterable[str]) -> None:
    """What a command was asked to show. It is safe to print, wherever it is sent first."""
    write_results((printable(line).encode() + b"\n" for line in lines), retry="")
