"""Records that are read on a host without DuckDB, and computed on the coordinator's machine.

The host does all that depends on its files and its clock, with the readers that its own maps would
use. Each file arrives as a gzip of frames: its blocks of records, and then the reader's counts.
"""

from __future__ import annotations

import json
import operator
import zlib
from itertools import accumulate
from typing import Iterable, Iterator, List, Sequence, Tuple, TypedDict

from sshmr.worker.errors import BadInput, Damaged
from sshmr.worker.host.storage import chunks_of
from sshmr.worker.inputs import InputFormat, Split, SplitReader, archives
from sshmr.worker.inputs.model import Malformed, ReadNotes
from sshmr.worker.inputs.planned import opened
from sshmr.worker.inputs.reader import open_stored
from sshmr.worker.logs.zone import Zone
from sshmr.worker.runtime import protocol
from sshmr.worker.runtime.protocol import Frame

_LEVEL, _GZIP = 3, 16 + zlib.MAX_WBITS

Block = Tuple[List[str], bytes]  # records, with the names of their cells if they are of a CSV


class Clock(TypedDict):
    zone: Zone
    periods: list[tuple[int, int]]


def clock_of(splits: Sequence[Split]) -> Clock | None:
    """Returns the clock of the splits' hosts, which are all in one zone, if they are downloads."""
    if not (splits and "download" in splits[0]):
        return None
    with open_stored(splits[0]["download"]["clock"]) as file:
        clock: Clock = json.load(file)
    return clock


def packed(reader: SplitReader, blocks: Iterable[Block]) -> Iterator[bytes]:
    """Yields the gzip of the reader's blocks."""
    packer = zlib.compressobj(_LEVEL, wbits=_GZIP)
    yield from (packer.compress(protocol.encode(frame)) for frame in _frames(reader, blocks))
    yield packer.flush()


def _frames(reader: SplitReader, blocks: Iterable[Block]) -> Iterator[Frame]:
    """Yields a fault too, and does not raise it, since the query may not need that record."""
    file, lines_before = reader.split["file"], 0
    try:
        for names, block in blocks:
            lines = reader.batch_lines if block else ()
            steps = list(map(operator.sub, lines, [0, *lines]))  # which pack far better
            yield Frame("message", body=(names, steps, block))
        if reader.format.options.get("skip_bad") and file.get("skipped"):
            with opened(file) as handle:
                lines_before = reader.format.lines_before(handle, file["skipped"])
    except BadInput as fault:
        yield Frame("lost", body=(fault.message, fault.details))
    else:
        notes = reader.skipped, reader.bad_records, reader.doubts
        yield Frame("reply", body=(reader.records, lines_before, *notes))


def open_reader(split: Split, input_format: InputFormat, copy: str | None = None) -> SplitReader:
    if "download" in split:
        return Replay(split, input_format, split["download"]["copy"])
    return SplitReader(split, input_format, copy)


class Replay(SplitReader):
    """Gives what the reader on the file's host gave. A Parquet file is its `copy` as it is."""

    _lines_before = 0

    def replay(self) -> Iterator[Block]:
        for frame in self._stored_frames():
            if frame.kind == "message":
                names, steps, block = frame.body
                self.advance(list(accumulate(steps)))
                yield names, block
            elif frame.kind == "lost":
                message, details = frame.body
                raise BadInput(message, **details, host=self.split["download"]["host"])
            else:
                self.records, self._lines_before, skipped, bad_records, doubts = frame.body
                self.skipped.update(skipped)
                self.bad_records = [(line, reason) for line, reason in bad_records]
                self.doubts = [(line, reason) for line, reason in doubts]
                self.bytes_read = self.split["end"] - self.split["start"]

    def _stored_frames(self) -> Iterator[Frame]:
        decoder = protocol.Decoder()
        with open_stored(self.split["download"]["copy"]) as file:
            try:
                for chunk in archives.unpack(chunks_of(file), "gzip"):
                    yield from decoder.feed(chunk)
            except Malformed as error:
                raise Damaged(f"the downloaded records are damaged: {error.message}") from None

    def add_to(self, notes: ReadNotes, index: int) -> None:
        super().add_to(notes, index)
        if self._lines_before:
            notes["lines"].append((index, 0, self._lines_before))
