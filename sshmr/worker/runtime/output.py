"""Passes on what a sweep's function prints: in whole lines, and at a bounded rate."""

from __future__ import annotations

import time

BURST_BYTES = 64 << 10
LONGEST_LINE_BYTES = 4096


class Throttle:
    def __init__(self, bytes_per_second: int) -> None:
        self._rate, self._allowance, self._asked = bytes_per_second, BURST_BYTES, time.monotonic()
        self._unfinished, self._dropped = b"", 0

    def admit(self, data: bytes, is_last: bool = False) -> bytes:
        """Returns the lines that are to be shown, after a count of any that were left out."""
        earned = int((time.monotonic() - self._asked) * self._rate)
        self._asked += earned / self._rate
        self._allowance = min(BURST_BYTES, self._allowance + earned)
        text = self._unfinished + data
        if text[-1:] not in b"\n" and (
            is_last or len(text) - text.rfind(b"\n") > LONGEST_LINE_BYTES
        ):
            text += b"\n"
        self._unfinished = text[text.rfind(b"\n") + 1 :]
        # After a gap it waits for some room, so that gaps and lines do not alternate.
        room = 0 if self._dropped and self._allowance < self._rate // 2 else self._allowance
        shown = text[: text.rfind(b"\n", 0, room) + 1]
        self._allowance -= len(shown)
        earlier, self._dropped = self._dropped * bool(shown), self._dropped * (not shown)
        self._dropped += text.count(b"\n", len(shown))
        last, self._dropped = self._dropped * is_last, self._dropped * (not is_last)
        return _gap(earlier) + shown + _gap(last)


def _gap(lines: int) -> bytes:
    return b"[%d lines left out]\n" % lines if lines else b""
