"""What every input format answers: how a file splits, and how its bytes become records."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterator

from sshmr.worker.errors import Refusal
from sshmr.worker.inputs.model import InputFormat
from sshmr.worker.inputs.planned import OpenFile
from sshmr.worker.inputs.text import codec_name

if TYPE_CHECKING:
    from sshmr.worker.inputs.reader import SplitReader

_OPTIONS = ("encoding", "delimiter", "header_line", "record_start")


class Format:
    """A subclass gives `blocks` and `batches`, and `seek_record` if its files can be split.

    Both get the split's unpacked bytes, and tell the reader of each batch before they yield it.
    """

    takes: tuple[str, ...] = ()  # which of _OPTIONS mean something to it
    unpacks = True  # compressed files are unpacked first
    whole_file = False  # a file is one record, so blocks are not lines
    line_by_line = False  # no line depends on another, so that other systems may cut the file
    by_argument = False  # a command gets the record as $1, and no input

    def __init__(self, options: InputFormat) -> None:
        for name in _OPTIONS:
            if options.get(name) is not None and name not in self.takes:
                flag = "--" + name.replace("_", "-")
                raise Refusal(
                    f"{flag} has no meaning for --format {options['name']}",
                    next=f"leave out {flag}, or name the files' format with --format",
                )
        self.options = options
        self.encoding = options.get("encoding")
        self.codec = codec_name(self.encoding)

    def blocks(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
        raise NotImplementedError

    def batches(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[list[Any]]:
        raise NotImplementedError

    def is_splittable(self, head: bytes) -> bool:
        """Whether an uncompressed file that starts with `head` may be cut between tasks."""
        return False

    def seek_record(self, file: OpenFile, offset: int) -> Iterator[int]:
        """Yields rising offsets. The last is the first record start from `offset` (above 0) on.

        The others let the caller stop or read on, however long the search takes.
        """
        yield file.size

    def owned_bytes(self, file: OpenFile, start: int, end: int) -> Iterator[bytes]:
        """The records that start in the range. Neighbours find their shared edge alike."""
        position = 0
        for position in self.seek_record(file, start) if start else [0]:
            if position >= end:
                return
        at_the_end = end == file.size == file.status().st_size
        for stop in [end] if at_the_end else self.seek_record(file, end):
            yield from file.chunks(position, stop)
            position = stop

    def lines_before(self, file: OpenFile, offset: int) -> int:
        """How many lines precede the split that starts at `offset`."""
        chunks = file.chunks(0, max(self.seek_record(file, offset)))
        return sum(chunk.count(b"\n") for chunk in self.counted_lines(chunks))

    def counted_lines(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """The bytes with an LF wherever this format sees the end of a line."""
        return chunks
