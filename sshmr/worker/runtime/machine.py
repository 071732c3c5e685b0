"""What a host has to offer, and its clock."""

import builtins
import math
import os
import sys
import time
from contextlib import suppress
from typing import Iterator

LONGEST_STEP_SECONDS = 1.0


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def load_site() -> None:
    """Makes installed packages importable. Python starts without, which halves its time."""
    if sys.flags.no_site and not hasattr(builtins, "exit"):  # which site adds
        import site

        site.main()


def usable_cores() -> int:
    """Counts the cores that an affinity mask and any CPU quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *cpu_quotas("/proc/self/cgroup", "/sys/fs/cgroup")])


def cpu_quotas(membership: str, mount: str) -> Iterator[int]:
    """Yields the quotas, in cores, of this process's cgroup and of each above it."""
    for line in read_text(membership).splitlines() or ["0::/", "1:cpu:/"]:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, names = mount, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, names = f"{mount}/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        steps = path.rstrip("/").split("/")
        for depth in range(len(steps)):
            folder = root + "/".join(steps[: depth + 1])
            fields = " ".join(read_text(f"{folder}/{name}") for name in names).split()
            with suppress(ValueError):  # no file, or "max"
                quota, period = map(int, fields)
                if quota > 0:
                    yield math.ceil(quota / period)


def read_text(path: str) -> str:
    """Reads one of the kernel's files, or gives "" on a system that lacks it."""
    with suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read()
    return ""


class WakingClock:
    """A monotonic clock that leaves out suspensions, so that they cause no timeouts.

    Read it at least once a second. A longer gap between readings counts as one second.
    """

    def __init__(self) -> None:
        self._read = time.monotonic()
        self._lived = 0.0

    def now(self) -> float:
        previous, self._read = self._read, time.monotonic()
        self._lived += min(self._read - previous, LONGEST_STEP_SECONDS)
        return self._lived
