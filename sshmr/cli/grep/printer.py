"""Prints what `sshmr grep` finds, as grep -Hn would with the host's name in front."""

from __future__ import annotations

import os
import re
import select
import sys
from collections import deque
from collections.abc import Iterator

from sshmr.cli.terminal import write_out
from sshmr.wording import one_line, printable
from sshmr.worker.grep.search import AFTER, CONTINUED, MATCH, TRAILING, Matches

# GNU grep's own colours, and one for the host.
_HOST, _FILE, _NUMBER, _SEPARATOR, _MATCH = "34", "35", "32", "36", "01;31"
_MARKS = {MATCH: b":", CONTINUED: b":"}


class Printer:
    def __init__(self, limit: int | None, after: int, separates_groups: bool) -> None:
        self.matches = 0
        self._owed = after  # records of context that are to follow the last match of the limit
        self._limit, self._separates_groups = limit, separates_groups
        self._terminal = sys.stdout.isatty()
        self.coloured = (
            self._terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        )
        self._expected: tuple[str, str, int] | None = None  # the line that would go on a group

    def show(self, host: str, path: str, found: Matches) -> bool:
        """Prints the lines, and tells whether more are wanted."""
        if self.matches == self._limit and self._expected != (host, path, found["numbers"][0]):
            return True  # only the last match's context is still awaited
        kinds = self._within_limit(found["kinds"])
        self.matches += kinds.count(MATCH)
        marks = (_MARKS.get(kind, b"-") for kind in kinds)
        if self._terminal:
            lines = list(self._for_terminal(host, path, found, marks))
        else:
            place = os.fsencode(f"{host}:{path}".replace("\n", "\\n"))
            rows = zip(marks, found["numbers"], found["text"].split(b"\n"), strict=False)
            lines = [b"%b%b%d%b%b\n" % (place, mark, n, mark, line) for mark, n, line in rows]
        if self._separates_groups:
            for index, number in enumerate(found["numbers"][: len(lines)]):
                if self._expected not in (None, (host, path, number)):
                    lines[index] = b"--\n" + lines[index]
                self._expected = host, path, number + 1
        awaits_context = self._owed > 0 and found["goes_on"]
        return write_out(b"".join(lines)) and (self.matches != self._limit or awaits_context)

    def has_left(self) -> bool:
        """Tells whether stdout's reader has gone, without waiting for the next match to fail."""
        poller = select.poll()
        poller.register(sys.stdout, 0)
        return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))

    def _within_limit(self, kinds: str) -> str:
        """Cuts the lines after the last wanted match and its context, where nothing is a match."""
        if self._limit is None or kinds.count(MATCH) < self._limit - self.matches:
            return kinds
        rest = kinds.split(MATCH, self._limit - self.matches)[-1].lstrip(CONTINUED)
        records = re.findall(f".[{CONTINUED}{TRAILING}]*", rest)[: self._owed]
        self._owed -= len(records)
        return kinds[: len(kinds) - len(rest)] + AFTER * sum(map(len, records))

    def _for_terminal(
        self, host: str, path: str, found: Matches, marks: Iterator[bytes]
    ) -> Iterator[bytes]:
        paint, spans, start = self._paint, deque(found["spans"]), 0
        place = paint(_HOST, host) + paint(_SEPARATOR, ":") + paint(_FILE, one_line(path))
        text = found["text"]
        for mark, number, line in zip(marks, found["numbers"], text.split(b"\n"), strict=False):
            separator = paint(_SEPARATOR, mark.decode())
            pieces = [place, separator, paint(_NUMBER, str(number)), separator]
            shown, end = start, start + len(line.removesuffix(b"\r"))
            while spans and spans[0][0] <= start + len(line):
                low, high = (min(max(offset, shown), end) for offset in spans.popleft())
                pieces += _safe(text[shown:low]), paint(_MATCH, _safe(text[low:high]))
                shown = high
            yield "".join([*pieces, _safe(text[shown:end]), "\n"]).encode()
            start += len(line) + 1

    def _paint(self, colour: str, text: str) -> str:
        return f"\x1b[{colour}m{text}\x1b[m" if self.coloured else text


def _safe(data: bytes) -> str:
    return printable(data.decode(errors="surrogateescape"))
