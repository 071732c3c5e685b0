"""The standard streams."""

from __future__ import annotations

import os
import select
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

from sshmr.errors import Interrupted, JobFailed
from sshmr.wording import printable

if TYPE_CHECKING:
    from sshmr.inventory import Cluster
    from sshmr.job.options import Job


def open_missing_streams() -> None:
    """A closed stream is None, and print() would then send what is for stderr to stdout."""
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


def mention_stdin(job: Job, cluster: Cluster) -> None:
    """Says so where a job does not do with stdin what its user may expect."""
    if "-" in job.upload and os.isatty(0):
        say("reading the input from the terminal; Ctrl-D ends it")
    if job.names_input:
        return  # a job in a `while read` loop has a pipe that is not meant for it
    mode = os.fstat(0).st_mode
    if stat.S_ISFIFO(mode) or stat.S_ISREG(mode):
        note = "note: stdin is read only with --upload -"
        if any(host.inputs for host in cluster.hosts):
            note += "; this job reads the inventory's inputs"
        say(note)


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
    """Bytes go to a pipe or a file unchanged, and to a terminal as text that is safe to print."""
    if sys.stdout.isatty():
        blocks = (printable(block.decode(errors="surrogateescape")).encode() for block in blocks)
    for block in blocks:
        if not write_out(block, retry):
            return


def write_lines(lines: Iterable[str]) -> None:
    """What a command was asked to show. It is safe to print, wherever it is sent first."""
    write_results((printable(line).encode() + b"\n" for line in lines), retry="")


def _write_all(stream: TextIO, data: bytes) -> None:
    """Python's own layers drop the rest of a short write, or give up on a non-blocking pipe."""
    stream.flush()
    file = getattr(stream.buffer, "raw", stream.buffer)
    rest = memoryview(data)
    while rest:
        if (written := file.write(rest)) is None:
            select.select([], [file], [])
        rest = rest[written:]
