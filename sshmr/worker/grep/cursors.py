"""Follows logs through rotation by their content, so that each line is read once.

A cursor says how much of one log has been read, and holds the log's first bytes and those before
its offset. While an open file has those bytes, the cursor reads on there. Once the file is emptied
or gone, the cursor waits for a renamed, copied or compressed file that has them. Any other new file
is a new log. Cursors are plain values, so another worker can go on from them.
"""

from __future__ import annotations

import itertools
import os
import re
import stat
import time
from contextlib import ExitStack, closing, suppress
from typing import Callable, Iterator, NamedTuple, TypedDict

from sshmr.worker.errors import BadInput
from sshmr.worker.inputs import archives, limits
from sshmr.worker.inputs.model import Malformed
from sshmr.worker.inputs.patterns import GrepSearch
from sshmr.worker.inputs.planned import OpenFile
from sshmr.worker.inputs.text import take

MARK_BYTES = 512
KEPT_CURSORS = 200  # of logs that are gone, in case a copy turns up
LINGER_SECONDS = 5  # for a writer that still has a removed file open
LISTING_SHARE = 0.004  # of a core
_PACKED = r"(?:\.(?:gz|bz2|xz|zst))?"
_ROTATED = re.compile(rf"(?:[-._]\d[-._\d]*)?{_PACKED}$")  # app.log.1, app.log-20260301.gz
_NUMBERED = re.compile(r"[-._]\d[-._\d]*(?=\.[a-z]+$)")  # app.1.log


class Cursor(TypedDict):
    path: str  # where the log was first seen
    inode: int
    offset: int
    line: int  # the lines that it has passed
    is_numbered: bool  # those are all that lie before the offset
    is_open: bool  # it has a file, in which more may be written
    head: bytes
    tail: bytes
    is_inside: bool | None  # whether the last record lies in the window; None before any stamp


class Position(TypedDict):
    cursors: dict[str, Cursor]
    settled: list[str]  # the signatures of files that hold nothing new


class NewLines(NamedTuple):
    key: str
    cursor: Cursor
    block: bytes  # whole lines, which the cursor has just passed


def new_cursor(path: str, inode: int = 0, head: bytes = b"") -> Cursor:
    return Cursor(
        path=path,
        inode=inode,
        offset=0,
        line=0,
        is_numbered=True,
        is_open=False,
        head=head,
        tail=b"",
        is_inside=None,
    )


def _signature(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def _family(path: str) -> str:
    return _NUMBERED.sub("", _ROTATED.sub("", path, count=1))


def _holds(file: OpenFile, cursor: Cursor) -> bool:
    marks = (0, cursor["head"]), (cursor["offset"] - len(cursor["tail"]), cursor["tail"])
    return all(file.at(offset, len(mark)) == mark for offset, mark in marks)


def _packing(file: OpenFile) -> str | None:
    return archives.recognise(file.at(0, limits.HEAD_BYTES), file.path)


def _content_from(file: OpenFile, offset: int) -> Iterator[bytes]:
    """Yields an archive's unpacked bytes."""
    for chunk in archives.unpack(file.chunks(0, file.size), _packing(file) or ""):
        if offset < len(chunk):
            yield chunk[max(0, offset) :]
        offset -= len(chunk)


def _bytes_at(file: OpenFile, offset: int, count: int) -> bytes:
    if not _packing(file):
        return file.at(offset, count)
    return take(_content_from(file, offset), count)[:count]


def _cursor_at_start(file: OpenFile) -> Cursor:
    return new_cursor(file.path, file.status().st_ino, _bytes_at(file, 0, MARK_BYTES))


class Follower:
    def __init__(
        self, patterns: list[str], base: str, position: Position, say: Callable[[str], None]
    ) -> None:
        self._patterns, self._base, self._say = patterns, base, say
        self.cursors, self._settled = position["cursors"], set(position["settled"])
        self._open: dict[str, OpenFile] = {}  # by cursor
        self._last_seen: dict[str, float] = {}  # when each was listed or grew
        # Those that have just lost their files.
        self._lost = {key for key, cursor in self.cursors.items() if cursor["is_open"]}
        self._complaints: dict[str, str] = {}  # by path: the signature that could not be read
        self._listing_due = 0.0

    @property
    def position(self) -> Position:
        return {"cursors": self.cursors, "settled": sorted(self._settled)}

    def start_at(self, file: OpenFile, offset: int, line: int | None) -> None:
        """Follows a plain file from the start of the line that `offset` is in."""
        before = file.at(low := max(0, offset - limits.MIB), offset - low)
        before, cursor = before[: before.rfind(b"\n") + 1], _cursor_at_start(file)
        if cursor["head"]:
            cursor["offset"], cursor["tail"] = low + len(before), before[-MARK_BYTES:]
            cursor["line"], cursor["is_numbered"] = line or 0, line is not None
            cursor["is_open"], cursor["is_inside"] = True, False if 0 < offset < file.size else None
            self._lost.add(self._add(cursor))

    def settle_others(self, since: float) -> None:
        """Leaves out what the files without a cursor hold, unless they match and are that new."""
        followed = {cursor["inode"] for cursor in self.cursors.values()}
        for path, status in self._list().items():
            is_wanted = path in self._matching and status.st_mtime >= since
            if path in self._named and not (is_wanted or status.st_ino in followed):
                with suppress(OSError), closing(OpenFile(path, status.st_size)) as file:
                    if not _packing(file):
                        self.start_at(file, status.st_size, None)
                        continue
                self._settled.add(_signature(status))

    def poll(self) -> Iterator[NewLines]:
        """Yields what has been written since the last poll, older files first."""
        for key, file in list(self._open.items()):
            if not _holds(file, self.cursors[key]):
                self._detach(key)
                self._lost.add(key)
        if self._lost or time.monotonic() >= self._listing_due:
            yield from self._take_new_files()
        for key in sorted(self._open, key=lambda key: self._open[key].status().st_mtime_ns):
            for lines in self._pass(key, self._open[key], self._new_chunks(key), is_final=False):
                self._last_seen[key] = time.monotonic()
                yield lines

    def _list(self) -> dict[str, os.stat_result]:
        """Returns the files that match, and those that these were rotated to."""
        began = time.process_time()
        paths = {path for one in self._patterns for path in GrepSearch(one, self._base).paths}
        origins = paths | {cursor["path"] for cursor in self.cursors.values()}
        lost = [self.cursors[key] for key in self._lost]
        families, inodes = {_family(c["path"]) for c in lost}, {c["inode"] for c in lost}
        self._matching = set(paths)
        self._named = set(paths)  # any other may only take over a cursor
        for folder in {os.path.dirname(path) for path in origins}:
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if _ROTATED.sub("", entry.path, count=1) in origins:
                        self._named.add(entry.path)
                    elif lost and (_family(entry.path) in families or entry.inode() in inodes):
                        paths.add(entry.path)
        found = {}
        for path in paths | self._named:
            with suppress(OSError):
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    found[path] = status
        self._listing_due = time.monotonic() + min(2, (time.process_time() - began) / LISTING_SHARE)
        return found

    def _take_new_files(self) -> Iterator[NewLines]:
        was_held_up = time.monotonic() > self._listing_due + 1
        listed, now = self._list(), time.monotonic()
        inodes = {status.st_ino for status in listed.values()}
        for key in [key for key in self._open if self.cursors[key]["inode"] not in inodes]:
            if was_held_up or now - self._last_seen[key] > LINGER_SECONDS:
                file = self._open[key]
                yield from self._pass(key, file, file.chunks(self.cursors[key]["offset"], 1 << 62))
                self._detach(key)
                if was_held_up:  # its successors may have gone the same way
                    self._lost.add(key)
        for key in self._lost:
            self.cursors[key]["is_open"] = False
        self._settled &= set(map(_signature, listed.values()))
        unread = []
        # A log comes before its copies, so that they are known as such.
        for path in sorted(listed, key=lambda path: (len(path), path)):
            status = listed[path]
            if keys := [key for key in self._open if self.cursors[key]["inode"] == status.st_ino]:
                self._last_seen[keys[0]] = now
            elif status.st_size and _signature(status) not in self._settled:
                try:
                    if found := self._examine(path):
                        unread.append(found)
                except (OSError, Malformed) as error:
                    self._complain(path, status, error)
        for key, file in sorted(unread, key=lambda pair: pair[1].status().st_mtime_ns):
            chunks = _content_from(file, self.cursors[key]["offset"])
            with closing(file):
                try:
                    yield from self._pass(key, file, chunks)
                    self._settled.add(_signature(file.status()))
                except Malformed as error:
                    self._complain(file.path, file.status(), error)
        for key in self._lost.difference(self._open):
            self._say(f"{self.cursors[key]['path']} was emptied or removed; lines may be missing")
        self._lost.clear()
        for key in [key for key in self.cursors if key not in self._open][:-KEPT_CURSORS]:
            del self.cursors[key]

    def _examine(self, path: str) -> tuple[str, OpenFile] | None:
        """Gives a new file to its cursor. An archive is returned, to be read to its end."""
        with ExitStack() as stack:
            file = stack.enter_context(closing(OpenFile(path, 0)))
            file.size = file.status().st_size
            cursor = _cursor_at_start(file)
            if cursor["head"] and (key := self._cursor_for(file, cursor)):
                self._lost.discard(key)
                self.cursors[key]["inode"] = cursor["inode"]
                stack.pop_all()
                if _packing(file):
                    return key, file
                self._open[key], self._last_seen[key] = file, time.monotonic()
                self.cursors[key]["is_open"] = True
        return None

    def _cursor_for(self, file: OpenFile, new: Cursor) -> str | None:
        """Returns the key of the cursor that reads on in the file, or None if it is a mere copy."""
        family, head = _family(file.path), new["head"]
        for key, known in reversed(list(self.cursors.items())):
            is_same = known["inode"] == new["inode"]
            origin = known["path"]
            is_related = file.path not in (family, origin) and family == _family(origin)
            if not (is_same or is_related) or not all(map(int.__eq__, head, known["head"])):
                continue
            if (original := self._open.get(key)) and _packing(file):
                return None  # its turn comes once the original is gone
            tail = _bytes_at(file, known["offset"] - len(known["tail"]), len(known["tail"]))
            if len(tail) < len(known["tail"]) and known["tail"].startswith(tail) and not is_same:
                self._lost.discard(key)
                if not original:
                    self._settled.add(_signature(file.status()))
                return None  # it ends before the cursor
            if tail != known["tail"]:
                continue
            if not original:
                return key
            end = max(0, file.size - MARK_BYTES), min(file.size, MARK_BYTES)
            if original.at(*end) == file.at(*end) or not _holds(original, known):
                return None
        return self._add(new) if file.path in self._named else None

    def _add(self, cursor: Cursor) -> str:
        key = os.urandom(6).hex()
        self.cursors[key] = cursor
        return key

    def _detach(self, key: str) -> None:
        self._open.pop(key).close()
        self.cursors[key]["is_open"] = False
        del self._last_seen[key]

    def _complain(self, path: str, status: os.stat_result, error: Exception) -> None:
        is_unfinished = isinstance(error, Malformed) and time.time() - status.st_ctime < 60
        if not is_unfinished and self._complaints.get(path) != str(error):
            self._complaints[path] = str(error)
            self._say(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}")

    def _new_chunks(self, key: str) -> Iterator[bytes]:
        """A chunk counts only if the file was not emptied while it was read."""
        file, cursor = self._open[key], self.cursors[key]
        chunks = file.chunks(cursor["offset"], file.status().st_size)
        return itertools.takewhile(lambda _: _holds(file, cursor), chunks)

    def _pass(
        self, key: str, file: OpenFile, chunks: Iterator[bytes], is_final: bool = True
    ) -> Iterator[NewLines]:
        """Moves the cursor over whole lines, and at a log's end over its unfinished last one."""
        cursor, held = self.cursors[key], b""
        for chunk in itertools.chain(chunks, [b""]):
            held += chunk
            cut = len(held) if is_final and not chunk else held.rfind(b"\n") + 1
            if len(held) - cut > limits.LINE_BYTES and held.strip(b"\0"):
                limit = f"{limits.LINE_BYTES >> 20} MiB"
                raise BadInput(f"a line is longer than {limit}", input=file.path)
            if block := held[:cut]:
                held = held[cut:]
                if len(cursor["head"]) < MARK_BYTES:
                    start = cursor["head"][: cursor["offset"]] + block[:MARK_BYTES]
                    cursor["head"] = max(cursor["head"], start[:MARK_BYTES], key=len)
                cursor["offset"] += cut
                cursor["tail"] = (cursor["tail"] + block[-MARK_BYTES:])[-MARK_BYTES:]
                yield NewLines(key, cursor, block if block[-1:] == b"\n" else block + b"\n")
