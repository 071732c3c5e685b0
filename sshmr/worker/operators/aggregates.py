"""`--aggregate` and `--top`: built-in combiners and reducers, over text or pairs."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from itertools import chain, filterfalse, groupby, islice
from operator import itemgetter
from typing import Any, Callable, Iterable, Iterator, NamedTuple

from sshmr.worker.codec import exact
from sshmr.worker.codec.keys import encode_key
from sshmr.worker.jobapi import Step
from sshmr.worker.operators import streams
from sshmr.worker.operators.shuffles import PairShuffle
from sshmr.worker.operators.streams import Group, Pair, Pairs, Stream, Text
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle import kernel
from sshmr.worker.shuffle.runs import Batch, split_lines
from sshmr.worker.shuffle.sorting import Spill, bytes_added

_LARGEST_HEAP = 50_000


class Aggregate(NamedTuple):
    combine: Callable[[Iterator[Any]], Iterable[Any]]
    finish: Callable[[Iterator[Any]], Any]


def _sum_and_count(states: Iterator[Any]) -> tuple[exact.Number, int]:
    """A state is one number, or the sum and the count of several."""
    count = 0

    def sums() -> Iterator[exact.Number]:
        nonlocal count
        for state in states:
            subtotal, terms = state if type(state) is tuple else (state, 1)
            count += terms
            yield subtotal

    return exact.total(sums()), count


def _folding(fold: Callable[[Iterator[Any]], Any]) -> Aggregate:
    return Aggregate(lambda states: (fold(states),), lambda states: exact.simplest(fold(states)))


AGGREGATES = {
    "count": _folding(sum),
    "sum": _folding(exact.total),
    "min": _folding(min),
    "max": _folding(max),
    "mean": Aggregate(
        lambda states: (_sum_and_count(states),),
        lambda states: exact.quotient(*_sum_and_count(states)),
    ),
    # A reducer's values come sorted, so equal ones are neighbours and none need be kept.
    "distinct": Aggregate(dict.fromkeys, lambda values: sum(1 for _ in groupby(values))),
}


class AggregateShuffle(PairShuffle):
    def __init__(self, context: Context, step: Step, of_text: bool) -> None:
        super().__init__(context, step)
        self._of_text = of_text
        self._name = step.aggregate or ""
        self._option = f"--aggregate {self._name}"
        self._aggregate = AGGREGATES[self._name]
        self._key_fields = step.key_fields or 1
        self._key_of = streams.leading_fields(self._key_fields)

    def write(self, stream: Stream, spill: Spill, budget: float) -> None:
        if isinstance(stream, Pairs):
            states = self._from_pairs(stream.pairs)
        elif self._name == "count":
            states = chain.from_iterable(self._count_lines(stream.blocks, budget * 0.3))
            budget *= 0.7
        elif self._name == "sum" and self._key_fields == 1:
            budget *= 0.5
            states = chain.from_iterable(self._sum_integers(stream.blocks, spill, budget))
        else:
            states = chain.from_iterable(map(self._from_block, stream.blocks))
        if self._of_text and self._key_fields > 1:
            states = ((tuple(key.split(b"\t")), state) for key, state in states)
        combine = self._aggregate.combine
        self.write_pairs(states, lambda _, some: combine(some), spill, budget, not self._of_text)

    def _from_pairs(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        if (fields := self.step.key_fields) and not self._of_text:
            pairs = ((k[:fields] if isinstance(k, tuple) else k, v) for k, v in pairs)
        if self._name == "count":
            return ((key, 1) for key, _ in pairs)
        if self._name == "distinct":
            return ((key, encode_key(value)) for key, value in pairs)
        number, option = exact.number, self._option
        return ((k, v if type(v) is int else number(k, v, option)) for k, v in pairs)

    def _count_lines(self, blocks: Iterable[bytes], budget: float) -> Iterator[Iterable[Pair]]:
        counts: Counter[bytes] = Counter()
        used = 0
        for block in blocks:
            lines, known = split_lines(block), len(counts)
            self.note_lines(lines, self._key_of)
            counts.update(lines)
            used += bytes_added(counts, known)
            if used > budget:
                yield zip(map(self._key_of, counts), counts.values())
                counts, used = Counter(), 0
        yield zip(map(self._key_of, counts), counts.values())

    def _sum_integers(
        self, blocks: Iterable[bytes], spill: Spill, budget: float
    ) -> Iterator[Iterable[Pair]]:
        """Adds up and spills the blocks of plain integers, and yields the pairs of the others."""
        totals: dict[bytes, int] = defaultdict(int)
        used = 0
        for block in blocks:
            if (columns := self._integer_columns(block)) is None:
                yield self._from_lines(block)
                continue
            known = len(totals)
            for key, value in zip(*columns):
                totals[key] += value
            used += bytes_added(totals, known)
            if used > budget:
                spill(_drain_as_lines(totals), None)
                used = 0
        spill(_drain_as_lines(totals), None)

    def _from_block(self, block: bytes) -> Iterable[Pair]:
        columns = self._integer_columns(block)
        return zip(*columns) if columns else self._from_lines(block)

    def _integer_columns(self, block: bytes) -> tuple[list[bytes], list[int]] | None:
        suits = self._key_fields == 1 and self._name != "distinct"
        if columns := (kernel.keys_and_integers(block) if suits else None):
            self.note_lines(columns[0], bytes)
        return columns

    def _from_lines(self, block: bytes) -> Iterator[Pair]:
        lines = split_lines(block) if self._name == "distinct" else _filled_lines(block)
        self.note_lines(lines, self._key_of)
        return self._from_pairs(streams.split_text([b"".join(lines)], self._key_fields))

    def read(self, batches: Iterator[Batch]) -> Stream:
        group, finish = Group(), self._aggregate.finish
        pairs = ((key, finish(states)) for key, states in self.groups(batches, group))
        if self._of_text:
            pairs = ((_decoded(key), result) for key, result in pairs)
        return Pairs(pairs, self.verbatim, group)


def _filled_lines(block: bytes) -> list[bytes]:
    """A blank line has neither key nor number, so it adds to nothing and ranks nowhere."""
    return list(filterfalse(bytes.isspace, split_lines(block)))


def _drain_as_lines(totals: dict[bytes, int]) -> list[bytes]:
    """Each entry is freed as its line is made, so that both are never held in full."""
    entries = (totals.popitem() for _ in range(len(totals)))
    lines = [b"%b\t%d\n" % (encode_key(key), total) for key, total in entries]
    totals.clear()
    return lines


def _decoded(key: bytes | tuple[bytes, ...]) -> str | tuple[str, ...]:
    return streams.decode(key) if isinstance(key, bytes) else tuple(map(streams.decode, key))


class TopShuffle(PairShuffle):
    """Each producer sends its own best to one reducer, keyed so that they arrive in order."""

    def __init__(self, context: Context, count: int) -> None:
        super().__init__(context, Step(reducers=1))
        self._count = count

    def write(self, stream: Stream, spill: Spill, budget: float) -> None:
        if isinstance(stream, Text):
            lines = chain.from_iterable(map(_filled_lines, stream.blocks))
            fields = (streams.decode(line[:-1]).rpartition("\t") for line in lines)
            stream = Pairs(((k, v) if tab else (v, "") for k, tab, v in fields), verbatim=True)
        ranked: Iterable[Pair] = (
            (
                (exact.negated(exact.number(key, value, "--top")), encode_key(key), str(value)),
                (key, value, stream.verbatim),
            )
            for key, value in stream.pairs
        )
        if self._count <= _LARGEST_HEAP:
            ranked = heapq.nsmallest(self._count, ranked, key=itemgetter(0))
        self.write_pairs(iter(ranked), None, spill, budget, counting=False)

    def read(self, batches: Iterator[Batch]) -> Stream:
        records = chain.from_iterable(values for _, values in self.groups(batches, Group()))
        best = islice(records, self._count)
        first = list(islice(best, 1))
        pairs = ((key, value) for key, value, _ in chain(first, best))
        return Pairs(pairs, verbatim=any(verbatim for _, _, verbatim in first))
