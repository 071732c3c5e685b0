"""The standard streams."""

import os
import select
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TextIO

from sshmr.errors import Interrupted, JobFailed
from sshmr.wording import printable


def open_missing_streams() -> None:
    """Opens /dev/null for each closed stream, or print() would send stderr's text to stdout."""
    # In this order, each takes its own number. Results written to a closed stdout must still fail.
    for name, flags in (("stdin", os.O_RDONLY), ("stdout", os.O_RDONLY), ("stderr", os.O_WRONLY)):
        if getattr(sys, name) is None:
            mode = "r" if name == "stdin" else "w"
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))


def say(text: str) -> None:
    line = (printable(text) + "\n").encode(sys.stderr.encoding, "backslashreplace")
    with suppress(OSError):  # a closed terminal must not change how the job ends
        _write_all(sys.stderr, line)


def say_interrupted(interruption: BaseException | None) -> None:
    job_id = interruption.job_id if isinstance(interruption, Interrupted) else None
    say(f"interrupted; to continue: sshmr resume {job_id}" if job_id else "interrupted")


def write_out(data: bytes, retry: str = "") -> bool:
    """Writes every byte to stdout. False: the reader has stopped early, as head does."""
    try:
        _write_all(sys.stdout, data)
    except BrokenPipeError:
        return False
    except OSError as error:
        raise JobFailed(f"cannot write the result: {error.strerror}", next=retry) from None
    return True


def write_results(blocks: Iterator[bytes], retry: str = "sshmr resume prints it again") -> None:
    """Writes bytes to a pipe or a file unchanged, and to a terminal as printable text."""
    if sys.stdout.isatty():
        blocks = (printable(block.decode(errors="surrogateescape")).encode() for block in blocks)
    for block in blocks:
        if not write_out(block, retry):
            return


def write_lines(lines: Iterable[str]) -> None:
    """Writes lines to stdout as printable text, since a pipe may lead to a terminal too."""
    write_results((printable(line).encode() + b"\n" for line in lines), retry="")


def clipped(line: str, otherwise: int = sys.maxsize) -> str:
    """Cuts a line to the terminal's width, or if stdout is no terminal, to `otherwise`."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else otherwise
    return line if len(line) <= width else line[: width - 3] + "..."


def _write_all(stream: TextIO, data: bytes) -> None:
    """Writes past Python's buffers, which lose a short write's rest or fail on a full pipe."""
    stream.flush()
    file = getattr(stream.buffer, "raw", stream.buffer)
    rest = memoryview(data)
    while rest:
        if (written := file.write(rest)) is None:
            select.select([], [file], [])
        rest = rest[written:]
