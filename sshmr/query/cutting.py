"""How many tasks a query gets. DuckDB is quick but takes a moment to start, so they are large."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from sshmr.job.plan import MAX_DEFAULT_PARTITIONS, UNPACKED_RATIO, PlannedFile, Range
from sshmr.query.planner.stages import Partitions

LEAST_TASK_BYTES = 8 << 20
LARGEST_TASK_BYTES = 256 << 20
PARTITION_BYTES = 32 << 20  # of input; filters and partial aggregates leave much less
MOST_PARTITIONS_OF_GROUPS = 64  # each map writes a file for each, however few its groups
FILE_COST_BYTES = 32 << 10


def weight(file: PlannedFile) -> int:
    """About the bytes of text that the file stands for."""
    is_parquet = file.format is not None and file.format["name"] == "bytes"
    ratio = UNPACKED_RATIO if file.first["compressed"] or is_parquet else 1
    return int(file.first["size"]) * ratio + FILE_COST_BYTES


def plan_maps(files: Sequence[PlannedFile], slots: Mapping[str, int]) -> list[list[Range]]:
    """Tasks of equal weight, in the files' order, as many as fill the holders' slots evenly."""
    by_hosts: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, file in enumerate(files):
        by_hosts[file.hosts].append(number)
    tasks: list[list[Range]] = []
    for hosts, numbers in by_hosts.items():
        total = sum(weight(files[number]) for number in numbers)
        cores = sum(slots[host] for host in hosts or slots)
        waves = math.ceil(total / cores / LARGEST_TASK_BYTES)
        target = total / max(1, min(cores * waves, total // LEAST_TASK_BYTES))
        shares: dict[int, list[Range]] = defaultdict(list)
        before = 0
        for number in numbers:
            for share, part in _shares(files[number], number, before, target):
                shares[share].append(part)
            before += weight(files[number])
        tasks += shares.values()
    return tasks


def _shares(file: PlannedFile, number: int, before: int, target: float) -> list[tuple[int, Range]]:
    """The file's ranges, each with the task into whose stretch of the total weight it falls."""
    size, heft = file.first["size"], weight(file)
    edges = [0, heft]
    if file.first["splittable"]:
        margin = target / 16  # not worth a cut
        tasks = range(
            math.ceil((before + margin) / target), math.ceil((before + heft - margin) / target)
        )
        edges[1:1] = (round(task * target - before) for task in tasks)
    return [
        (
            int((before + (low + high) / 2) / target),
            Range(number, size * low // heft, size * high // heft),
        )
        for low, high in pairwise(edges)
    ]


def partitions_for(total: int, slots: Mapping[str, int], memory: int) -> Partitions:
    """One, where a second stage of reducers would cost more than it saves."""
    cores = sum(slots.values())
    busy = max(1, min(total // min(PARTITION_BYTES, memory // 8), cores))
    # Rows that may not fit in memory need a shuffle by key, by which a reduce can slice them.
    least = 2 if total > memory // 32 else 1
    for_rows = min(max(busy, least, total // memory), MAX_DEFAULT_PARTITIONS)
    return Partitions(for_rows, for_groups=min(busy, MOST_PARTITIONS_OF_GROUPS))
