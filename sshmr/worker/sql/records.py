"""Turns a split into lines of valid UTF-8, one for each record, and pipes them into DuckDB.

The readers of `inputs` do the reading. A CSV's row becomes its cells, escaped and between tabs.
"""

from __future__ import annotations

import codecs
import itertools
import json
import re
from bisect import bisect_left
from functools import partial
from typing import Callable, Generator, Iterator, Sequence

from sshmr.worker.codec.escaping import escape
from sshmr.worker.inputs import Split, SplitReader, check_unchanged, limits
from sshmr.worker.inputs.formats.json_lines import finished_lines
from sshmr.worker.inputs.formats.lines import TextFormat
from sshmr.worker.inputs.formats.tables import Csv
from sshmr.worker.inputs.model import Malformed
from sshmr.worker.inputs.planned import opened
from sshmr.worker.inputs.reader import LINES_LOCATED
from sshmr.worker.logs.access_layout import with_layout_checked
from sshmr.worker.logs.years import with_years
from sshmr.worker.shuffle.runs import count_lines
from sshmr.worker.sql.download import Block, Replay
from sshmr.worker.sql.engine import PIPE, Row
from sshmr.worker.sql.model import Reading, TableScan

_JSON_SPACE = re.compile(r"\s*")
# A document is an array of objects, or has objects that span lines. The first line of a log may be
# cut short too, but then its second is whole.
_NO_WHOLE_LINE = rb"(?!\{.*\}[ \t\r]*$)"
_SPANNING = rb"%s\{.*\n\s*%s\S" % (_NO_WHOLE_LINE, _NO_WHOLE_LINE)
_JSON_DOCUMENT = re.compile(rb"(?m)(?:%s)?\s*(?:\[\s*[{\]]|%s)" % (codecs.BOM_UTF8, _SPANNING))
_BAD_BYTE = re.compile("[\udc80-\udcff]")
# DuckDB takes this for a header. It would drop a byte order mark from a first record.
FIRST_LINE = b"-\n"
USUAL_BLOCK_BYTES = 2 << 20
# A line is a cell of a CSV whose separator is \x01. These bytes cannot stand in such a cell.
# In a block that has any, each line is escaped, and starts with \x02 to say so.
_ESCAPES = ((b"\x02", b"\x02c"), (b"\x01", b"\x02b"), (b"\r", b"\x02a"))
_RESTORED = (
    "replace(replace(replace(line[2:], chr(2) || 'a', chr(13)), chr(2) || 'b', chr(1)), "
    "chr(2) || 'c', chr(2))"
)


def blocks(reader: SplitReader, reading: Reading) -> Generator[Block, None, None]:
    """Yields blocks of records, each with the names of its cells if it is of a CSV.

    A CSV without rows gives one empty block. In other text, a byte that is not UTF-8 becomes \\xff.
    """
    kind, names = reading["kind"], reading["names"] or ()
    if kind == "access":
        texts = (block for _, block in blocks(reader, {**reading, "kind": "lines"}))
        yield from (([], block) for block in with_layout_checked(reader, texts, names))
    elif isinstance(reader, Replay):
        yield from reader.replay()
    elif kind == "csv":
        yield from reader.read(partial(_csv_rows, names))
    elif kind in ("json", "log", "container"):
        parse = _json_values if kind == "json" else partial(_timed, kind)
        yield from (([], _as_utf8(block, "\\\\")) for block in reader.read(parse))
    else:
        texts = (_as_utf8(block, "\\") for block in reader.blocks())
        is_dated = kind == "syslog" and "time" in names and "with_years" not in reading["format"]
        yield from (([], block) for block in (with_years(reader, texts) if is_dated else texts))


def _timed(kind: str, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields blocks with a line for each record: its time, a space and its escaped text."""
    from sshmr.worker.logs.window import container_records, timed_records

    assert isinstance(reader.format, TextFormat)
    time_of = reader.format.times(reader.split["file"]["mtime_ns"])
    group = timed_records if kind == "log" else container_records
    for records in filter(None, group(reader, reader.format.all_lines(reader, chunks), time_of)):
        reader.advance([record.line for record in records])
        lines = (f"{time} {escape(text.decode('latin-1'))}\n" for _, time, text in records)
        yield "".join(lines).encode("latin-1")


def _as_utf8(block: bytes, backslash: str) -> bytes:
    """Writes each byte that is not UTF-8 as an escape, with the format's own `backslash`."""
    if block.isascii():
        return block
    try:
        block.decode()
    except UnicodeDecodeError:
        text = block.decode("utf-8", "surrogateescape")
        return _BAD_BYTE.sub(lambda m: f"{backslash}x{ord(m[0]) - 0xDC00:02x}", text).encode()
    return block


def starts_json_document(split: Split) -> bool:
    """Whether the split starts a file that could be cut, were it not one JSON document."""
    if split["start"] or "download" in split or not split["file"]["splittable"]:
        return False
    with opened(split["file"]) as file:
        return bool(_JSON_DOCUMENT.match(file.at(0, limits.BLOCK_BYTES)))


def _json_values(reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields blocks with one value on each line, whichever layout the file has."""
    assert isinstance(reader.format, TextFormat)
    if reader.split["start"] == 0:
        head = list(itertools.islice(chunks, 1))
        chunks = itertools.chain(head, chunks)
        if head and reader.format.codec == "utf-8" and _JSON_DOCUMENT.match(head[0]):
            if reader.format.has_window:
                raise Malformed("a window needs one object on each line", "put the time in a WHERE")
            yield from _json_document(reader, chunks)
            return
    for block in finished_lines(reader, chunks):
        reader.advance_lines(count_lines(block))
        yield block


def _json_document(reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields the items of an array at the top, or the values there, in bounded memory."""
    decode = json.JSONDecoder().raw_decode
    decoder = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
    text, line, tried = "", 1, 0
    expected = "["  # "[": a value or an array; "]": the first item; "v": an item; ",": a comma
    for chunk in itertools.chain(chunks, [b""]):
        text += decoder.decode(chunk, final=not chunk)
        if chunk and len(text) < 2 * tried:
            continue  # parsing a long value anew for each chunk would take quadratic time
        values: list[str] = []
        lines: list[int] = []
        position = 0
        while True:
            start = _JSON_SPACE.match(text, position).end()  # type: ignore[union-attr]
            line += text.count("\n", position, start)
            position, mark = start, text[start : start + 1]
            if not mark:
                break
            after = {"[[": "]", "]]": "[", ",]": "[", ",,": "v"}.get(expected + mark)
            if after:
                expected, position = after, start + 1
                continue
            try:
                end = decode(text, start)[1] if expected != "," else None
            except (ValueError, RecursionError):
                end = None
            if chunk and end in (None, len(text)) and len(text) - start < limits.LINE_BYTES:
                break  # the next chunk may complete it
            if end is None:
                found = text[start : start + 60]
                raise Malformed(f"the text is not JSON: {found!r}", "repair the file", line)
            values.append(text[start:end].replace("\n", " ").replace("\r", " "))
            lines.append(line)
            line += text.count("\n", start, end)
            expected, position = "[" if expected == "[" else ",", end
        text = text[position:]
        tried = len(text)
        if values:
            reader.advance(lines)
            yield "\n".join([*values, ""]).encode("utf-8", "surrogateescape")
    if expected != "[":
        raise Malformed("the JSON array is never closed", "check that the file is whole", line)


def _csv_rows(
    given: Sequence[str], reader: SplitReader, chunks: Iterator[bytes]
) -> Iterator[Block]:
    assert isinstance(reader.format, Csv)
    layout, batches = reader.format.table(reader, chunks)
    names = column_names(layout.columns, given)
    yield names, b""
    for rows in batches:
        yield names, rows.as_tab_separated()


def column_names(header: Sequence[str], given: Sequence[str] = ()) -> list[str]:
    """Names columns as DuckDB does: column3 for one without a name, and id_1 for a second id."""
    names: dict[str, str] = {}
    digits = len(str(len(header) - 1))
    for index, written in enumerate([*given[: len(header)], *header[len(given) :]]):
        stem = written or f"column{index:0{digits}}"
        candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(1)))
        name = next(name for name in candidates if name.lower() not in names)
        names[name.lower()] = name
    return list(names.values())


def _rearranged(block: bytes, names: Sequence[str], wanted: Sequence[str]) -> bytes:
    """Returns the rows with the `wanted` cells. One is empty if this file lacks its column."""
    have, want = [name.lower() for name in names], [name.lower() for name in wanted]
    if have == want[: len(have)]:
        missing = len(want) - len(have)
        return block.replace(b"\n", b"\t" * missing + b"\n") if missing else block
    cells = block[:-1].replace(b"\n", b"\t").split(b"\t")
    empty = [b""] * (len(cells) // len(have))
    columns = [cells[have.index(name) :: len(have)] if name in have else empty for name in want]
    return b"\n".join([*map(b"\t".join, zip(*columns)), b""])


class LongRecord(Exception):
    """DuckDB's buffer, which cannot grow, is too small for a record of so many bytes."""


def raw_sql(cells: int | None, numbered_files: bool, longest: int) -> str:
    """Returns the query over the pipe, whose lines are that many `cells`, or else are text."""
    names = ["line"] if cells is None else [f"c{index}" for index in range(max(1, cells))]
    columns = ", ".join(f"{name}: 'VARCHAR'" for name in names)
    size = max(longest, USUAL_BLOCK_BYTES) + 1024
    options = (
        f"delim = chr({1 if cells is None else 9}), quote = '', escape = '', new_line = '\\n', "
        f"skip = 1, header = false, auto_detect = false, buffer_size = {size}, "
        f"max_line_size = {size}"
    )
    items = "*"
    if cells is None:
        line = f"CASE WHEN starts_with(line, chr(2)) THEN {_RESTORED} ELSE line END AS line"
        items, options = f"* REPLACE ({line})", f"{options}, force_not_null = ['line']"
    if numbered_files:
        columns = f"file: 'INTEGER', {columns}"
    source = f"read_csv('{PIPE}', columns = {{{columns}}}, {options})"
    return f"SELECT {items}, row_number() OVER () AS row FROM {source}"


def escape_line_block(block: bytes) -> bytes:
    if not any(byte in block for byte, _ in _ESCAPES):
        return block
    for byte, escaped in _ESCAPES:
        block = block.replace(byte, escaped)
    return b"\x02" + block.replace(b"\n", b"\n\x02")[:-1]


def skips_bad(table: TableScan) -> bool:
    return bool(table["reading"]["format"].get("skip_bad") and table["checks"])


class Feed:
    """Pipes a map task's records into DuckDB, and remembers the file and line of each."""

    setup = ""

    def __init__(
        self,
        table: TableScan,
        readers: Sequence[SplitReader],
        longest: int,
        on_reading: Callable[[int], None],
    ) -> None:
        self._table, self._readers = table, readers
        self._longest, self._on_reading = longest, on_reading
        self._numbered = bool(table["per_file"]) or skips_bad(table)
        self._is_csv = table["reading"]["kind"] == "csv"
        self._open: SplitReader | None = readers[0] if readers else None
        self._batches: list[tuple[int, SplitReader, Sequence[int]]] = []  # last row, and lines

    def rows_of(self, _name: str, table: TableScan) -> str:
        sql = raw_sql(len(table["cells"]) if self._is_csv else None, self._numbered, self._longest)
        return sql if self._numbered else f"SELECT *, 0 AS file FROM ({sql})"

    def blocks(self) -> Iterator[bytes]:
        yield FIRST_LINE
        rows, limit = 0, self._longest
        for number, reader in enumerate(self._readers, 1):
            self._open = reader
            self._on_reading(number - 1)
            prefix = b"%d%s" % (number, b"\t" if self._is_csv else b"\x01")
            for names, block in blocks(reader, self._table["reading"]):
                if not self._is_csv:
                    block = escape_line_block(block)
                elif block:
                    block = _rearranged(block, names, self._table["cells"])
                else:
                    continue
                lines = reader.batch_lines
                if lines[-1] - lines[0] == len(lines) - 1:
                    lines = range(lines[0], lines[-1] + 1)
                rows += len(lines)
                self._batches.append((rows, reader, lines))
                if len(block) > limit and (size := max(map(len, block.split(b"\n")))) > limit:
                    raise LongRecord(size)
                if self._numbered:
                    block = prefix + block.replace(b"\n", b"\n" + prefix, len(lines) - 1)
                self._on_reading(number - 1)
                yield block
        self._open = None

    def finish(self, printed: list[Row]) -> bool:
        """Counts the bad rows that were skipped, and tells whether DuckDB left records unread."""
        if self._open and not self._open.copy:  # those that it did read must be the planned ones
            check_unchanged(self._open.split["file"])
        for row in (row for row in printed if "bad" in row):
            reader, checks = self._readers[row["_split"] - 1], self._table["checks"]
            reader.skipped["bad_records"] += row["bad"]
            reader.records -= row["bad"]
            found = [(self._line_of(n)[1], checks[which]["message"]) for n, which in row["first"]]
            reader.bad_records = sorted(reader.bad_records + found)[:LINES_LOCATED]
        return self._open is not None

    def locate(self, _split: int, row: int) -> tuple[SplitReader, str]:
        reader, line = self._line_of(row)
        return reader, reader.name_line(line)

    def _line_of(self, row: int) -> tuple[SplitReader, int]:
        """DuckDB numbers the rows from 1."""
        last_row, reader, lines = self._batches[bisect_left(self._batches, (row,))]
        return reader, lines[row - last_row - 1]
