"""For --sort time: keeps what the hosts find in a temporary database, which sorts it on disk."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing

from msgspec import msgpack

from sshmr.cli.grep.printer import Printer
from sshmr.errors import JobFailed
from sshmr.worker.grep.search import CONTINUED, MATCH, Matches, part_of


def _records_of(found: Matches) -> Iterator[Matches]:
    lines, place = found["text"].split(b"\n"), 0
    for record in re.finditer(f"{MATCH}{CONTINUED}*", found["kinds"]):
        text = b"\n".join([*lines[record.start() : record.end()], b""])
        yield part_of(found, record.start(), text, place)
        place += len(text)


class Sorter:
    """Stands in for the printer until every host has finished."""

    def __init__(self, printer: Printer) -> None:
        self._printer, self.has_left, self.notice = printer, printer.has_left, printer.notice
        self.tally = printer.tally
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE found (time, host, path, line, record)")

    def show(self, host: str, path: str, found: Matches) -> bool:
        rows = (
            (time, host, os.fsencode(path), one["numbers"][0], msgpack.encode(one))
            for time, one in zip(found["times"], _records_of(found), strict=True)
        )
        try:
            self._database.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?)", rows)
        except sqlite3.Error as error:
            raise JobFailed(f"cannot keep the matches: {error}", next="set TMPDIR") from None
        return True

    def print(self) -> bool:
        """Prints the records in order, and tells whether all of them were wanted."""
        query = "SELECT host, path, record FROM found ORDER BY time, host, path, line"
        with closing(self._database):
            return all(
                self._printer.show(host, os.fsdecode(path), msgpack.decode(record))
                for host, path, record in self._database.execute(query)
            )
