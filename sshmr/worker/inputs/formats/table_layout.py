"""Finds a table's separator and header from its first rows, or says why they cannot be told.

The header is the first row that is as wide as the table. The rows above it are titles, which are
skipped only on plain evidence: an empty row below them or, for titles of one cell, a header of
words over a column of numbers or dates. Anything else is refused, and --header-line settles it.
So is a header that looks like a record, since the table may have no header.
"""

from __future__ import annotations

import collections
import csv
import re
from functools import partial
from typing import TYPE_CHECKING, Iterable, Iterator, NamedTuple

from sshmr.worker.inputs import limits
from sshmr.worker.inputs.model import InputFormat, Malformed

if TYPE_CHECKING:
    from _csv import Reader
SAMPLE_LINES = 200

_TITLE_ROWS = 10  # how far down a second candidate for the header is looked for
_SEPARATORS = ",;\t|"
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]+', re.IGNORECASE)
_NUMBER_OR_DATE = re.compile(r"\s*[-+$€£]?\.?\d[\d.,:/ TZeE+%-]*")
_DATE = re.compile(r"\d([-/.])\d+\1\d|\d:\d")
_YEAR = re.compile(r"\s*(19|20)\d\d")


class Dialect(NamedTuple):
    """How a table quotes its cells and marks its comments, as DuckDB means them."""

    quote: str = '"'  # empty where no cell is quoted
    escape: str = ""  # inside quotes, makes the next character text. A doubled quote is always text
    comment: str = ""  # outside quotes, ends the line

    @classmethod
    def of(cls, options: InputFormat) -> Dialect:
        quote, escape = options.get("quote"), options.get("escape", "")
        quote = '"' if quote is None else quote
        return cls(quote, "" if escape == quote else escape, options.get("comment", ""))

    def matters_in(self, block: bytes) -> bool:
        """Whether the usual dialect could read these lines otherwise."""
        marks = self.escape + self.comment + ("" if self.quote == '"' else self.quote + '"')
        return any(mark.encode() in block for mark in marks)

    def is_comment(self, line: str) -> bool:
        return bool(self.comment) and line.startswith(self.comment)

    def reader(self, lines: Iterable[str], separator: str, spaced: bool, strict: bool) -> Reader:
        """Parses lines that keep their endings. A comment's line is an empty row."""
        if self.escape or self.comment:
            lines = self._plain(lines, separator, spaced)
        return csv.reader(
            lines,
            delimiter=separator,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=spaced,
            strict=strict,
        )

    def _plain(self, lines: Iterable[str], separator: str, spaced: bool) -> Iterator[str]:
        r"""Drops the comments, and doubles each escaped quote.

        The csv module knows no comments, and its own escape would also take the \ out of C:\dir.
        """
        quote, escape, comment = (re.escape(mark) or "(?!)" for mark in self)
        text = f"[^{re.escape(self.quote + self.escape)}]*" if self.quote else ""
        opening = f"(?:^|(?<={re.escape(separator)})){' *' * spaced}{quote}"
        inside = f"{text}(?:(?:{escape}.|{quote}{quote}){text})*"
        token = re.compile(
            f"({opening})({inside})(?:({quote})(?: *(?={comment}))?)?|{comment}[^\r\n]*", re.DOTALL
        )
        escaped = re.compile(f"{escape}(.)", re.DOTALL)
        reopening = ""  # the quote, where the line before ended inside a cell

        def rewrite(found: re.Match[str]) -> str:
            nonlocal reopening
            start, cell, end = found.groups("")
            reopening = self.quote if start and not end else ""
            if self.escape and self.escape in cell:
                cell = escaped.sub(lambda pair: pair[1] * (2 if pair[1] == self.quote else 1), cell)
            return start + cell + end

        for line in lines:
            added = reopening
            yield token.sub(rewrite, added + line)[len(added) :]


class Layout(NamedTuple):
    separator: str
    spaced: bool  # written as "a, b, c"
    titles: list[list[str]]  # the rows above the header that are not empty
    header: list[str]  # its cells as written; none in an empty file
    header_line: int
    lines: int  # up to the end of the header
    width: int
    subheader_line: int = 0  # of a first record that may be units, or more of the header

    @property
    def columns(self) -> list[str]:
        return [name.strip() for name in self.header[: self.width]]


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]
    spaced: bool
    after_gap: bool  # an empty row comes before it


def find_layout(lines: Iterator[str], options: InputFormat) -> Layout:
    """Finds the layout from the first lines. Those that the options skip are not parsed."""
    dialect, separator = Dialect.of(options), options.get("delimiter")
    header_line = options.get("header_line")  # 0: the table has no header
    skip = header_line - 1 if header_line else options.get("skip")
    above, sample = _sample(lines, skip or 0, dialect)
    if skip != 0 and (declared := _DECLARATION.fullmatch(next(iter(above or sample), ""))):
        separator = separator or declared[1]
        above = above or [sample.pop(0)]
    is_empty = not "".join(above + sample).strip()
    sample = ["\n"] * len(above) + sample
    separator = separator or _find_separator(sample, dialect)
    if options.get("quote", '"') is None and _has_single_quotes("".join(sample), separator):
        fix = "give quote = '''' to take those off, or quote = '\"' to keep them"
        raise Malformed("the table has cells in single quotes", fix)
    rows, _ = _parse(sample, separator, dialect, strict=False)
    if header_line and not is_empty and (not rows or rows[0].line != header_line):
        message = f"line {header_line:,} cannot be the header: it is empty or past the end"
        raise Malformed(message, "for --header-line, count the lines from 1, with the empty ones")
    if not rows:
        return Layout(separator, False, [], [], 0, len(sample), 0)
    index = _header_index(rows, options) if header_line is None and skip is None else 0
    header, body = rows[index], rows[index + 1 :]
    if header_line == 0 or (index == 0 and not _is_header(header, body, options)):
        width = _usual_width(rows, options.get("null_padding", False))
        width = _fit_to_names(width, width, options)
        top = len(above) if header_line == 0 else header.line - 1
        return Layout(separator, False, [], [""] * width, 0, top, width)
    above += sample[len(above) : header.line - 1]
    parse = partial(dialect.reader, separator=separator, spaced=header.spaced, strict=False)
    titles = list(filter(filled_width, (cells for line in above for cells in parse([line]))))
    cells = next(parse(sample[header.line - 1 :]))
    width = filled_width(cells)
    if header_line or "given_names" in options:  # a column without a name counts if it has values
        width = max(filled_width(row.cells) for row in rows[index:])
        width = width if options.get("null_padding") else min(len(cells), width)
    width = _fit_to_names(width, len(cells), options)
    cells += [""] * (width - len(cells))
    layout = Layout(separator, header.spaced, titles, cells, header.line, header.last_line, width)
    if len(body) > 2 and _names_numbers(body[0], body[1:]):
        return layout._replace(subheader_line=body[0].line)
    return layout


def _has_single_quotes(text: str, separator: str) -> bool:
    """Whether DuckDB would take ' for the quote: it encloses cells, and starts no others."""
    start, end = f"(?m)(?:^|(?<={re.escape(separator)})) *", rf"(?={re.escape(separator)}|\r?$)"
    others, count = re.subn(rf"{start}'(?:[^'\\]|\\.|'')*'{end}", "", text)
    return count > 0 and not re.search(f"{start}['\"]", others)


def _fit_to_names(width: int, cells: int, options: InputFormat) -> int:
    """The width of a table whose rows have that many `cells`, with each column that is named."""
    given = options.get("given_names", 0)
    if given > cells and not options.get("null_padding"):
        message = f"the query names {given} columns, but the table has {cells}"
        raise Malformed(message, "check names, columns and delim, or give null_padding = true")
    return max(width, given)


def _is_header(row: _Row, below: list[_Row], options: InputFormat) -> bool:
    doubtful = options.get("doubtful_header", "header" if options.get("header_line") else "error")
    if doubtful == "header" or not _looks_like_a_record(row, below):
        return True
    if doubtful == "record":
        return False
    message = f"the row that starts {row.cells[0][:40]!r} may be the header or the first record"
    fix = f"give --header-line {row.line}; if the table has none, --header-line 0"
    raise Malformed(message, f"if it is the header, {fix}", row.line)


def _numeric_columns(row: _Row, below: list[_Row]) -> Iterator[tuple[str, list[str]]]:
    """Yields each filled cell that has only numbers or dates below it, if anything, with those."""
    width = filled_width(row.cells)
    records = [one.cells for one in below if len(one.cells) >= width and one.cells != row.cells]
    for name, *cells in zip(row.cells, *records):
        values = [cell for cell in cells if cell.strip()]
        if name.strip() and all(map(_NUMBER_OR_DATE.fullmatch, values)):
            yield name, values


def _looks_like_a_record(row: _Row, below: list[_Row]) -> bool:
    """Whether it has numbers or dates wherever the rows below have nothing else."""
    alike, years = 0, []
    for name, values in _numeric_columns(row, below):
        if not _NUMBER_OR_DATE.fullmatch(name):
            if values:
                return False
        elif values and _DATE.search(name) and not any(map(_DATE.search, values)):
            return False
        elif _YEAR.fullmatch(name) and not (values and all(map(_YEAR.fullmatch, values))):
            years.append(name)
        else:
            alike += 1
    return alike > 0 or len(set(years)) == 1  # several years name columns, and one may be a number


def filled_width(cells: list[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip(" \t"):
        width -= 1
    return width


def _sample(lines: Iterator[str], skip: int, dialect: Dialect) -> tuple[list[str], list[str]]:
    """The lines that are skipped, and the first of the others."""
    above: list[str] = []
    sample: list[str] = []
    size = filled = 0
    for line in lines:
        (above if skip else sample).append(line)
        if dialect.is_comment(line):
            continue
        if skip:
            skip -= 1
            continue
        size += len(line)
        filled += bool(line.strip(_SEPARATORS + ' "\r\n'))
        if filled >= SAMPLE_LINES or (size >= limits.MIB and filled):
            break
    return above, sample


def _parse(
    lines: list[str], separator: str, dialect: Dialect, strict: bool
) -> tuple[list[_Row], bool]:
    """The rows that are not empty, and whether broken quoting ended them early."""
    reader = dialect.reader(lines, separator, separator != " ", strict)
    rows: list[_Row] = []
    line, after_gap = 1, False
    try:
        for cells in reader:
            if filled := filled_width(cells):
                spaced = _is_spaced(lines[line - 1], separator)
                rows.append(_Row(line, reader.line_num, cells, spaced, after_gap))
            after_gap = after_gap if dialect.is_comment(lines[line - 1]) else not filled
            line = reader.line_num + 1
    except csv.Error:
        return rows, reader.line_num < len(lines)  # the sample may end inside quotes
    return rows, False


def _usual_width(rows: list[_Row], is_padded: bool = False) -> int:
    if is_padded:
        return max(len(row.cells) for row in rows)
    counts = collections.Counter(len(row.cells) for row in rows)
    # Rows of one cell count half, since titles may outnumber the rows of a short table.
    return max(counts, key=lambda width: (counts[width] * min(width, 2), width))


def _find_separator(lines: list[str], dialect: Dialect) -> str:
    """The one separator that gives the most regular table."""
    content = "".join(lines)
    misfits = {}
    for separator in filter(content.__contains__, _SEPARATORS):
        rows, _ = _parse(lines, separator, dialect, strict=False)
        if rows and max(len(rows[0].cells), _usual_width(rows)) > 1:
            width = max(2, _usual_width(rows))
            broken = dialect.quote in content and _parse(lines, separator, dialect, strict=True)[1]
            misfits[separator] = (sum(len(row.cells) != width for row in rows), broken)
    best = [separator for separator in misfits if misfits[separator] == min(misfits.values())]
    if len(best) > 1:
        message = f"the table's separator could be {' or '.join(map(repr, best))}"
        raise Malformed(message, "name it with --delimiter")
    return best[0] if best else ","


def _header_index(rows: list[_Row], options: InputFormat) -> int:
    if len(rows) > 2 and all(row.after_gap for row in rows[1:]):
        # In a double-spaced file, an empty row sets nothing apart.
        rows = [row._replace(after_gap=False) for row in rows]
    usual = _usual_width(rows, options.get("null_padding", False))
    width = max(filled_width(row.cells) for row in rows if len(row.cells) == usual)

    def spans_the_table(cells: list[str]) -> bool:
        is_centred_title = width > 2 and _has_one_value(cells)
        return width <= filled_width(cells) <= usual and not is_centred_title

    index = next((n for n, row in enumerate(rows) if spans_the_table(row.cells)), 0)
    titles, header, body = rows[:index], rows[index], rows[index + 1 :]
    wide_titles = sum(not _has_one_value(row.cells) for row in titles)
    if not titles:
        is_plain = not _has_a_rival(header, body)
    elif header.after_gap:
        is_plain = _is_words(header) and wide_titles <= len(body)
    else:
        is_plain = not wide_titles and _names_numbers(header, body)
    if is_plain:
        return index
    may_lack_names = "given_names" in options and len(rows[0].cells) == usual
    if titles and (options.get("null_padding") or may_lack_names) and not _may_be_title(*rows):
        return 0
    raise Malformed(
        f"cannot tell whether the row that starts {rows[0].cells[0][:40]!r} "
        "is a title or the header",
        "give the header's line with --header-line, or the separator with --delimiter; "
        "a header needs a name for each column",
        rows[0].line,
    )


def _may_be_title(first: _Row, second: _Row, *below: _Row) -> bool:
    """Whether a first row that leaves some columns without a name could be a title."""
    if _has_one_value(first.cells) and len(second.cells) > 1:
        return _is_words(second)
    return _names_numbers(second, list(below))


def _has_a_rival(first: _Row, body: list[_Row]) -> bool:
    """Whether the first row could be a title that happens to be as wide as the table."""
    if len(first.cells) == 1 and first.cells[0].startswith(("# ", "```")):
        return True
    if len(first.cells) == 1 and len(body) > 1 and body[0].after_gap:
        return " " in first.cells[0].strip() or _names_numbers(body[0], body[1:])
    if body and _is_words(second := body[0]):
        is_prose = first.spaced and not second.spaced
        if is_prose and _names_numbers(second, body[1:]):
            return True
        if second.after_gap and (is_prose or not _is_words(first)):
            return True
    return any(
        row.after_gap and row.cells != first.cells and _names_numbers(row, body[index + 1 :])
        for index, row in enumerate(body[:_TITLE_ROWS])
    )


def _has_one_value(cells: list[str]) -> bool:
    return sum(bool(cell.strip()) for cell in cells) == 1


def _is_spaced(line: str, separator: str) -> bool:
    if separator == " " or f"{separator} " not in line:
        return False
    cells = re.sub('"[^"]*"', '""', line).rstrip("\r\n").split(separator)
    later = cells[1 : filled_width(cells)]
    return bool(later) and all(cell.startswith(" ") for cell in later)


def _is_words(row: _Row) -> bool:
    """Whether no cell is a number or a date. Years count as words, since they name columns."""
    return all(_YEAR.fullmatch(cell) or not _NUMBER_OR_DATE.fullmatch(cell) for cell in row.cells)


def _names_numbers(row: _Row, below: list[_Row]) -> bool:
    """Whether the row is words, one of which heads a column of nothing but numbers or dates."""
    names = (name for name, values in _numeric_columns(row, below) if values)
    return _is_words(row) and not all(map(_NUMBER_OR_DATE.fullmatch, names))
