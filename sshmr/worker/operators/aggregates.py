"""`--aggregate`: the built-in combiners and reducers, and the reduction that runs one."""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from decimal import Decimal, localcontext
from itertools import groupby, islice, repeat
from typing import Any, Iterable, Iterator, Sequence

from sshmr.worker.codec import exact
from sshmr.worker.codec.columns import encode_keys
from sshmr.worker.codec.keys import decode_key
from sshmr.worker.inputs.text import in_slices, whole_lines
from sshmr.worker.jobapi import Step
from sshmr.worker.operators.batches import Columns, CombiningBuffer, MeasuredDict, PairBatch
from sshmr.worker.operators.groups import GroupedBlock, group_pairs
from sshmr.worker.operators.records import Pairs, Records, Text, decode, split_block, text_keys
from sshmr.worker.operators.reductions import COMBINING_SHARE, Reduction, write_pairs
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.runs import LineBatch
from sshmr.worker.shuffle.sorting import Spill, expand

PARSED_BYTES = 1 << 15  # so that a block's fields leave the processor's cache to the table
_STATES_AT_ONCE = 8192
_BLANK_LINE = re.compile(rb"^[^\S\n]*\n", re.MULTILINE)


class Aggregate(CombiningBuffer):
    """`add` turns values into states, which tasks combine and the shuffle carries.

    `finish` turns a key's states into its result. One object serves one task.
    """

    def __init__(self, option: str) -> None:
        super().__init__(self._combine_groups)
        self.option = option  # as messages name it

    def combine(self, states: list[Any]) -> Sequence[Any]:
        """Returns fewer states that give the same result. It may run any number of times."""
        return [self.finish(iter(states))]

    def finish(self, states: Iterator[Any]) -> Any:
        """Returns one key's result. Its states may not fit in memory. Equal ones are adjacent."""
        raise NotImplementedError

    def _combine_groups(self, groups: Iterable[tuple[Any, Any]]) -> Columns:
        pairs = [(key, state) for key, group in groups for state in self.combine(group)]
        return [key for key, _ in pairs], [state for _, state in pairs]


class Count(Aggregate):
    def add(self, keys: Sequence[Any], values: Sequence[Any]) -> None:
        self._ones.entries.update(keys)

    def drain(self) -> Iterator[Columns]:
        return self._ones.drain()

    def finish(self, states: Iterator[int]) -> int:
        return sum(states)


class Distinct(Aggregate):
    def add(self, keys: Sequence[Any], values: Sequence[Any]) -> None:
        super().add(keys, encode_keys(values))  # values are the same if they would be one key

    def combine(self, states: list[bytes]) -> list[bytes]:
        return list(dict.fromkeys(states))

    def finish(self, states: Iterator[bytes]) -> int:
        return sum(1 for _ in groupby(states))


class NumericAggregate(Aggregate):
    """Keeps one running number for each key, which is quicker than a list of states.

    Amounts such as 123.45 run as whole hundredths, in one table for each number of places. Floats
    cannot be added exactly one by one, so they are left to `combine`.
    """

    value_bytes = 104  # a Decimal

    def __init__(self, option: str) -> None:
        super().__init__(option)
        self._tables: dict[int, MeasuredDict] = defaultdict(
            lambda: MeasuredDict(defaultdict(int), self.value_bytes)
        )

    def update(self, results: dict[Any, Any], keys: Sequence[Any], numbers: Sequence[Any]) -> None:
        """Takes ints or Decimals into `results`, where a missing key reads as 0."""
        raise NotImplementedError

    def add(self, keys: Sequence[Any], values: Sequence[Any]) -> None:
        numbers, places = exact.fixed_point(values) or (exact.numbers(keys, values, self.option), 0)
        if not places and float in set(map(type, numbers)):
            super().add(keys, numbers)
        else:
            self.update(self._tables[places].entries, keys, numbers)

    def fits(self, budget: float) -> bool:
        used = sum(table.measure() for table in self._tables.values())
        return used <= budget and super().fits(budget - used)

    def drain(self) -> Iterator[Columns]:
        for places, table in self._tables.items():
            for keys, results in table.drain():
                yield keys, self.as_states(keys, exact.from_fixed_point(results, places))
        yield from super().drain()

    def as_states(self, keys: Sequence[Any], results: list[Any]) -> list[Any]:
        return results


class Min(NumericAggregate):
    def update(self, results: dict[Any, Any], keys: Sequence[Any], numbers: Sequence[Any]) -> None:
        for key, number in zip(keys, numbers):
            if number < results.setdefault(key, number):
                results[key] = number

    def finish(self, states: Iterator[Any]) -> Any:
        return min(states)


class Max(NumericAggregate):
    def update(self, results: dict[Any, Any], keys: Sequence[Any], numbers: Sequence[Any]) -> None:
        for key, number in zip(keys, numbers):
            if number > results.setdefault(key, number):
                results[key] = number

    def finish(self, states: Iterator[Any]) -> Any:
        return max(states)


class Sum(NumericAggregate):
    """Is exact until the result is rounded, once."""

    def update(self, results: dict[Any, Any], keys: Sequence[Any], numbers: Sequence[Any]) -> None:
        with localcontext(exact.UNBOUNDED):
            for key, number in zip(keys, numbers):
                results[key] += number

    def combine(self, states: list[Any]) -> list[Any]:
        return exact.partial_sums(states)

    def finish(self, states: Iterator[Any]) -> Any:
        terms = self._combine_all(states)
        return terms[0] if len(terms) == 1 else exact.rounded_quotient(terms, 1)

    def _combine_all(self, states: Iterator[Any]) -> list[Any]:
        some = list(islice(states, _STATES_AT_ONCE))
        while len(some) >= _STATES_AT_ONCE:
            some = [*self.combine(some), *islice(states, _STATES_AT_ONCE)]
        return self.combine(some)


class Mean(Sum):
    """A state is one number, or a partial sum and how many numbers it adds to the count."""

    value_bytes = 2 * Sum.value_bytes  # with its count

    def __init__(self, option: str) -> None:
        super().__init__(option)
        self._counts: Counter[Any] = Counter()

    def update(self, results: dict[Any, Any], keys: Sequence[Any], numbers: Sequence[Any]) -> None:
        super().update(results, keys, numbers)
        self._counts.update(keys)

    def as_states(self, keys: Sequence[Any], results: list[Any]) -> list[Any]:
        return list(zip(results, map(self._counts.pop, keys, repeat(0))))

    def combine(self, states: list[Any]) -> list[Any]:
        numbers, counts = zip(*[state if type(state) is tuple else (state, 1) for state in states])
        first, *others = exact.partial_sums(numbers)
        return [(first, sum(counts)), *zip(others, repeat(0))]

    def finish(self, states: Iterator[Any]) -> Any:
        terms, (count, *_) = zip(*self._combine_all(states))
        if len(terms) == 1 and type(total := terms[0]) is not float:
            numerator, denominator = total.as_integer_ratio()
            whole, rest = divmod(numerator, denominator * count)
            if not rest:  # which is exact at any size, unlike a float
                return whole if exact.is_integer(total) else Decimal(f"{Decimal(whole)}.0")
        return exact.rounded_quotient(terms, count)


_KINDS = {kind.__name__.lower(): kind for kind in (Count, Sum, Min, Max, Mean, Distinct)}


class AggregateReduction(Reduction):
    """Decimal objects from a function cross the shuffle as strings, to tell them from text's."""

    def __init__(self, context: Context, step: Step, of_text: bool, consumer: str) -> None:
        """`consumer` is what reads the results: "python", "aggregate" or "text"."""
        super().__init__(context, step, None, None)
        self._aggregate = _KINDS[step.aggregate or ""](f"--aggregate {step.aggregate}")
        self._of_text, self._consumer = of_text, consumer
        self._has_decimal_objects = False

    def write(self, records: Records, spill: Spill, budget: float) -> None:
        batches = self._of_lines(records) if isinstance(records, Text) else self._of_pairs(records)
        states = self._aggregate.combined(batches, budget * COMBINING_SHARE)
        write_pairs(map(self._for_shuffle, states), spill, budget * (1 - COMBINING_SHARE))

    def _of_lines(self, text: Text) -> Iterator[PairBatch]:
        needs_numbers = isinstance(self._aggregate, NumericAggregate)
        for block in whole_lines(in_slices(text.blocks, PARSED_BYTES), sys.maxsize):
            keys, values = split_block(block, self._key_fields)
            if needs_numbers and not all(map(bytes.strip, values)):
                # A blank line has neither key nor number, so it adds to nothing.
                keys, values = split_block(_BLANK_LINE.sub(b"", block), self._key_fields)
            self._count_emitted(keys, lambda key: key)
            yield PairBatch(keys, values, [], [])

    def _of_pairs(self, pairs: Pairs) -> Iterator[PairBatch]:
        for batch in self._counted_batches(pairs):
            keys, values = batch.columns()
            if fields := self.step.key_fields:
                keys = [key[:fields] if isinstance(key, tuple) else key for key in keys]
            self._has_decimal_objects |= Decimal in set(map(type, batch.values))
            yield PairBatch(keys, values, [], [])

    def _for_shuffle(self, batch: Columns) -> Columns:
        keys, states = batch
        if self._of_text and self._key_fields > 1:
            keys = list(map(tuple, map(bytes.split, keys, repeat(b"\t"))))
        if self._has_decimal_objects:
            states = [str(state) if type(state) is Decimal else state for state in states]
        return keys, states

    def _from_shuffle(self, block: GroupedBlock) -> GroupedBlock:
        if self._of_text:
            keys = block.keys if self._key_fields == 1 else list(map(b"\t".join, block.keys))
            block = block._replace(keys=text_keys(keys, self._key_fields))
        elif str in set(map(type, block.values)):
            self._has_decimal_objects = True
            block.values[:] = [Decimal(s) if type(s) is str else s for s in block.values]
        return block

    def read(self, batches: Iterator[LineBatch]) -> Records:
        blocks = map(self._from_shuffle, group_pairs(expand(batches)))
        return self._reduce(blocks, lambda key, states: [(key, self._result(states))])

    def _result(self, states: Iterator[Any]) -> Any:
        if type(result := self._aggregate.finish(states)) is not Decimal:
            return result
        if self._consumer == "text":
            return exact.simplest(result)
        if self._has_decimal_objects:
            return result
        if self._consumer == "python":  # as Python would have added the numbers
            return int(result) if exact.is_integer(result) else exact.rounded_quotient([result], 1)
        return str(result)

    def grouped(self, batches: Iterator[LineBatch]) -> Iterator[GroupedBlock]:
        for block in map(self._from_shuffle, group_pairs(expand(batches))):
            # A state of bytes is a value that `distinct` has encoded as a key.
            values = (decode_key(s) if type(s) is bytes else s for s in block.values)
            yield block._replace(values=[decode(v) if type(v) is bytes else v for v in values])
