"""What a host has to offer."""

from __future__ import annotations

import math
import os
import sys
from contextlib import suppress

from sshmr.worker.runtime.protocol import Json


def describe() -> Json:
    return {
        "python": list(sys.version_info[:3]),
        "cores": _usable_cores(),
        "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    }


def _usable_cores() -> int:
    """Fewer than the machine has, under an affinity mask or a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in _read(name).split())
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _read(name: str) -> str:
    with open(f"/sys/fs/cgroup/{name}") as file:
        return file.read()
