"""--split-lines: finds the offsets at which to cut a file after every nth record."""

from __future__ import annotations

from contextlib import suppress
from itertools import accumulate, islice
from typing import Iterator

from sshmr.worker.errors import BadInput
from sshmr.worker.host.storage import Stepping
from sshmr.worker.inputs import InputFile, InputFormat, SplitReader
from sshmr.worker.inputs.planned import opened
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.runs import count_lines

MAX_TASKS = 100_000


def find_cuts(context: Context, files: list[InputFile], records: int) -> list[list[int]]:
    return cuts_of(files, context.job["input_format"], records, context.stepping)


def cuts_of(
    files: list[InputFile], input_format: InputFormat, records: int, stepping: Stepping = iter
) -> list[list[int]]:
    """Returns each file's cuts. It stops looking once there are more than a job may have."""
    found: list[list[int]] = []
    room = MAX_TASKS
    for file in files:
        cuts: list[int] = []
        with suppress(BadInput):  # the map that meets the fault reports it
            lines = _first_lines(file, input_format, records, stepping)
            cuts += islice(_offsets(file, lines), room)
        found.append(cuts)
        room -= len(cuts)
    return found


def _first_lines(
    file: InputFile, input_format: InputFormat, records: int, stepping: Stepping
) -> Iterator[int]:
    """Yields the line at which each later task begins. A record may take several lines."""
    reader = SplitReader({"file": file, "start": 0, "end": file["size"]}, input_format)
    before, due = 0, records
    for _ in stepping(reader.blocks()):
        while due < reader.records:
            yield reader.batch_lines[due - before]
            due += records
        before = reader.records


def _offsets(file: InputFile, lines: Iterator[int]) -> Iterator[int]:
    wanted, line, position = next(lines, None), 1, 0  # `line` is the one that `position` is in
    with opened(file) as handle:
        for chunk in handle.chunks(0, file["size"]):
            last = line + count_lines(chunk)
            if wanted is not None and wanted <= last:
                ends = list(accumulate(len(piece) + 1 for piece in chunk.split(b"\n")))
                while wanted is not None and wanted <= last:
                    yield position + ends[wanted - line - 1]
                    wanted = next(lines, None)
            line, position = last, position + len(chunk)
