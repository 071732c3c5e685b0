"""How a table quotes its cells and marks its comments, with the meanings that DuckDB gives them."""

from __future__ import annotations

import csv
import re
from typing import TYPE_CHECKING, Iterable, Iterator, NamedTuple

from sshmr.worker.inputs.model import InputFormat

if TYPE_CHECKING:
    from _csv import Reader


class Dialect(NamedTuple):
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
