"""A reduction is all that a step does around its shuffle.

Before the shuffle, records become lines that sort and partition by key. After it, the merged lines
become the step's results. Text crosses as it is. A Python pair crosses as `key TAB value`, and
where the key's bytes lose its types, as they must for True to meet 1, a third field holds the key
exactly.
"""

from __future__ import annotations

import heapq
import math
import random
from collections import Counter
from decimal import Decimal
from functools import partial
from itertools import chain, compress, filterfalse, islice, repeat, starmap
from operator import ge
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence, Union

from sshmr.worker.codec import columns, exact
from sshmr.worker.codec.keys import encode_key, exact_key, prefix_finder
from sshmr.worker.jobapi import Step
from sshmr.worker.operators import batches as batching
from sshmr.worker.operators.batches import Columns, CombiningBuffer, MeasuredDict, PairBatch
from sshmr.worker.operators.command import CommandOperator
from sshmr.worker.operators.function import FunctionOperator, changed_key
from sshmr.worker.operators.groups import GroupedBlock, group_pairs, group_text, join_groups
from sshmr.worker.operators.records import CurrentKey, Pairs, Records, Text, as_pairs, decode
from sshmr.worker.operators.rendering import as_text, tsv_lines
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.runs import LineBatch, leading_fields, split_lines
from sshmr.worker.shuffle.sorting import LineBuffer, Spill, batch_of, deal, expand

Operator = Union[CommandOperator, FunctionOperator]  # a mapper, combiner or reducer of the user's

COMBINING_SHARE = 0.7  # of the budget. The rest is for the lines that it becomes.
ONES_SHARE = 0.3  # of the budget, for counting the pairs whose value is 1
SAMPLED_PER_BATCH = 32
HEAVY_KEYS_KEPT = 200
SHOWN_KEY_LENGTH = 200
LARGEST_HEAP = 50_000
RANKED_KEY_LENGTH = 4096  # a longer key is not copied into the rank


class Reduction:
    """The reduction of Python pairs. Its subclasses are for text, aggregates and --top."""

    verbatim = False  # it is given fields of text lines, and gives them on without a function

    def __init__(
        self, context: Context, step: Step, combiner: Operator | None, reducer: Operator | None
    ) -> None:
        self.context, self.step = context, step
        self.combiner, self.reducer = combiner, reducer
        self._key_fields = step.key_fields or 1  # of a line of text
        self.key_of = leading_fields(self._key_fields)
        self.combines = combiner is not None
        self.emitted = 0  # records, before combining
        self.heavy: Counter[str] = Counter()  # estimated records of the commonest keys
        self._random = random.Random(0)

    def write(self, records: Records, spill: Spill, budget: float) -> None:
        """Spills a task's records as lines for the shuffle, holding at most `budget` bytes."""
        if isinstance(self.combiner, FunctionOperator):
            fewer = self._combined(self.combiner, as_pairs(records), budget)
            write_pairs(fewer, spill, budget * (1 - COMBINING_SHARE))
        else:
            batches = self._counted_batches(as_pairs(records))
            others = _spilling_ones(batches, spill, budget * ONES_SHARE)
            write_pairs(others, spill, budget * (1 - ONES_SHARE))

    def read(self, batches: Iterator[LineBatch]) -> Records:
        """Turns a partition's merged lines into the step's results."""
        if isinstance(self.reducer, FunctionOperator):
            return self.reducer.reduce(self.grouped(batches))
        blocks = group_pairs(expand(batches))
        return self._reduce(blocks, lambda key, values: zip(repeat(key), values))

    def grouped(self, batches: Iterator[LineBatch]) -> Iterator[GroupedBlock]:
        """Turns merged lines into keys with their values, as a reducer or `--sample` gets them."""
        return group_pairs(expand(batches), self.step.key_fields)

    def partition_key(self) -> Callable[[bytes], bytes]:
        """Returns a function from a line to what decides its partition."""
        fields = self.step.partition_fields or self.step.key_fields
        return prefix_finder(fields) if fields else leading_fields(1)

    def deal(self, count: int, ranges: list[bytes] | None, lines: list[bytes]) -> list[list[bytes]]:
        return deal(lines, count, self.partition_key(), ranges)

    def _reduce(
        self, blocks: Iterator[GroupedBlock], reduce: Callable[[Any, Iterator[Any]], Iterable[Any]]
    ) -> Pairs:
        """Returns the pairs that `reduce` makes of each key and its values."""
        groups = join_groups(self.context, blocks, current := CurrentKey())
        return Pairs(chain.from_iterable(starmap(reduce, groups)), self.verbatim, current)

    def _counted_batches(self, pairs: Pairs) -> Iterator[PairBatch]:
        for batch in batching.unordered_batches(pairs):
            self._count_emitted(batch.keys + batch.ones, lambda key: key)
            yield batch

    def _count_emitted(self, items: Sequence[Any], key_of: Callable[[Any], Any]) -> None:
        """Counts the records, and estimates from a few of them which keys are commonest."""
        self.context.steps += 1
        self.emitted += len(items)
        size = min(SAMPLED_PER_BATCH, 1 + len(items) // min(128, 1 + self.emitted // 1000))
        sample = items if len(items) <= 2 * size else self._random.choices(items, k=size)
        for name, times in Counter(_name(key_of(item)) for item in sample).items():
            self.heavy[name] += times * len(items) // len(sample)
        if len(self.heavy) > 2 * HEAVY_KEYS_KEPT:
            self.heavy = Counter(dict(self.heavy.most_common(HEAVY_KEYS_KEPT)))

    def _combined(self, by: FunctionOperator, pairs: Pairs, budget: float) -> Iterator[Columns]:
        buffer = CombiningBuffer(by.combine, as_text=isinstance(self, TextReduction))
        return buffer.combined(self._counted_batches(pairs), budget * COMBINING_SHARE)


def _name(key: Any) -> str:
    """Returns a key as the summary shows it."""
    key = decode(key[: 4 * SHOWN_KEY_LENGTH]) if isinstance(key, bytes) else key
    return (key if isinstance(key, str) else repr(key))[:SHOWN_KEY_LENGTH]


def encode_pairs(keys: Sequence[Any], values: Sequence[Any]) -> list[bytes]:
    tokens = columns.encode_values(values)
    if not batching.are_plain(keys) and any(exact_keys := list(map(exact_key, keys))):
        tokens = [token + b"\t" + key if key else token for token, key in zip(tokens, exact_keys)]
    return list(map(b"".join, zip(columns.encode_keys(keys), repeat(b"\t"), tokens, repeat(b"\n"))))


def write_pairs(batches: Iterable[Columns], spill: Spill, budget: float) -> None:
    buffer = LineBuffer(budget, spill)
    for keys, values in batches:
        buffer.add(encode_pairs(keys, values))
    buffer.flush()


def _spilling_ones(batches: Iterable[PairBatch], spill: Spill, budget: float) -> Iterator[Columns]:
    """Counts and spills the pairs whose value is 1, encoding each key once. Yields the others."""
    ones: Counter[Any] = Counter()
    table = MeasuredDict(ones, batching.ENTRY_BYTES)  # each entry becomes one of a table of lines

    def flush() -> None:
        lines: dict[bytes, int] = {}
        for keys, counts in table.drain():
            lines.update(zip(encode_pairs(keys, [1] * len(keys)), counts))
        if lines:
            spill(list(lines), lines if max(lines.values()) > 1 else None)

    for batch in batches:
        if batching.are_plain(batch.ones):
            ones.update(batch.ones)
            if table.measure() > budget:
                flush()
            yield batch.keys, batch.values
        else:
            yield batch.columns()
    flush()


class TextReduction(Reduction):
    def partition_key(self) -> Callable[[bytes], bytes]:
        return leading_fields(self.step.partition_fields or self._key_fields)

    def write(self, records: Records, spill: Spill, budget: float) -> None:
        if isinstance(self.combiner, FunctionOperator) and isinstance(records, Pairs):
            # Combining comes first, while the values still have their types.
            last = LineBuffer(budget * (1 - COMBINING_SHARE), spill)
            for keys, values in self._combined(self.combiner, records, budget):
                last.add(split_lines(tsv_lines(keys, values, records.verbatim)))
        else:
            last = LineBuffer(budget / 4 if self.combines else budget, spill)
            first = LineBuffer(budget / 2, partial(self._combine, last)) if self.combines else last
            for block in as_text(records):
                lines = self.lines_of(block)
                self._count_emitted(lines, self.key_of)
                first.add(lines, len(block))
            first.flush()
        last.flush()

    def lines_of(self, block: bytes) -> list[bytes]:
        """Turns a block of a mapper's output into the lines that cross the shuffle."""
        return split_lines(block)

    def _combine(
        self, into: LineBuffer, lines: list[bytes], counts: Mapping[bytes, int] | None
    ) -> None:
        lines.sort()
        for result in self.combine(batch_of(lines, counts), set(map(self.key_of, lines))):
            into.add(result)

    def combine(self, batch: LineBatch, keys: set[bytes]) -> Iterable[list[bytes]]:
        assert self.combiner
        output = self.combiner.reduce_text(Text(expand([batch]), self._key_fields))
        if isinstance(output, Pairs):
            output = output._replace(verbatim=True)
        for lines in map(split_lines, as_text(output)):
            if strangers := set(map(self.key_of, lines)) - keys:
                raise changed_key(decode(min(strangers)))
            yield lines

    def read(self, batches: Iterator[LineBatch]) -> Records:
        text = Text(expand(batches), self._key_fields)
        return self.reducer.reduce_text(text) if self.reducer else text

    def grouped(self, batches: Iterator[LineBatch]) -> Iterator[GroupedBlock]:
        return group_text(Text(expand(batches), self._key_fields))


class Top(Reduction):
    """`--top`: each task sends its best to one reducer, keyed so that they arrive in order."""

    def __init__(self, context: Context, count: int) -> None:
        super().__init__(context, Step(reducers=1), None, None)
        self._count = count

    def write(self, records: Records, spill: Spill, budget: float) -> None:
        if isinstance(records, Text):
            batches: Iterable[Columns] = map(_last_fields, records.blocks)
        else:
            batches = (batch[:2] for batch in batching.ordered_batches(records))
        if self._count <= LARGEST_HEAP:
            batches = self._best(batches)
        ranked = ((list(map(_shuffle_key, *batch)), list(zip(*batch))) for batch in batches)
        write_pairs(ranked, spill, budget)

    def _best(self, batches: Iterable[Columns]) -> Iterator[Columns]:
        best: list[tuple[Any, Any, Any]] = []  # with their numbers
        least = -math.inf  # that can still get in
        for keys, values in batches:
            self.context.steps += 1
            numbers = exact.numbers(keys, values, "--top")
            best += compress(zip(keys, values, numbers), map(ge, numbers, repeat(least)))
            if len(best) > 2 * self._count:
                best = heapq.nsmallest(self._count, best, key=lambda row: _rank(*row))
                least = best[-1][2]
        for key, value, _ in heapq.nsmallest(self._count, best, key=lambda row: _rank(*row)):
            yield [key], [value]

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
    negated = number.copy_negate() if isinstance(number, Decimal) else -number  # minus would round
    if isinstance(key, (str, bytes)) and len(key) > RANKED_KEY_LENGTH:
        return negated, encode_key(key[: RANKED_KEY_LENGTH + 1]), key
    return negated, encode_key(key), str(value)


def _shuffle_key(key: Any, value: Any) -> tuple[Any, ...]:
    """Returns the rank, less a long key, since the record that follows it breaks the tie."""
    rank = _rank(key, value, exact.number(key, value, "--top"))
    return rank[:2] if len(rank[2]) > RANKED_KEY_LENGTH and rank[2] is key else rank
