"""How long to wait before trying again."""

from __future__ import annotations

import math
import random
import time
from typing import Iterator


def pauses(first: float = 0.1, longest: float = 2, patience: float = math.inf) -> Iterator[float]:
    """Yields doubling pauses, with jitter so that many who failed together return apart.

    They end `patience` seconds after the first one is taken.
    """
    deadline = time.monotonic() + patience
    pause = first
    while time.monotonic() < deadline:
        yield random.uniform(pause, 2 * pause)
        pause = min(2 * pause, longest)
