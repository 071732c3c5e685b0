"""The format `jsonl`: one JSON value on each line that is not blank."""

from __future__ import annotations

import json
import os
from functools import partial
from itertools import accumulate
from typing import Any, Callable, Iterator

from sshmr.worker.inputs import limits, text
from sshmr.worker.inputs.formats.lines import TextFormat
from sshmr.worker.inputs.model import MalformedLine
from sshmr.worker.inputs.reader import SplitReader
from sshmr.worker.shuffle.runs import count_lines, split_lines

BATCH_BYTES = 1 << 20  # parsed values can take thirty times the memory of their text
_MARK = int.from_bytes(os.urandom(7), "big")  # a number that no file holds
_OPENING = bytes.maketrans(b"{", b"[")
_NOT_OPENING_OR_LF = bytes(set(range(256)) - set(b"[{\n"))
_NOT_MARKS = bytes(set(range(256)) - set(b'[{}]"'))


class JsonLines(TextFormat):
    line_by_line = True

    def blocks(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
        return (block for block, _ in self._parsed(reader, chunks, _check))

    def batches(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[list[Any]]:
        return (values for _, values in self._parsed(reader, chunks, _parse))

    def _parsed(
        self, reader: SplitReader, chunks: Iterator[bytes], parse: Callable[[bytes], Any]
    ) -> Iterator[tuple[bytes, list[Any]]]:
        """Yields the lines of each block that are records, and their values."""
        chunks = text.in_slices(chunks, limits.PARSED_BYTES)
        for block in finished_lines(reader, chunks):
            if values := _parse_together(block):
                reader.advance_lines(len(values))
                yield block, values
                continue
            lines, numbers = [], []
            for line in split_lines(block):
                number = reader.lines + 1
                try:
                    if not line.isspace():
                        values.append(parse(line))
                        lines.append(line)
                        numbers.append(number)
                except ValueError as error:
                    reader.reject(number, *_complaint(line, error))
                reader.lines = number
            if lines:
                reader.advance(numbers)
                yield b"".join(lines), values


def finished_lines(reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields blocks of a JSON log's lines, less a last one that its writer is in the middle of.

    That is a line of a live file that has no LF and does not parse. The reader notes it.
    Under --skip-bad it is a bad record like any other.
    """
    is_live = reader.split["file"].get("live") and not reader.format.options.get("skip_bad")

    def is_finished(line: bytes) -> bool:
        try:
            if is_live and not line.isspace():
                _check(line.decode("utf-8-sig", "replace").encode())
        except ValueError:
            reader.skip("unfinished_lines", reader.lines + 1, "the line is still being written")
            return False
        except MalformedLine:
            pass  # it is too deep, and whoever parses it says so
        return True

    assert isinstance(reader.format, TextFormat)
    return map(text.without_boms, reader.format.line_blocks(reader, chunks, is_finished))


def _complaint(line: bytes, error: ValueError) -> tuple[str, str]:
    if isinstance(error, UnicodeDecodeError):
        return text.not_utf8(error)
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg}: column {error.pos + 1}"
    start = line[:80].decode(errors="replace").rstrip("\n")
    fix = "put one whole value on each line, or read a JSON document with --format whole"
    return f"a line is not JSON ({cause}): {start!r}", fix


def _parse_together(block: bytes) -> list[Any]:
    """Parses all the lines in one call. Returns no values if any line needs a look.

    A mark follows each line. If they alternate with the values, each line held exactly one.
    """
    if len(block) > BATCH_BYTES or _may_be_too_deep(block):
        return []
    try:
        items: list[Any] = json.loads("[" + block.decode().replace("\n", f",{_MARK},") + "0]")
    except (ValueError, RecursionError):
        return []
    return items[:-1:2] if items[1::2] == [_MARK] * count_lines(block) and len(items) % 2 else []


def _may_be_too_deep(lines: bytes) -> bool:
    return b"[" * (limits.JSON_DEPTH + 1) in lines.translate(_OPENING, _NOT_OPENING_OR_LF)


def _parse(line: bytes, **hooks: Any) -> Any:
    if len(line) > limits.JSON_DEPTH and _may_be_too_deep(line):
        marks = line.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
        brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])  # those outside strings
        depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
        if max(depths, default=0) > limits.JSON_DEPTH:
            message = f"a JSON value is nested more than {limits.JSON_DEPTH} levels deep"
            raise MalformedLine(message, "read the file as lines, and parse it in the mapper")
    return json.loads(line.decode(), **hooks)


_check = partial(_parse, object_hook=bool)  # drops each object once it is parsed, to save memory
