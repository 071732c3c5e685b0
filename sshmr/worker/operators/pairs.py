"""The reduction of Python pairs.

A pair crosses the shuffle as `key TAB value`. Where the key's bytes lose its types, as they must
for True to meet 1, a third field holds the key exactly.
"""

from __future__ import annotations

from collections import Counter
from itertools import chain, repeat
from typing import Any, Callable, Iterable, Iterator, Sequence

from sshmr.worker.codec import columns
from sshmr.worker.codec.keys import exact_key, prefix_finder
from sshmr.worker.jobapi import Step
from sshmr.worker.operators.base import Reduction, pair_key_name
from sshmr.worker.operators.batches import PairBatch, unordered_batches
from sshmr.worker.operators.combining import (
    ENTRY_BYTES,
    Columns,
    CombiningBuffer,
    MeasuredDict,
    hashing,
)
from sshmr.worker.operators.function import FunctionOperator
from sshmr.worker.operators.groups import Groups, group_pairs, join_groups
from sshmr.worker.operators.records import CurrentKey, Pairs, Records, as_pairs
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.merging import expand
from sshmr.worker.shuffle.runs import LineBatch
from sshmr.worker.shuffle.sorting import LineBuffer, Spill

COMBINING_SHARE = 0.7  # of the budget. The rest is for the lines that it becomes.
ONES_SHARE = 0.3


def encode_pairs(keys: Sequence[Any], values: Sequence[Any]) -> list[bytes]:
    tokens = columns.encode_values(values)
    if any(exact_keys := list(map(exact_key, keys))):
        tokens = [token + b"\t" + key if key else token for token, key in zip(tokens, exact_keys)]
    return list(map(b"".join, zip(columns.encode_keys(keys), repeat(b"\t"), tokens, repeat(b"\n"))))


def write_pairs(batches: Iterable[Columns], spill: Spill, budget: float) -> None:
    buffer = LineBuffer(budget, spill)
    for keys, values in batches:
        buffer.add(encode_pairs(keys, values))
    buffer.flush()


def emitted_batches(reduction: Reduction, pairs: Pairs) -> Iterator[PairBatch]:
    for batch in unordered_batches(pairs):
        reduction.note_emitted(batch.keys, pair_key_name)
        reduction.note_emitted(batch.ones, pair_key_name)
        yield batch


def combined(
    batches: Iterable[PairBatch], combiner: FunctionOperator, budget: float
) -> Iterator[Columns]:
    buffer = CombiningBuffer(combiner.combine)
    for batch in batches:
        buffer.add(batch.keys, batch.values, batch.ones)
        if not buffer.fits(budget):
            yield from buffer.drain()
    yield from buffer.drain()


def _spilling_ones(batches: Iterable[PairBatch], spill: Spill, budget: float) -> Iterator[Columns]:
    """Pairs whose value is 1 are counted, and encoded once for each key. Yields the others."""
    ones: Counter[Any] = Counter()
    table = MeasuredDict(ones, 2 * ENTRY_BYTES)  # each entry becomes one of a table of lines

    def flush() -> None:
        lines: dict[bytes, int] = {}
        for keys, counts in table.drain():
            for line, count in zip(encode_pairs(keys, [1] * len(keys)), counts):
                lines[line] = lines.get(line, 0) + count
        spill(list(lines), lines if lines and max(lines.values()) > 1 else None)

    for batch in batches:
        with hashing(batch.ones):
            ones.update(batch.ones)
        if table.measure() > budget:
            flush()
        yield batch.keys, batch.values
    flush()


class PairReduction(Reduction):
    yields_pairs = True
    combiner: FunctionOperator | None
    reducer: FunctionOperator | None

    def __init__(
        self,
        context: Context,
        step: Step,
        combiner: FunctionOperator | None = None,
        reducer: FunctionOperator | None = None,
    ) -> None:
        super().__init__(context, step)
        self.combiner, self.reducer = combiner, reducer

    def partition_key(self) -> Callable[[bytes], bytes] | None:
        fields = self.step.partition_fields or self.step.key_fields
        return prefix_finder(fields) if fields else None

    def write(self, records: Records, spill: Spill, budget: float) -> None:
        batches = emitted_batches(self, as_pairs(records))
        if self.combiner:
            fewer = combined(batches, self.combiner, budget * COMBINING_SHARE)
            write_pairs(fewer, spill, budget * (1 - COMBINING_SHARE))
        else:
            others = _spilling_ones(batches, spill, budget * ONES_SHARE)
            write_pairs(others, spill, budget * (1 - ONES_SHARE))

    def read(self, batches: Iterator[LineBatch]) -> Records:
        if self.reducer:
            return self.reducer.reduce(group_pairs(expand(batches), self.step.key_fields))
        groups = join_groups(self.context, group_pairs(expand(batches)), current := CurrentKey())
        pairs = chain.from_iterable(zip(repeat(key), values) for key, values in groups)
        return Pairs(pairs, self.verbatim, current)

    def preview(self, batches: Iterator[LineBatch]) -> Groups | None:
        blocks = group_pairs(expand(batches), self.step.key_fields)
        return join_groups(self.context, blocks, CurrentKey())
