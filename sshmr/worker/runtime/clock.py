"""A monotonic clock that leaves out suspensions, so that they cause no timeouts."""

from __future__ import annotations

import time

LONGEST_STEP_SECONDS = 1.0


class WakingClock:
    """Read it at least once a second. A longer gap between readings counts as one second."""

    def __init__(self) -> None:
        self._read = time.monotonic()
        self._lived = 0.0

    def now(self) -> float:
        previous, self._read = self._read, time.monotonic()
        self._lived += min(self._read - previous, LONGEST_STEP_SECONDS)
        return self._lived
