"""The records that describe input. Those that travel hold only JSON values."""

from __future__ import annotations

import json
import zlib
from typing import Any, Iterable, Sequence, TypedDict

PAGE_ITEMS = 1000


class _FormatOptions(TypedDict, total=False):
    encoding: str | None
    delimiter: str | None
    header_line: int | None
    doubtful_header: str  # one that looks like a record is a "header", a "record" or an "error"
    quote: str | None  # this and the next two make a table's Dialect
    escape: str
    comment: str
    skip: int | None  # the lines above a table's first row, not counting comments
    null_padding: bool  # a short row ends in empty cells
    given_names: int  # how many columns a query names. With this, the others need no name
    record_start: str | None
    skip_bad: bool
    since: float | None  # with `until`: only the records of this window, in seconds since 1970
    until: float | None
    by_time: bool  # a record runs from one time stamp to the next, also without a window
    time_pattern: str  # whose last group is a line's time, in place of its first stamp
    with_years: bool  # the window's lines have the year before each of syslog's stamps
    hadoop_lines: bool  # any CR ends a line, and NULs are data


class InputFormat(_FormatOptions):
    """A format's name and options. `format_for` makes the object that reads it."""

    name: str


class _FileOptions(TypedDict, total=False):
    live: bool  # it was written to so lately that its last line may be unfinished
    skipped: int  # bytes at its start that lie before --since


class InputFile(_FileOptions):
    """A file as one host saw it at planning. Another host must use its own listing's record."""

    path: str
    real_path: str  # without symlinks: where to look for the file after a rotation
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int
    identity: str  # equal for the very same file, on whichever host
    ends: str  # digest of the first and last planned bytes
    splittable: bool
    compressed: bool
    compression: str | None


def needed_bytes(file: InputFile) -> int:
    return file["size"] - file.get("skipped", 0)


class Unreadable(TypedDict):
    path: str
    reason: str


class _HostFolders(TypedDict, total=False):
    base: str  # where relative patterns start
    home: str


class Listing(_HostFolders):
    pages: list[bytes]  # of a PagedList that goes on with `files`, if the listing is `paged`
    files: list[InputFile]
    unreadable: list[Unreadable]
    unmatched: list[str]
    missing: dict[str, str]  # by unmatched pattern: the path before any wildcard, if it is absent
    older: int  # files left out by --modified-since


class Download(TypedDict):
    """Where on the coordinator's machine a query has a file of a host without DuckDB."""

    host: str
    copy: str
    clock: str  # a file that describes the host's time zone


class _SplitOptions(TypedDict, total=False):
    format: InputFormat  # in place of the job's
    download: Download


class Split(_SplitOptions):
    """The records that start at or after `start` and before `end`."""

    file: InputFile
    start: int
    end: int


class _RareNotes(TypedDict, total=False):
    only_bad: list[tuple[int, str]]  # splits with no record but bad ones, and the first's reason


class ReadNotes(_RareNotes):
    """What a task's readers passed over or doubted. A split is named by its index and start."""

    skipped: dict[str, int]  # counts, by kind
    bad_records: list[tuple[int, int, int, str]]  # the first ones' split, line in it and reason
    doubts: list[tuple[int, int, int, str]]
    lines: list[tuple[int, int, int]]  # in each split that is followed by another of its file


class Malformed(Exception):
    """Content that cannot be read. The reader adds the file's name and raises BadInput."""

    def __init__(self, message: str, fix: str, line: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.line = line  # counted from the split's first line


class MalformedLine(Malformed):
    """The fault is in the line after the last one delivered, which only the consumer counts."""


class PagedList(Sequence[Any]):
    """JSON values, such as a million files, compressed a page at a time. Read them in order."""

    def __init__(self, items: Iterable[Any] = (), pages: Iterable[bytes] = ()) -> None:
        """`pages` are full ones from another list, and `items` follow them."""
        self.pages = list(pages)
        self.rest: list[Any] = []  # not yet a full page
        self._open: tuple[int, list[Any]] = -1, []
        for item in items:
            self.append(item)

    def append(self, item: Any) -> None:
        self.rest.append(item)
        if len(self.rest) == PAGE_ITEMS:
            self.pages.append(zlib.compress(json.dumps(self.rest).encode(), 1))
            self.rest = []

    def __len__(self) -> int:
        return len(self.pages) * PAGE_ITEMS + len(self.rest)

    def __getitem__(self, index: Any) -> Any:
        number, position = divmod(range(len(self))[index], PAGE_ITEMS)
        if number == len(self.pages):
            return self.rest[position]
        page = self._open  # read once, since the progress display has a thread of its own
        if page[0] != number:
            self._open = page = number, json.loads(zlib.decompress(self.pages[number]))
        return page[1][position]
