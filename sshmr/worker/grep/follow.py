"""`grep --follow` on a host: one task that never ends, for its files or for one --source."""

from __future__ import annotations

import itertools
import os
import time
from contextlib import suppress
from typing import Iterator, TypedDict

from sshmr.worker.errors import BadInput
from sshmr.worker.grep.cursors import Cursor, Follower, Position, new_cursor
from sshmr.worker.grep.search import GrepSpec, Matches, Selection, lines_before
from sshmr.worker.inputs import InputFile, limits
from sshmr.worker.inputs.listing import COARSE_CLOCK_SECONDS
from sshmr.worker.inputs.model import Malformed
from sshmr.worker.inputs.planned import opened
from sshmr.worker.inputs.text import whole_lines
from sshmr.worker.logs.record_times import RecordTimes
from sshmr.worker.logs.window import window_test
from sshmr.worker.operators.command import CommandOperator
from sshmr.worker.shuffle.runs import count_lines
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.program import Destination, Program
from sshmr.worker.task.report import Report

POLL_SECONDS = 0.08
POSITION_SECONDS = 1.0  # how often a position is sent where nothing matches


class FollowSpec(TypedDict):
    query: GrepSpec
    data_dir: str | None
    source: str | None
    patterns: list[str]
    files: list[InputFile]  # as they were listed at the start
    position: Position | None  # where an earlier attempt had come to


class FollowMessage(TypedDict):
    """The position is that after the matches, so both count or neither does."""

    found: list[tuple[str, Matches]]  # each with its file's path
    notices: list[str]
    position: Position | None


class FollowProgram(Program):
    def map(self, splits: list[TaskSplit], output: Destination) -> Report:
        spec: FollowSpec = self.settings
        self._format = self.context.job["input_format"]
        self._found: list[tuple[str, Matches]] = []  # these two are yet to be sent
        self._notices: list[str] = []
        self._selections: dict[str, Selection] = {}  # by cursor
        self._unstamped: set[str] = set()  # paths
        base = os.path.abspath(os.path.expanduser(spec["data_dir"] or "."))
        try:
            if spec["source"] is None:
                self._follow_files(spec, base)
            else:
                os.chdir(base)
                self._follow_command(spec["source"])
        except Malformed as error:
            raise BadInput(error.message, next=error.fix) from None
        return {"produced": (0, 0, "")}

    def _follow_command(self, text: str) -> None:
        cursor = new_cursor(text)
        output = CommandOperator(self.context, "source command", text).run(())
        for block in whole_lines(output, limits.LINE_BYTES):
            self._search(text, cursor, block)
            if self._found or self._notices:
                self._send(None)

    def _follow_files(self, spec: FollowSpec, base: str) -> None:
        position = spec["position"] or Position(cursors={}, settled=[])
        follower = Follower(spec["patterns"], base, position, self._notices.append)
        if spec["position"] is None:
            self._begin(follower, spec["files"])
        sent, is_due = 0.0, True
        while True:
            if (is_due and time.monotonic() > sent + POSITION_SECONDS) or self._notices:
                self._send(follower.position)
                sent, is_due = time.monotonic(), False
            is_idle = True
            for key, cursor, block in follower.poll():
                self._search(key, cursor, block)
                is_idle, is_due = len(block) < limits.SCAN_BYTES, True
                if self._found:
                    self._send(follower.position)
            for key in self._selections.keys() - follower.cursors.keys():
                del self._selections[key]
            time.sleep(POLL_SECONDS * is_idle)

    def _begin(self, follower: Follower, files: list[InputFile]) -> None:
        """Starts each file at its listed end, or with --since near the window's start."""
        since = self._format.get("since")
        listed = max((file["mtime_ns"] / 1e9 + 1e-6 for file in files), default=time.time())
        for file in files:
            if not file["compression"]:
                offset = file["size"] if since is None else file.get("skipped", 0)
                with suppress(BadInput), opened(file) as handle:  # or it is rotated, and read anew
                    handle.path = file["path"]
                    follower.start_at(handle, offset, lines_before(handle, offset))
        # A file that was empty, or has appeared since the listing, is read from its start.
        follower.settle_others(listed if since is None else since - COARSE_CLOCK_SECONDS)

    def _search(self, key: str, cursor: Cursor, block: bytes) -> None:
        if not (selection := self._selections.get(key)):
            query, path = self.settings["query"], cursor["path"]
            selection = Selection(self.context, query, lambda m: self._found.append((path, m)))
            self._selections[key] = selection
        selection.is_numbered = cursor["is_numbered"]
        for is_wanted, run in self._runs(cursor, block.lstrip(b"\0")):
            if is_wanted:
                selection.search_now(cursor["line"] + 1, run)
            cursor["line"] += count_lines(run)

    def _runs(self, cursor: Cursor, block: bytes) -> Iterator[tuple[bool, bytes]]:
        """Cuts the lines into runs that lie inside or outside the window."""
        if self._format.get("since") is None:
            yield True, block
            return
        is_wanted, time_of = window_test(self._format), RecordTimes(time.time_ns()).of

        def belongs(line: bytes) -> bool:
            if (instant := time_of(line)) is not None:
                cursor["is_inside"] = is_wanted(instant)
            return cursor["is_inside"] is not False

        for is_inside, lines in itertools.groupby(block.split(b"\n")[:-1], belongs):
            yield is_inside, b"\n".join([*lines, b""])
        if cursor["is_inside"] is None and (path := cursor["path"]) not in self._unstamped:
            self._unstamped.add(path)
            self._notices.append(f"{path} has no time stamp so far, so its lines may be of any age")

    def _send(self, position: Position | None) -> None:
        message = FollowMessage(found=self._found, notices=self._notices, position=position)
        self.context.send(message)
        del self._found[:], self._notices[:]
