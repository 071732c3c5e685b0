"""For --sort time: finds whole records with their times. Only lines near a match are dated."""

from __future__ import annotations

from typing import Iterator

from sshmr.worker.grep.matching import Matcher
from sshmr.worker.inputs import SplitReader
from sshmr.worker.inputs.formats.lines import TextFormat
from sshmr.worker.logs.window import TimedRecord, stretches, window_test


def matching_records(
    matcher: Matcher, invert: bool, reader: SplitReader, chunks: Iterator[bytes]
) -> Iterator[list[TimedRecord]]:
    """Yields the window's records of which any line matches, or with `invert` none."""
    assert isinstance(reader.format, TextFormat)
    time_of = reader.format.times(reader.split["file"]["mtime_ns"])
    is_wanted = window_test(reader.format.options)
    for lines, dated in stretches(reader, reader.format.all_lines(reader, chunks), time_of):
        hits = matcher.lines([b"\n".join([*lines, b""])])
        found, end, matching = [], 0, set(hits)
        for start in range(len(lines)) if invert else hits:
            if start < end:
                continue
            end = start + 1
            while (time := time_of(dated[start])) is None and start:
                start -= 1
            while end < len(lines) and time_of(dated[end]) is None:
                end += 1
            if is_wanted(time) and invert == matching.isdisjoint(range(start, end)):
                text = b"\n".join(lines[start:end])
                found.append(TimedRecord(reader.lines + start + 1, time, text))
        reader.lines += len(lines)
        yield found
