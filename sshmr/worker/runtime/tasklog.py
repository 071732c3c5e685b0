"""An operation's stderr: counter lines are added up, and the two ends of the rest are kept."""

from __future__ import annotations

import re

KEPT_BYTES = 16 << 10  # at each end
MAX_COUNTERS = 10_000
_REPORT = re.compile(
    rb"^reporter:(?:counter:([^,\n]*),([^,\n]*), *([-+]?\d{1,30})[ \r]*|status:.*)\n", re.M
)


class TaskLog:
    def __init__(self) -> None:
        self.counters: dict[str, int] = {}
        self.dropped_matches = False
        self._line = b""
        self._head = b""
        self._tail = b""
        self._dropped = 0

    def feed(self, data: bytes) -> None:
        lines, ending, self._line = (self._line + data).rpartition(b"\n")
        self.dropped_matches |= b"(standard input): binary file matches" in lines
        self._keep(_REPORT.sub(self._count, lines + ending))
        if len(self._line) > KEPT_BYTES:
            self._keep(self._line[:-KEPT_BYTES])
            self._line = self._line[-KEPT_BYTES:]

    def finish(self) -> str:
        if self._line:
            self.feed(b"\n")
        gap = b"\n[%d bytes left out]\n" % self._dropped if self._dropped else b""
        return (self._head + gap + self._tail).decode(errors="backslashreplace")

    def _count(self, match: re.Match[bytes]) -> bytes:
        if match[3] and len(self.counters) <= MAX_COUNTERS:
            name = (match[1] + b"." + match[2]).decode(errors="backslashreplace")
            self.counters[name] = self.counters.get(name, 0) + int(match[3])
        return b""

    def _keep(self, data: bytes) -> None:
        room = KEPT_BYTES - len(self._head)
        self._head += data[:room]
        tail = self._tail + data[room:]
        self._dropped += max(0, len(tail) - KEPT_BYTES)
        self._tail = tail[-KEPT_BYTES:]
