"""Gives a command its input as `CMD < FILE` does.

In `head -n1; sort`, head reads a whole buffer and seeks back to the end of its line. In a pipe it
cannot, and sort loses the rest. So stdin is a file: the input itself where that is large and holds
exactly the records, and otherwise a copy of them. A pipe saves that work where the only reader is
a filter, which cannot tell the difference, or a program whose copy would be large.
"""

from __future__ import annotations

import re
import shutil
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Iterator

from sshmr.worker.errors import Failure
from sshmr.worker.inputs.limits import BLOCK_BYTES, MIB
from sshmr.worker.inputs.model import InputFile
from sshmr.worker.inputs.planned import OpenFile, opened
from sshmr.worker.operators.shell_syntax import FILTER
from sshmr.worker.runtime.context import Context

SMALL_BYTES = 64 * MIB
_PROGRAM = re.compile(r"\S*(?:\b(?:python[\d.]*|perl|ruby|node|java|Rscript|php)|\.p[yl]|\.rb)")


@contextmanager
def stdin_for(
    context: Context, only_reader: str, blocks: Iterator[bytes], file: InputFile | None
) -> Iterator[int | Iterator[bytes]]:
    """Yields a file's descriptor, or the blocks for a pipe. They are all of `file`, if given."""
    if FILTER.match(only_reader):
        yield blocks
        return
    if file and file["size"] > SMALL_BYTES:
        with opened(file) as stored:
            same, different = _compare(stored, blocks)
            if not different and same == stored.status().st_size:
                yield stored.descriptor
                if same < stored.status().st_size:  # the next attempt finds it grown, and copies it
                    raise Failure("the input grew while the command was reading it")
                return
        blocks = chain(_first_bytes(file, same), [different], blocks)
    with tempfile.TemporaryFile(dir=context.scratch) as copy:
        for block in blocks:
            copy.write(block)
            context.steps += 1
            if copy.tell() > SMALL_BYTES and _is_program(only_reader.partition(" ")[0]):
                copy.seek(0)
                yield chain(iter(partial(copy.read, BLOCK_BYTES), b""), blocks)
                return
            if copy.tell() > SMALL_BYTES and copy.tell() > shutil.disk_usage(context.scratch).free:
                raise Failure(
                    "the command's input would fill the disk, as the file that it reads from",
                    next="if it reads its input once, write `cat | CMD`; or set a larger work_dir",
                )
        copy.seek(0)
        yield copy.fileno()


def _compare(stored: OpenFile, blocks: Iterator[bytes]) -> tuple[int, bytes]:
    """How far the blocks are the file's own bytes, and the first block that is not."""
    same = 0
    for block in blocks:
        if stored.at(same, len(block)) != block:
            return same, block
        same += len(block)
    return same, b""


def _first_bytes(file: InputFile, count: int) -> Iterator[bytes]:
    with opened(file) as stored:
        yield from stored.chunks(0, count)


def _is_program(name: str) -> bool:
    """Whether it is certainly no shell, whose commands could take turns at the input."""
    with suppress(OSError), open(name if name.startswith("./") else "", "rb") as file:
        return bool(re.match(rb"\x7fELF|#!.*(python|perl|ruby|node)", file.readline(200)))
    return bool(_PROGRAM.fullmatch(name))
