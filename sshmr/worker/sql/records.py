"""Turns a split into lines of valid UTF-8, one for each record, as DuckDB's input.

The readers of `inputs` do the reading. A CSV's row becomes its cells, escaped and between tabs.
"""

from __future__ import annotations

import codecs
import itertools
import json
import re
from typing import Iterator, Sequence

from sshmr.worker.inputs import SplitReader, limits
from sshmr.worker.inputs.formats.json_lines import finished_lines
from sshmr.worker.inputs.formats.lines import TextFormat
from sshmr.worker.inputs.formats.tables import Csv
from sshmr.worker.inputs.model import Malformed
from sshmr.worker.logs.access_layout import with_layout_checked
from sshmr.worker.logs.years import with_years
from sshmr.worker.sql.model import Reading

_JSON_SPACE = re.compile(r"\s*")
_LOG_STEPS = {"access": with_layout_checked, "syslog": with_years}


def text_blocks(reader: SplitReader, reading: Reading) -> Iterator[bytes]:
    """For every kind but CSV and Parquet. A byte that is not UTF-8 becomes \\xff, say."""
    if reading["kind"] == "json":
        return reader.read(_json_values)
    blocks = map(_as_valid_utf8, reader.blocks())
    return _LOG_STEPS[kind](reader, blocks) if (kind := reading["kind"]) in _LOG_STEPS else blocks


def _as_valid_utf8(block: bytes) -> bytes:
    return block if block.isascii() else block.decode("utf-8", "backslashreplace").encode()


def is_json_document(head: bytes) -> bool:
    """Whether a file that starts so is an array, or has values that span lines."""
    head = head[len(codecs.BOM_UTF8) :] if head.startswith(codecs.BOM_UTF8) else head
    first, _, rest = head.lstrip().partition(b"\n")
    if first.startswith(b"["):
        return not _is_json(first) or not rest.strip()
    # The first line of a log may be cut short, but then the second is whole.
    second = rest.lstrip().partition(b"\n")[0]
    is_whole = _is_json(first) or (second.startswith(b"{") and _is_json(second))
    return first.startswith(b"{") and bool(rest) and not is_whole and not first.endswith(b"}")


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _json_values(reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
    from sshmr.worker.shuffle.runs import count_lines

    assert isinstance(reader.format, TextFormat)
    if reader.split["start"] == 0:
        head = list(itertools.islice(chunks, 1))
        chunks = itertools.chain(head, chunks)
        if head and reader.format.codec == "utf-8" and is_json_document(head[0]):
            yield from _json_document(reader, chunks)
            return
    for block in finished_lines(reader, chunks):
        reader.advance_lines(count_lines(block))
        yield _as_valid_json_text(block)


def _as_valid_json_text(block: bytes) -> bytes:
    if block.isascii():
        return block
    try:
        block.decode()
    except UnicodeDecodeError:
        text = block.decode("utf-8", "surrogateescape")
        return re.sub("[\udc80-\udcff]", lambda m: f"\\\\x{ord(m[0]) - 0xDC00:02x}", text).encode()
    return block


def _json_document(reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Each item of an array at the top, or each value there, in bounded memory."""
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
            if (
                chunk
                and (end is None or end == len(text))
                and len(text) - start < limits.LINE_BYTES
            ):
                break
            if end is None:
                raise Malformed(
                    f"the text is not JSON: {text[start : start + 60]!r}", "repair the file", line
                )
            values.append(text[start:end].replace("\n", " ").replace("\r", " "))
            lines.append(line)
            line += text.count("\n", start, end)
            expected, position = "[" if expected == "[" else ",", end
        text = text[position:]
        tried = len(text)
        if values:
            reader.advance(lines)
            yield _as_valid_json_text("\n".join([*values, ""]).encode("utf-8", "surrogateescape"))
    if expected != "[":
        raise Malformed("the JSON array is never closed", "check that the file is whole", line)


def csv_blocks(reader: SplitReader, reading: Reading) -> Iterator[tuple[list[str], bytes]]:
    """Each block with the names of its cells. A file without rows gives one empty block."""
    last: Sequence[str] | None = None
    names: list[str] = []
    for header, block in reader.read(_csv_rows):
        if header != last:
            last, names = header, column_names(header, reading["names"] or ())
        yield names, block


def _csv_rows(reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[tuple[list[str], bytes]]:
    assert isinstance(reader.format, Csv)
    chunks, ahead = itertools.tee(chunks)
    lookahead = SplitReader(reader.split, reader.format.options)
    (layout,) = reader.format.layout(lookahead, ahead)
    del ahead  # or tee would keep all that follows
    yield layout.columns, b""
    for rows in reader.format.rows(reader, chunks):
        yield layout.columns, rows.as_tab_separated()


def column_names(header: Sequence[str], given: Sequence[str] = ()) -> list[str]:
    """As DuckDB names them: column3 for one without a name, and id_1 for a second id."""
    names: dict[str, str] = {}
    digits = len(str(len(header) - 1))
    for index, written in enumerate([*given[: len(header)], *header[len(given) :]]):
        stem = written or f"column{index:0{digits}}"
        candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(1)))
        name = next(name for name in candidates if name.lower() not in names)
        names[name.lower()] = name
    return list(names.values())


def rearranged(block: bytes, names: Sequence[str], wanted: Sequence[str]) -> bytes:
    """The rows with the `wanted` cells, which are empty where this file lacks the column."""
    have, want = [name.lower() for name in names], [name.lower() for name in wanted]
    if have == want[: len(have)]:
        missing = len(want) - len(have)
        return block.replace(b"\n", b"\t" * missing + b"\n") if missing else block
    cells = block[:-1].replace(b"\n", b"\t").split(b"\t")
    empty = [b""] * (len(cells) // len(have))
    columns = [cells[have.index(name) :: len(have)] if name in have else empty for name in want]
    return b"\n".join([*map(b"\t".join, zip(*columns)), b""])
