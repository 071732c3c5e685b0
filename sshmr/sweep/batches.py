"""Which items each task of a sweep gets. It has no clock and does no I/O.

An item is waiting, held by one batch, or settled. Batches are sized by the pace of the latest
ones. A batch that turns out slow gives back the items that it has not begun, and whatever a batch
has not settled when it ends is waiting again. Waiting items go out lowest first.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

BATCH_SECONDS = 0.25  # at first; a long sweep gets longer batches, to keep its journal short
LONGEST_SECONDS = 10
LEAST_SECONDS = 0.02  # a shorter batch would cost more to start than it does to run
BATCH_BYTES = 2 << 20
MAX_ITEMS = 50_000
GROWTH = 8  # how much larger a batch may be than the one that was measured


@dataclass(eq=False, slots=True)
class Batch:
    held: list[int]
    careful: bool  # each result is sent before the next item starts, so a crash has one suspect
    seconds: float  # how long it is meant to take


class Batcher:
    def __init__(self, wanted: Sequence[int]) -> None:
        """`wanted` has the positions, in rising order, of the items that are to be computed."""
        self._wanted, self._taken = wanted, 0
        self._returned: list[int] = []  # a heap
        self._open: set[int] = set()  # taken, and not yet settled
        self._suspects: set[int] = set()
        self.unsettled = len(wanted)
        self.failures: Counter[int] = Counter()
        self._batch_seconds = BATCH_SECONDS
        self._seconds_each, self._measured, self._bytes_each = BATCH_SECONDS, 1, 1.0

    def grow(self, total: int) -> None:
        """For a sweep without an end: all items up to `total` are wanted."""
        if not self.unsettled:  # the next ones may be of another kind
            self._seconds_each, self._measured = BATCH_SECONDS, 1
        self.unsettled += total - len(self._wanted)
        self._wanted = range(total)

    @property
    def next_waiting(self) -> int | None:
        while self._returned and self._returned[0] not in self._open:
            heapq.heappop(self._returned)  # a rival attempt has done it meanwhile
        if self._returned:
            return self._returned[0]
        return self._wanted[self._taken] if self._taken < len(self._wanted) else None

    def take(self, slots: int, elapsed: float) -> Batch:
        """The next batch. Some item must be waiting."""
        self._batch_seconds = min(max(BATCH_SECONDS, elapsed / 100), LONGEST_SECONDS)
        size = self._size(slots)
        held: list[int] = []
        while len(held) < size and self.next_waiting is not None and self._returned:
            if held and self._returned[0] in self.failures:
                return self._batch(held)
            held.append(heapq.heappop(self._returned))
            if held[0] in self.failures:  # alone, so that the scheduler can try another host
                return self._batch(held)
        fresh = self._wanted[self._taken : self._taken + size - len(held)]
        self._taken += len(fresh)
        self._open.update(fresh)
        return self._batch([*held, *fresh])

    def take_all(self) -> Sequence[int]:
        """For a job that deals the items out itself."""
        self._open.update(self._wanted)
        self._taken = len(self._wanted)
        return self._wanted

    def _batch(self, held: list[int]) -> Batch:
        careful = len(held) == 1 or not self._suspects.isdisjoint(held)
        return Batch(held, careful, self._batch_seconds)

    def _size(self, slots: int) -> int:
        waiting = len(self._returned) + len(self._wanted) - self._taken
        # Batches shrink towards the end, so that all slots finish together.
        share = max(waiting / (2 * slots), LEAST_SECONDS / self._seconds_each)
        limits = self._batch_seconds / self._seconds_each, BATCH_BYTES / self._bytes_each
        return max(1, int(min(share, *limits, GROWTH * self._measured, MAX_ITEMS)))

    def note_pace(self, items: int, seconds: float) -> None:
        if items > 0:
            self._seconds_each, self._measured = max(1e-9, seconds / items), items

    def note_size(self, items: int, size: int) -> None:
        self._bytes_each = max(1.0, size / max(1, items))

    def open_items(self, batch: Batch) -> list[int]:
        return [item for item in batch.held if item in self._open]

    def settle(self, item: int) -> bool:
        """False if the item was settled before, so that each has exactly one outcome."""
        if item not in self._open:
            return False
        self._open.remove(item)
        self._suspects.discard(item)
        self.failures.pop(item, None)
        self.unsettled -= 1
        return True

    def give_back(self, batch: Batch, items: Iterable[int]) -> None:
        leaving = set(items)
        for item in self.open_items(batch):
            if item in leaving:
                heapq.heappush(self._returned, item)
        batch.held = [item for item in batch.held if item not in leaving]

    def isolate(self, items: Iterable[int]) -> None:
        """Each of these gets a batch of its own from now on."""
        self.failures.update(dict.fromkeys(items, 0))

    def suspect(self, items: Iterable[int]) -> None:
        """One of these ended its process, and the results before it were lost with that."""
        self._suspects.update(items)
