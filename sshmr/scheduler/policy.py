"""Judgements that affect speed alone: where partitions go, and what counts as skewed or slow."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping

from sshmr.scheduler.ledger import Task

SKEW_RATIO = 2  # against the mean of the other partitions
SKEW_MIN_RECORDS = 1000
SLOW_RATIO = 1.5
SLOW_GRACE_SECONDS = 0.3


def deal(tasks: list[Task], slots: Mapping[str, int], load: Counter[str]) -> dict[str, list[Task]]:
    """Gives each task to the host with the fewest tasks per slot."""
    heap = [(load[host] / count, rank, host) for rank, (host, count) in enumerate(slots.items())]
    heapq.heapify(heap)
    hands: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        _, rank, host = heap[0]
        hands[host].append(task)
        heapq.heapreplace(heap, ((load[host] + len(hands[host])) / slots[host], rank, host))
    return hands


def size_of(task: Task) -> int:
    return task.spec.size if task.spec else task.records


def ranges_for(task: Task) -> int:
    """How many key ranges to cut a consumer's partition into, or 0 to reduce it whole."""
    assert task.source
    spec, records = task.source.spec, size_of(task)
    peers = len(task.source.consumers) - 1
    if spec.ranges or not spec.may_split or not peers or records < SKEW_MIN_RECORDS:
        return spec.ranges
    others = max(1.0, (task.source.records - records) / peers)
    if records <= SKEW_RATIO * others:
        return 0
    return min(math.ceil(records / others), 2 * (peers + 1))


class Pace:
    """Recent tasks' durations by stage, to tell a straggler from a task that is merely large."""

    def __init__(self) -> None:
        self._recent: dict[int, deque[tuple[float, int]]] = defaultdict(lambda: deque(maxlen=31))

    def note(self, task: Task, seconds: float) -> None:
        if not task.ranges:
            self._recent[task.stage].append((seconds, size_of(task)))

    def is_slow(self, task: Task, seconds: float) -> bool:
        recent = sorted(self._recent[task.stage])
        if not recent:
            return False
        typical, size = recent[(len(recent) - 1) // 2]
        expected = typical * max(1.0, size_of(task) / max(1, size))
        return seconds > SLOW_RATIO * expected + SLOW_GRACE_SECONDS
