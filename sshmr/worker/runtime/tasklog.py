"""What an operation prints: its log and counters, and the lines that a sweep shows as they come."""

from __future__ import annotations

import re
import time

BURST_BYTES = 64 << 10
LONGEST_LINE_BYTES = 4096
KEPT_BYTES = 16 << 10  # at each end
MAX_COUNTERS = 10_000
_REPORT = re.compile(
    rb"^reporter:(?:counter:([^,\n]*),([^,\n]*), *([-+]?\d{1,30})[ \r]*|status:.*)\n", re.M
)


class TaskLog:
    """Adds up the counter lines, and keeps the two ends of the rest."""

    def __init__(self) -> None:
        self.counters: dict[str, int] = {}
        self.dropped_matches = False
        self._line = self._head = self._tail = b""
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


class Throttle:
    """Passes output on in whole lines, and at a bounded rate."""

    def __init__(self, bytes_per_second: int) -> None:
        self._rate, self._allowance, self._asked = bytes_per_second, BURST_BYTES, time.monotonic()
        self._unfinished, self._dropped = b"", 0

    def admit(self, data: bytes, is_last: bool = False) -> bytes:
        """Returns the lines that are to be shown, after a count of any that were left out."""
        earned = int((time.monotonic() - self._asked) * self._rate)
        self._asked += earned / self._rate
        self._allowance = min(BURST_BYTES, self._allowance + earned)
        text = self._unfinished + data
        unfinished = len(text) - text.rfind(b"\n") - 1
        if unfinished and (is_last or unfinished >= LONGEST_LINE_BYTES):
            text += b"\n"
        self._unfinished = text[text.rfind(b"\n") + 1 :]
        # After a gap it waits for some room, so that gaps and lines do not alternate.
        room = 0 if self._dropped and self._allowance < self._rate // 2 else self._allowance
        shown = text[: text.rfind(b"\n", 0, room) + 1]
        self._allowance -= len(shown)
        gap = self._end_gap() if shown else b""
        self._dropped += text.count(b"\n", len(shown))
        return gap + shown + (self._end_gap() if is_last else b"")

    def _end_gap(self) -> bytes:
        lines, self._dropped = self._dropped, 0
        return b"[%d lines left out]\n" % lines if lines else b""
