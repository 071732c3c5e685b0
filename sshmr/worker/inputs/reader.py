"""Reads a split's records, as bytes for a command or as objects for a Python mapper."""

from __future__ import annotations

import contextlib
from typing import Any, Generator, Iterator, Sequence

from sshmr.worker.errors import BadInput, Damaged
from sshmr.worker.inputs import archives, json_lines, limits, text
from sshmr.worker.inputs.model import InputFormat, Malformed, MalformedLine, Split
from sshmr.worker.inputs.planned import export
from sshmr.worker.shuffle.runs import count_lines


class SplitReader:
    """One pass over one split, by `blocks` or by `batches`.

    `copy` names a file that holds what `export` gave for the split, to be read in its place.
    A changed file or a damaged archive may show only at the end, so records count only once the
    iterator is exhausted.
    """

    def __init__(self, split: Split, input_format: InputFormat, copy: str | None = None) -> None:
        self.bytes_read = 0
        self.records = 0
        self._split = split
        self._format = input_format
        self._copy = copy
        self._lines_read = 0
        self._batch_lines: Sequence[int] = ()  # where each record of the current batch starts

    def blocks(self) -> Generator[bytes, None, None]:
        """Yield whole LF-ended lines, or for `whole` the file's bytes."""
        name = self._format["name"]
        with self._content() as chunks:
            if name == "whole":
                self.records = 1
                yield from _within_whole_limit(chunks)
            elif name == "csv":
                from sshmr.worker.inputs.tables import Table, as_tab_separated

                for rows, numbers in Table(
                    self._table(chunks), self._format["delimiter"]
                ).batches():
                    self._advance(numbers)
                    yield as_tab_separated(rows)
            elif name == "jsonl":
                for lines, _ in self._json(chunks):
                    yield "\n".join([*lines, ""]).encode()
            else:
                for block in self._lines(chunks):
                    self._advance_lines(count_lines(block))
                    yield block

    def batches(self) -> Generator[list[Any], None, None]:
        """Yield the records of one block at a time."""
        name = self._format["name"]
        with self._content() as chunks:
            if name == "whole":
                content = self._whole_text(chunks)
                self.records = 1
                yield [content]
            elif name == "csv":
                from sshmr.worker.inputs.tables import Table

                table = Table(self._table(chunks), self._format["delimiter"])
                for rows, numbers in table.batches():
                    self._advance(numbers)
                    yield table.as_dicts(rows)
            elif name == "jsonl":
                for _, values in self._json(chunks):
                    yield values
            else:
                for block in self._lines(chunks):
                    lines: list[Any] = (
                        block.split(b"\n")
                        if name == "raw"
                        else block.decode("utf-8", "surrogateescape").split("\n")
                    )
                    lines.pop()
                    self._advance_lines(len(lines))
                    yield lines

    def locate(self, index: int) -> str:
        """Where the split's record `index` (from 0) starts. It must be in the current batch."""
        if self._format["name"] == "whole":
            return "the whole file"
        position = index - (self.records - len(self._batch_lines))
        if not 0 <= position < len(self._batch_lines):
            return f"record {index + 1:,} after byte {self._split['start']:,}"
        return self._name_line(self._batch_lines[position])

    @contextlib.contextmanager
    def _content(self) -> Iterator[Iterator[bytes]]:
        """The unpacked bytes. Leaving closes the file and gives any error its place."""
        file = self._split["file"]
        with contextlib.ExitStack() as stack:
            chunks = stack.enter_context(contextlib.closing(self._stored_bytes()))
            if file["compression"]:
                unpacked = archives.unpack(chunks, file["compression"])
                chunks = stack.enter_context(contextlib.closing(unpacked))
            try:
                yield chunks
            except Malformed as error:
                place, line = file["path"], error.line
                if isinstance(error, MalformedLine) and self._format["name"] != "whole":
                    line = self._lines_read + 1
                if line is not None:
                    place += f", {self._name_line(line)}"
                raise BadInput(error.message, input=place, next=error.fix) from None

    def _stored_bytes(self) -> Generator[bytes, None, None]:
        # A line that crosses an edge is counted by the bytes on each side, so that splits add up.
        planned = self._split["end"] - self._split["start"]
        source = _read_copy(self._copy) if self._copy else export(self._split, self._format)
        with contextlib.closing(source):
            for chunk in source:
                self.bytes_read = min(planned, self.bytes_read + len(chunk))
                yield chunk
        self.bytes_read = planned

    def _text(self, chunks: Iterator[bytes], limit: int) -> Iterator[bytes]:
        utf8 = text.as_utf8(chunks, self._format["encoding"], self._split["start"] == 0)
        return text.whole_lines(utf8, cr_ends_line=True, limit=limit)

    def _lines(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        if self._format["name"] == "raw":
            return text.whole_lines(chunks, cr_ends_line=False, limit=limits.LINE_BYTES)
        return map(text.with_lf_endings, self._text(chunks, limits.LINE_BYTES))

    def _table(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        return map(text.without_boms, self._text(chunks, limits.ROW_BYTES))

    def _json(self, chunks: Iterator[bytes]) -> Iterator[tuple[list[str], list[Any]]]:
        for block in map(text.without_boms, self._lines(chunks)):
            lines, values, numbers = json_lines.parse(block, self._lines_read)
            self._lines_read += count_lines(block)
            if lines:
                self._advance(numbers)
                yield lines, values

    def _whole_text(self, chunks: Iterator[bytes]) -> str:
        content = b"".join(_within_whole_limit(chunks))
        encoding = self._format["encoding"]
        codec = text.codec_name(encoding)
        if encoding is None or codec != "utf-8":  # naming UTF-8 lets any binary file through
            problem = text.encoding_objection(content[: limits.HEAD_BYTES], encoding)
            if problem:
                raise problem
        try:
            return content.decode(codec, "surrogateescape" if codec == "utf-8" else "strict")
        except UnicodeError as error:
            raise text.undecodable(codec, error) from None

    def _advance(self, lines: Sequence[int]) -> None:
        self._batch_lines = lines
        self.records += len(lines)

    def _advance_lines(self, count: int) -> None:
        self._advance(range(self._lines_read + 1, self._lines_read + count + 1))
        self._lines_read += count

    def _name_line(self, line: int) -> str:
        start = self._split["start"]
        if start == 0:
            return f"line {line:,}"
        if self._copy is None:
            earlier = SplitReader({**self._split, "start": 0, "end": start}, self._format)
            with contextlib.suppress(BadInput), earlier._content() as chunks:
                line += sum(map(count_lines, earlier._lines(chunks)))
                return f"line {line:,}"
        return f"line {line:,} after byte {start:,}"


def _within_whole_limit(chunks: Iterator[bytes]) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > limits.WHOLE_BYTES:
            raise Malformed(
                f"the file holds more than {limits.WHOLE_BYTES // limits.MIB} MiB, "
                "the limit of --format whole",
                "read it with --format lines or raw, or cut it into smaller files",
            )
        yield chunk


def _read_copy(path: str) -> Generator[bytes, None, None]:
    try:
        with open(path, "rb") as copy:
            yield from iter(lambda: copy.read(limits.BLOCK_BYTES), b"")
    except OSError as error:
        # The user's file is not at fault, so --allow-partial must not skip it.
        raise Damaged(f"the uploaded input {path} cannot be read: {error.strerror}") from error
