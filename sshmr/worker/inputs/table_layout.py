"""Finds a table's separator and header from its first rows, or says why they cannot be told."""

from __future__ import annotations

import collections
import csv
import itertools
import re
from typing import NamedTuple

from sshmr.worker.inputs.model import Malformed

SAMPLE_LINES = 200

_FEW_TITLES = 4
_SEPARATORS = ",;\t|"
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]+', re.IGNORECASE)
_NUMBER_OR_DATE = re.compile(r"\s*[-+]?\d[\d.,:/ -]*")
_YEAR = re.compile(r"(19|20)\d\d")


class Layout(NamedTuple):
    separator: str
    spaced: bool  # written as "a, b, c"
    lines_above_header: int


class _Row(NamedTuple):
    line: int
    cells: list[str]
    after_gap: bool  # an empty row comes before it


def find_layout(lines: list[str], separator: str | None) -> Layout:
    declared = _DECLARATION.fullmatch(lines[0]) if lines else None
    if declared:
        separator = separator or declared[1]
        lines = ["\n", *lines[1:]]
    certain = separator is not None
    separator = separator or _find_separator(lines)
    rows, _ = _parse(lines, separator, strict=False)
    if not rows:
        return Layout(separator, False, len(lines))
    if len(rows) > 2 and all(row.after_gap for row in rows[1:]):
        # In a double-spaced file, an empty row sets nothing apart.
        rows = [row._replace(after_gap=False) for row in rows]
    header = rows[_header_index(rows, certain or separator == ",")]
    return Layout(separator, separator != " " and _is_spaced(header), header.line - 1)


def is_filled(cells: list[str]) -> bool:
    return bool("".join(cells).strip())


def without_empty_end(cells: list[str]) -> list[str]:
    length = len(cells)
    while length and not cells[length - 1].strip():
        length -= 1
    return cells[:length]


def _parse(lines: list[str], separator: str, strict: bool) -> tuple[list[_Row], bool]:
    """The rows that are not empty, and whether broken quoting ended them early."""
    reader = csv.reader(lines, delimiter=separator, strict=strict)
    rows: list[_Row] = []
    line, after_gap = 1, False
    try:
        for cells in reader:
            filled = is_filled(cells)
            if filled:
                rows.append(_Row(line, cells, after_gap))
            line, after_gap = reader.line_num + 1, not filled
    except csv.Error:
        return rows, reader.line_num < len(lines)  # the sample may end inside quotes
    return rows, False


def _usual_width(rows: list[_Row]) -> int:
    counts = collections.Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _find_separator(lines: list[str]) -> str:
    """The one separator that gives the most regular table."""
    misfits = {}
    for separator in _SEPARATORS:
        rows, _ = _parse(lines, separator, strict=False)
        if rows and max(len(rows[0].cells), _usual_width(rows)) > 1:
            width = max(2, _usual_width(rows))
            _, broken = _parse(lines, separator, strict=True)
            misfits[separator] = (sum(len(row.cells) != width for row in rows), broken)
    best = [separator for separator in misfits if misfits[separator] == min(misfits.values())]
    if len(best) > 1:
        raise Malformed(
            f"the table's separator could be {' or '.join(map(repr, best))}",
            "name it with --delimiter",
        )
    return best[0] if best else ","


def _header_index(rows: list[_Row], separator_is_certain: bool) -> int:
    if len(rows) == 1:
        return 0
    if _usual_width(rows) == 1 and len(rows[0].cells) == 1:
        if len(rows) > 2 and rows[1].after_gap and " " in rows[0].cells[0].strip():
            raise _title_or_header(rows[0])
        return 0
    index = _count_titles(rows)
    header, body = rows[index], rows[index + 1 :]
    if index == 0:
        if _may_be_a_wide_title(header, body) or _has_a_later_header(header, body):
            raise _title_or_header(header)
        return 0
    if _may_be_records(rows[:index], body):
        raise _title_or_header(rows[0])
    if header.after_gap and all(_is_title(row, header) for row in rows[:index]):
        return index
    # Otherwise the "title" may be the header of one column, or of rows with too many cells.
    if _has_numbers(header) or (_is_spaced(header) and not any(map(_has_numbers, body))):
        raise _title_or_header(rows[0])
    if index > 1 and body and _is_title(body[0], header):  # one column, with a note beside it
        raise _title_or_header(rows[0])
    # Numbers below it show a row to be the header. Without them, so may be "Name" or "Name,".
    may_be_header = len(rows[0].cells) == 2 or (
        len(rows[0].cells) == 1 and not separator_is_certain
    )
    if may_be_header and not any(map(_has_numbers, body)):
        raise _title_or_header(rows[0])
    return index


def _may_be_records(titles: list[_Row], body: list[_Row]) -> bool:
    """As a table would be that has a wider block of notes below it."""
    wide = [row for row in titles if len(without_empty_end(row.cells)) > 1]
    numbered = [row for row in titles if _NUMBER_OR_DATE.fullmatch(row.cells[0])]
    return (
        len(numbered) > 1
        or len(titles) > max(len(body), _FEW_TITLES)
        or len(wide) > max(len(body), 1)
        or (sum(map(_has_numbers, wide)) > 1 and not any(map(_has_numbers, body)))
    )


def _may_be_a_wide_title(first: _Row, body: list[_Row]) -> bool:
    """As "Exported,2024-05-01" or "Sales, May" would be above a table of two columns."""
    second = body[0]
    if _has_numbers(second):
        return False
    if _is_spaced(first) and not _is_spaced(second):
        is_prose = " " in first.cells[0] or _has_numbers(first)
        return is_prose or second.after_gap or any(map(_has_numbers, body))
    return second.after_gap and _has_numbers(first)


def _has_a_later_header(first: _Row, body: list[_Row]) -> bool:
    """An early row that is set apart, and has words above a column of numbers."""
    for index, row in enumerate(body[: 2 * _FEW_TITLES]):
        if row.after_gap and row.cells != first.cells and not _has_numbers(row):
            columns = zip(row.cells, *(below.cells for below in body[index + 1 :]))
            for name, *cells in columns:
                if name.strip() and cells and all(map(_NUMBER_OR_DATE.fullmatch, cells)):
                    return True
    return False


def _count_titles(rows: list[_Row]) -> int:
    """Titles are rows of one cell, or any short rows that an empty row sets apart."""
    widest = max(len(without_empty_end(row.cells)) for row in rows)
    usual = _usual_width(rows)
    for index, row in enumerate(rows):
        width = len(without_empty_end(row.cells))
        if width >= min(usual, widest) and not (index + 1 < len(rows) and _is_title(row, rows[-1])):
            if index and row.after_gap and not _has_numbers(row):
                return index
            break
    if widest == 1:
        return 0
    return len(list(itertools.takewhile(lambda row: _is_title(row, rows[-1]), rows[:-1])))


def _is_title(row: _Row, table_row: _Row) -> bool:
    filled = [cell for cell in row.cells if cell.strip()]
    if len(filled) == 1:
        return bool(row.cells[0].strip()) or len(row.cells) > 2  # pandas writes ",value"
    # A sentence with commas in it, above a table that has no spaces after its separators.
    is_sentence = _is_spaced(row) and " " in row.cells[0] and not _is_spaced(table_row)
    return is_sentence and len(row.cells) != len(table_row.cells)


def _is_spaced(row: _Row) -> bool:
    later = without_empty_end(row.cells)[1:]
    return bool(later) and all(cell.startswith(" ") for cell in later)


def _has_numbers(row: _Row) -> bool:
    """A run of years does not count, since those name columns."""
    numbers = list(filter(_NUMBER_OR_DATE.fullmatch, row.cells))
    if len(numbers) > 2 and all(map(_YEAR.fullmatch, numbers)):
        return any(int(b) != int(a) + 1 for a, b in zip(numbers, numbers[1:]))
    return bool(numbers)


def _title_or_header(row: _Row) -> Malformed:
    return Malformed(
        f"cannot tell whether the row that starts {row.cells[0][:40]!r} is a title or the header",
        "remove a title; give a header one name for each column; or set --delimiter",
        row.line,
    )
