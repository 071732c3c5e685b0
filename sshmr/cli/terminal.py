"""Writing to stdout and stderr."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

from sshmr.errors import Interrupted, JobFailed
from sshmr.wording import printable


def open_missing_streams() -> None:
    """A closed stream is None, and print() would then send what is for stderr to stdout."""
    # In this order, each takes its own number. Results written to a closed stdout must still fail.
    for name, flags in (("stdin", os.O_RDONLY), ("stdout", os.O_RDONLY), ("stderr", os.O_WRONLY)):
        if getattr(sys, name) is None:
            mode = "r" if name == "stdin" else "w"
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))


def say(text: str) -> None:
    with suppress(OSError):  # a closed terminal must not change how the job ends
        print(printable(text), file=sys.stderr)


def say_interrupted(interruption: BaseException | None) -> None:
    job_id = interruption.job_id if isinstance(interruption, Interrupted) else None
    say(f"interrupted; to continue: sshmr resume {job_id}" if job_id else "interrupted")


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
