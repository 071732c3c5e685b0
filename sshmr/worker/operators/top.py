"""`--top`: each task sends its own best to one reducer, keyed so that they arrive in order."""

from __future__ import annotations

import heapq
from itertools import chain, compress, filterfalse, islice, repeat
from operator import ge
from typing import Any, Iterable, Iterator, Sequence

from sshmr.worker.codec import exact
from sshmr.worker.codec.keys import encode_key
from sshmr.worker.jobapi import Step
from sshmr.worker.operators.batches import ordered_batches
from sshmr.worker.operators.combining import Columns
from sshmr.worker.operators.records import Pairs, Records, Text, decode
from sshmr.worker.operators.reductions import Reduction, write_pairs
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.runs import LineBatch
from sshmr.worker.shuffle.sorting import Spill

LARGEST_HEAP = 50_000
RANKED_KEY_LENGTH = 4096  # a longer key is not copied into the rank
_AT_ONCE = 1024


class Top(Reduction):
    def __init__(self, context: Context, count: int) -> None:
        super().__init__(context, Step(reducers=1))
        self._count = count

    def write(self, records: Records, spill: Spill, budget: float) -> None:
        if isinstance(records, Text):
            batches: Iterable[Columns] = map(_last_fields, records.blocks)
        else:
            batches = (batch[:2] for batch in ordered_batches(records))
        if self._count <= LARGEST_HEAP:
            batches = self._best(batches)
        ranked = ((list(map(_shuffle_key, *batch)), list(zip(*batch))) for batch in batches)
        write_pairs(ranked, spill, budget)

    def _best(self, batches: Iterable[Columns]) -> Iterator[Columns]:
        best: list[tuple[Any, Any, Any]] = []  # with their numbers
        least = None  # that can still get in
        for keys, values in batches:
            self.context.steps += 1
            numbers = exact.numbers(keys, values, "--top")
            rows: Iterable[tuple[Any, Any, Any]] = zip(keys, values, numbers)
            if least is None and len(numbers) >= self._count:
                least = heapq.nlargest(self._count, numbers)[-1]
            best += rows if least is None else compress(rows, map(ge, numbers, repeat(least)))
            if len(best) > 2 * self._count:
                best = heapq.nsmallest(self._count, best, key=lambda row: _rank(*row))
                least = best[-1][2]
        best = heapq.nsmallest(self._count, best, key=lambda row: _rank(*row))
        for start in range(0, len(best), _AT_ONCE):
            keys, values, _ = zip(*best[start : start + _AT_ONCE])
            yield keys, values

    def read(self, batches: Iterator[LineBatch]) -> Records:
        records = chain.from_iterable(block.values for block in self.grouped(batches))
        # What earlier releases shuffled has a third item.
        return Pairs((record[:2] for record in islice(records, self._count)), self.verbatim)


def _last_fields(block: bytes) -> tuple[Sequence[str], Sequence[str]]:
    """Splits each line at its last tab into a key and a value. Blank lines are left out."""
    lines = filterfalse(str.isspace, filter(None, decode(block).split("\n")))
    parts = list(chain.from_iterable(map(str.rpartition, lines, repeat("\t"))))
    keys, tabs, values = parts[0::3], parts[1::3], parts[2::3]
    if not all(tabs):
        exact.number(values[tabs.index("")], "", "--top")  # says what is wrong
    return keys, values


def _rank(key: Any, value: Any, number: Any) -> tuple[Any, ...]:
    """Returns a sort key that puts the best first."""
    if isinstance(key, (str, bytes)) and len(key) > RANKED_KEY_LENGTH:
        return exact.negated(number), encode_key(key[: RANKED_KEY_LENGTH + 1]), key
    return exact.negated(number), encode_key(key), str(value)


def _shuffle_key(key: Any, value: Any) -> tuple[Any, ...]:
    """Returns the rank, less a long key, since the record that follows it breaks the tie."""
    rank = _rank(key, value, exact.number(key, value, "--top"))
    return rank[:2] if len(rank[2]) > RANKED_KEY_LENGTH and rank[2] is key else rank
