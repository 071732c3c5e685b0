"""Prints matches as grep -Hn would, behind the host's name, and then what was not searched."""

import os
import re
import select
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import compress

from msgspec import msgpack

from sshmr.cli.terminal import say, write_out
from sshmr.coordinator.commands.grep import Receipt
from sshmr.coordinator.explain import fold_stderr, folded, hosts_without_input, listed
from sshmr.errors import JobFailed, UsageError, labelled
from sshmr.inventory import fold_hosts
from sshmr.wording import counted, one_line, printable, size
from sshmr.worker.grep.search import AFTER, CONTINUED, MATCH, TRAILING, Matches, part_of

FOUND, NOT_FOUND, ERROR, PARTIAL = range(4)
# GNU grep's own colours, and one for the host.
_HOST, _FILE, _NUMBER, _SEPARATOR, _MATCH = "34", "35", "32", "36", "01;31"
_MARKS = {MATCH: b":", CONTINUED: b":"}


class Printer:
    def __init__(self, limit: int | None, after: int, separates_groups: bool, style: str) -> None:
        """`style` is "lines", or the flag that asks for something else, such as -o or --count."""
        self.matches, self._style = 0, style
        self._owed = after  # records of context that are to follow the last match of the limit
        self._limit, self._separates_groups = limit, separates_groups
        self._terminal = sys.stdout.isatty()
        is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self.coloured = self._terminal and not is_plain
        self._expected: tuple[str, str, int] | None = None  # the line that would go on a group

    def show(self, host: str, path: str, found: Matches) -> bool:
        """Prints the lines, and tells whether more are wanted."""
        if self.matches == self._limit and self._expected != (host, path, found["numbers"][0]):
            return True  # only the last match's context is still awaited
        kinds = self._within_limit(found["kinds"])
        self.matches += kinds.count(MATCH)
        marks = (_MARKS.get(kind, b"-") for kind in kinds)
        numbers = [b"%d" % n if found["is_numbered"] else b"" for n in found["numbers"]]
        if self._terminal:
            lines = list(self._for_terminal(host, path, found, zip(marks, numbers, strict=False)))
        else:
            place = os.fsencode(f"{host}:{path}".replace("\n", "\\n"))
            rows = zip(marks, numbers, found["text"].split(b"\n"), strict=False)
            lines = [b"%b%b%b%b%b\n" % (place, mark, n, mark, line) for mark, n, line in rows]
        if self._style == "-o":  # each line stands empty before its parts
            lines = list(compress(lines, found["text"].split(b"\n")))
        elif self._separates_groups:
            for index, number in enumerate(found["numbers"][: len(lines)]):
                if self._expected not in (None, (host, path, number)):
                    lines[index] = b"--\n" + lines[index]
                self._expected = host, path, number + 1
        awaits_context = self._owed > 0 and found["goes_on"]
        return write_out(b"".join(lines)) and (self.matches != self._limit or awaits_context)

    def tally(self, host: str, path: str, matches: int) -> bool:
        self.matches += matches
        if self._style == "-q" or not (matches or self._style == "--count"):
            return not matches
        place = one_line(path) if self._terminal else path.replace("\n", "\\n")
        count = f":{matches}" if self._style == "--count" else ""
        return write_out(os.fsencode(f"{host}:{place}{count}\n"))

    def notice(self, text: str) -> None:
        say(one_line(text))

    def has_left(self) -> bool:
        """Tells whether stdout's reader has gone, without waiting for the next match to fail."""
        poller = select.poll()
        poller.register(sys.stdout, 0)
        is_gone = any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))
        return is_gone and self._style != "-q"  # whose answer is its status

    def _within_limit(self, kinds: str) -> str:
        """Cuts the lines after the last wanted match and its context, where nothing is a match."""
        if self._limit is None or kinds.count(MATCH) < self._limit - self.matches:
            return kinds
        rest = kinds.split(MATCH, self._limit - self.matches)[-1].lstrip(CONTINUED)
        records = re.findall(f".[{CONTINUED}{TRAILING}]*", rest)[: self._owed]
        self._owed -= len(records)
        return kinds[: len(kinds) - len(rest)] + AFTER * sum(map(len, records))

    def _for_terminal(
        self, host: str, path: str, found: Matches, labels: Iterator[tuple[bytes, bytes]]
    ) -> Iterator[bytes]:
        paint, spans, start = self._paint, deque(found["spans"]), 0
        place = paint(_HOST, host) + paint(_SEPARATOR, ":") + paint(_FILE, one_line(path))
        text = found["text"]
        for (mark, number), line in zip(labels, text.split(b"\n"), strict=False):
            separator = paint(_SEPARATOR, mark.decode())
            pieces = [place, separator, paint(_NUMBER, number.decode()), separator]
            shown, end = start, start + len(line.removesuffix(b"\r"))
            while spans and spans[0][0] <= start + len(line):
                low, high = (min(max(offset, shown), end) for offset in spans.popleft())
                pieces += _safe(text[shown:low]), paint(_MATCH, _safe(text[low:high]))
                shown = high
            yield "".join([*pieces, _safe(text[shown:end]), "\n"]).encode()
            start += len(line) + 1

    def _paint(self, colour: str, text: str) -> str:
        return f"\x1b[{colour}m{text}\x1b[m" if self.coloured else text


def _records_of(found: Matches) -> Iterator[Matches]:
    lines, place = found["text"].split(b"\n"), 0
    for record in re.finditer(f"{MATCH}{CONTINUED}*", found["kinds"]):
        text = b"\n".join([*lines[record.start() : record.end()], b""])
        yield part_of(found, record.start(), text, place)
        place += len(text)


class Sorter(Printer):
    """For --sort time: sorts on disk what all hosts have found, and prints it at the end."""

    def __init__(self, limit: int | None) -> None:
        import sqlite3

        super().__init__(limit, 0, False, "lines")
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE found (time, host, path, line, record)")

    def show(self, host: str, path: str, found: Matches) -> bool:
        rows = (
            (time, host, os.fsencode(path), one["numbers"][0], msgpack.encode(one))
            for time, one in zip(found["times"], _records_of(found), strict=True)
        )
        try:
            self._database.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?)", rows)
        except self._database.Error as error:
            raise JobFailed(f"cannot keep the matches: {error}", next="set TMPDIR") from None
        return True

    def print(self) -> bool:
        """Prints the records in order, and tells whether all of them were wanted."""
        query = "SELECT host, path, record FROM found ORDER BY time, host, path, line"
        with closing(self._database):
            return all(
                Printer.show(self, host, os.fsdecode(path), msgpack.decode(record))
                for host, path, record in self._database.execute(query)
            )


def _safe(data: bytes) -> str:
    return printable(data.decode(errors="surrogateescape"))


def conclude(receipt: Receipt, matches: int, hosts: int, style: str) -> int:
    """Returns the exit status. A complete search is summed up only on a terminal."""
    misused = {host: e for host, e in receipt.errors.items() if isinstance(e, UsageError)}
    if misused and not (receipt.files or matches):
        raise folded(misused)
    if style == "-q" and matches:  # which nothing that was left unsearched could change
        return FOUND
    gaps = list(_gaps(receipt))
    rows = [*gaps, *hosts_without_input(receipt.unmatched, receipt.without_inputs)]
    if stderr := fold_stderr(receipt.logs):
        rows.append(("stderr", stderr))
    found = f"{matches:,} {'match' if matches == 1 else 'matches'}"
    if style == "-l":
        found = "looked for a first match"
    if receipt.stopped:
        heading = f"stopped after {found}"
    else:
        heading = f"{'PARTIAL: ' if gaps else ''}{found} in {counted(receipt.files, 'file')}"
        if hosts > 1:
            heading += f" on {counted(hosts - len(receipt.errors), 'host')}"
    if receipt.older:
        heading += f", without {counted(receipt.older, 'older file')}"
    if receipt.older_bytes:
        heading += f", without {size(receipt.older_bytes)} from before --since"
    all_were_older = receipt.older and not receipt.files
    if rows or (style != "-q" and (sys.stderr.isatty() or all_were_older)):
        say(labelled(heading, rows))
    if gaps or (receipt.stopped and not matches):  # the rest might have held one
        return PARTIAL
    return FOUND if matches else NOT_FOUND


def say_unfinished(receipt: Receipt) -> None:
    rows = list(_gaps(receipt))
    if receipt.unfinished:
        rows.append(("unfinished", fold_hosts(receipt.unfinished)))
    if rows:
        say(labelled("PARTIAL", rows))


def _gaps(receipt: Receipt) -> Iterator[tuple[str, str]]:
    if receipt.errors:
        yield "without", str(folded(receipt.errors))
    if receipt.omitted:
        lines = (f"{o.host}: {one_line(o.path or '')}: {o.reason}" for o in receipt.omitted)
        yield "without", listed(sorted(lines))
