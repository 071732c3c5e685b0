"""Writing to a terminal, where a file name, a key or a task's stderr must stay text."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator

from sshmr.errors import JobFailed

# Controls other than tab and newline, marks that reorder text, and bytes that were no UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    def spelled(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"\\x{code & 0xFF:02x}" if code < 0x100 or code >> 8 == 0xDC else f"\\u{code:04x}"

    return _UNSAFE.sub(spelled, text)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        if count < 1024:
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def write_results(blocks: Iterator[bytes]) -> None:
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
            raise JobFailed(
                f"cannot write the result: {error.strerror}", next="sshmr resume prints it again"
            ) from None
