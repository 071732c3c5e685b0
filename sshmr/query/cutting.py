"""How many tasks a query gets. DuckDB is quick but takes a moment to start, so they are large."""

import math
from collections.abc import Mapping

from sshmr.job.plan import MAX_DEFAULT_PARTITIONS
from sshmr.query.planner.stages import Partitions

LEAST_TASK_BYTES = 8 << 20
LARGEST_TASK_BYTES = 256 << 20
PARTITION_BYTES = 32 << 20  # of input; filters and partial aggregates leave much less
MOST_PARTITIONS_OF_GROUPS = 64  # each map writes a file for each, however few its groups


def count_maps(total: int, slots: int) -> int:
    """As many as fill the slots evenly."""
    waves = math.ceil(total / slots / LARGEST_TASK_BYTES)
    return max(1, min(slots * waves, total // LEAST_TASK_BYTES))


def partitions_for(total: int, slots: Mapping[str, int], memory: int) -> Partitions:
    """One, where a second stage of reducers would cost more than it saves."""
    cores = sum(slots.values())
    busy = max(1, min(total // min(PARTITION_BYTES, memory // 8), cores))
    # Rows that may not fit in memory need a shuffle by key, by which a reduce can slice them.
    least = 2 if total > memory // 32 else 1
    for_rows = min(max(busy, least, total // memory), MAX_DEFAULT_PARTITIONS)
    return Partitions(for_rows, for_groups=min(busy, MOST_PARTITIONS_OF_GROUPS))
