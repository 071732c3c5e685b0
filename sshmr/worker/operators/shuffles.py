"""The two sides of a shuffle, for text and for pairs: how records become sorted lines and back."""

from __future__ import annotations

import random
import reprlib
from collections import Counter
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

from sshmr.worker.codec.keys import decode_key, encode_key, key_prefix
from sshmr.worker.codec.values import decode_value
from sshmr.worker.jobapi import Function, Step
from sshmr.worker.operators import streams
from sshmr.worker.operators.combine import (
    Combine,
    Groups,
    PairBuffer,
    changed_key,
    encode_groups,
    thawed_pairs,
)
from sshmr.worker.operators.command import run_command
from sshmr.worker.operators.streams import Group, Pair, Pairs, Stream, Text, leading_fields
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle import kernel
from sshmr.worker.shuffle.runs import Batch, split_lines
from sshmr.worker.shuffle.sorting import LineBuffer, Spill, batch_of
from sshmr.worker.task.tracebacks import user_failure

SAMPLED_PER_BLOCK = 32
HEAVY_KEYS_KEPT = 200


class Shuffle:
    """`write` runs at the end of a producer, and `read` at the start of a consumer."""

    yields_pairs: bool
    verbatim = False  # it is given fields of text lines, and gives them on without a function

    def __init__(self, context: Context, step: Step) -> None:
        self.context = context
        self.step = step
        self._random = random.Random(0)

    def write(self, stream: Stream, spill: Spill, budget: float) -> None:
        raise NotImplementedError

    def read(self, batches: Iterator[Batch]) -> Stream:
        raise NotImplementedError

    def partition_key(self) -> Callable[[bytes], bytes] | None:
        """What lines that must meet have in common. None is their first field."""
        raise NotImplementedError

    def boundary(self, line: bytes) -> bytes:
        """A cut before this line that separates no lines that must meet."""
        return (self.partition_key() or leading_fields(1))(line) + b"\t"

    def partitioner(
        self, partitions: int, boundaries: Sequence[bytes] | None
    ) -> kernel.Partitioner:
        return kernel.Partitioner(partitions, self.partition_key(), boundaries)

    def note_heavy(self, key: str, records: int) -> None:
        heavy = self.context.heavy
        heavy[key[:200]] += records
        if len(heavy) > 2 * HEAVY_KEYS_KEPT:
            self.context.heavy = Counter(dict(heavy.most_common(HEAVY_KEYS_KEPT)))

    def note_lines(self, lines: Sequence[bytes], key_of: Callable[[bytes], bytes]) -> None:
        """Counts the records, and estimates from a few of them which keys are commonest."""
        self.context.emitted += len(lines)
        few = len(lines) <= 2 * SAMPLED_PER_BLOCK
        sample = lines if few else self._random.choices(lines, k=SAMPLED_PER_BLOCK)
        for key, times in Counter(map(key_of, sample)).items():
            self.note_heavy(streams.decode(key), times * len(lines) // len(sample))

    def gather(self, pairs: Iterator[Pair], buffer: PairBuffer, counting: bool = True) -> None:
        for records in buffer.consume(pairs):
            self.context.steps += 1
            self.context.emitted += records * counting

    def note_heavy_pair(self, key: Any, records: int) -> None:
        self.note_heavy(key if isinstance(key, str) else repr(key), records)


def combining(combiner: Function) -> Combine:
    def combine(key: Any, values: Iterator[Any]) -> Iterator[Any]:
        try:
            for same, value in streams.series("combiner", key, combiner(key, values)):
                if same is not key and same != key:
                    raise changed_key(reprlib.repr(key), reprlib.repr(same))
                yield value
        except Exception as error:
            raise user_failure(error, {}, "combiner") from None

    return combine


class TextShuffle(Shuffle):
    def __init__(self, context: Context, step: Step) -> None:
        super().__init__(context, step)
        self.yields_pairs = callable(step.reducer)
        self._key_fields = step.key_fields or 1
        self._key_of = leading_fields(self._key_fields)

    def partition_key(self) -> Callable[[bytes], bytes] | None:
        fields = self.step.partition_fields or self._key_fields
        return None if fields == 1 else leading_fields(fields)

    def write(self, stream: Stream, spill: Spill, budget: float) -> None:
        combiner = self.step.combiner
        if callable(combiner) and isinstance(stream, Pairs):
            self._combine_pairs(stream, combiner, LineBuffer(budget / 3, spill), budget * 2 / 3)
            return
        if combiner:
            combined = LineBuffer(budget / 4, spill)
            buffer = LineBuffer(budget / 2, partial(self._combine_lines, combined))
        else:
            combined = buffer = LineBuffer(budget, spill)
        for block in streams.as_text(stream):
            lines = split_lines(block)
            self.note_lines(lines, self._key_of)
            buffer.add(lines, len(block))
        buffer.flush()
        combined.flush()

    def _combine_pairs(
        self, stream: Pairs, combiner: Function, lines: LineBuffer, budget: float
    ) -> None:
        """Combining comes first, while the values still have their types."""

        def spill(groups: Groups) -> None:
            for block in streams.as_text(stream._replace(pairs=thawed_pairs(groups))):
                lines.add(split_lines(block), len(block))

        buffer = PairBuffer(budget, combining(combiner), spill, self.note_heavy_pair)
        self.gather(stream.pairs, buffer)
        lines.flush()

    def _combine_lines(
        self, combined: LineBuffer, lines: list[bytes], counts: Mapping[bytes, int] | None
    ) -> None:
        lines.sort()
        keys = set(map(self._key_of, lines))
        blocks = kernel.expand([batch_of(lines, counts)])
        combiner = self.step.combiner
        if callable(combiner):
            combine = combining(combiner)
            groups = self._groups(blocks, Group())
            pairs = ((key, value) for key, values in groups for value in combine(key, values))
            output = streams.as_text(Pairs(pairs, verbatim=True))
        else:
            output = streams.whole_lines(
                run_command(self.context, "combiner", combiner or "", blocks)
            )
        for block in output:
            result = split_lines(block)
            if strangers := set(map(self._key_of, result)) - keys:
                raise changed_key("", reprlib.repr(streams.decode(min(strangers))))
            combined.add(result, len(block))

    def read(self, batches: Iterator[Batch]) -> Stream:
        blocks, reducer = kernel.expand(batches), self.step.reducer
        if callable(reducer):
            group = Group()
            pairs = streams.call_on_each("reducer", reducer, self._groups(blocks, group))
            return Pairs(pairs, group=group)
        if reducer:
            return Text(streams.whole_lines(run_command(self.context, "reducer", reducer, blocks)))
        return Text(blocks, self._key_fields)

    def _groups(self, blocks: Iterable[bytes], group: Group) -> Iterator[Pair]:
        lines = chain.from_iterable(map(self.context.watch, map(split_lines, blocks)))
        for key, members in groupby(lines, self._key_of):
            group.key = encode_key(key)
            values = map(itemgetter(slice(len(key) + 1, -1)), members)
            yield streams.text_key(key, self._key_fields), map(streams.decode, values)


class PairShuffle(Shuffle):
    yields_pairs = True

    def partition_key(self) -> Callable[[bytes], bytes] | None:
        if fields := self.step.partition_fields or self.step.key_fields:
            return lambda line: key_prefix(line[: line.find(9)], fields)
        return None

    def write(self, stream: Stream, spill: Spill, budget: float) -> None:
        combiner = self.step.combiner
        combine = combining(combiner) if callable(combiner) else None
        self.write_pairs(streams.as_pairs(stream), combine, spill, budget)

    def write_pairs(
        self,
        pairs: Iterator[Pair],
        combine: Combine | None,
        spill: Spill,
        budget: float,
        counting: bool = True,
    ) -> None:
        # Without a combiner, the groups only save on encoding, and lines are the more compact.
        share = 0.7 if combine else 0.3
        lines = LineBuffer(budget * (1 - share), spill)
        note = self.note_heavy_pair if counting else None
        buffer = PairBuffer(budget * share, combine, partial(encode_groups, buffer=lines), note)
        self.gather(pairs, buffer, counting)
        lines.flush()

    def read(self, batches: Iterator[Batch]) -> Stream:
        group, reducer = Group(), self.step.reducer
        if callable(reducer):
            groups = self.groups(batches, group, self.step.key_fields)
            return Pairs(streams.call_on_each("reducer", reducer, groups), group=group)
        pairs = ((key, value) for key, values in self.groups(batches, group) for value in values)
        return Pairs(pairs, self.verbatim, group)

    def groups(
        self, batches: Iterator[Batch], group: Group, key_fields: int | None = None
    ) -> Iterator[Pair]:
        """Each key with its values. Elements of a tuple past `key_fields` only order the values."""
        records = chain.from_iterable(map(self._records, kernel.expand(batches)))
        key_of: Callable[[Sequence[Any]], bytes] = itemgetter(0)
        if key_fields:
            key_of = lambda record: key_prefix(record[0], key_fields)  # noqa: E731
        value_of = itemgetter(1)
        for group.key, members in groupby(records, key_of):
            first = next(members)
            key = decode_value(first[2]) if len(first) > 2 else decode_key(first[0])
            if key_fields and isinstance(key, tuple):
                key = key[:key_fields]
            yield key, chain((first[1],), map(value_of, members))  # noqa: B031

    def _records(self, block: bytes) -> Iterator[Sequence[Any]]:
        """Each line's fields, with the value decoded."""
        if columns := kernel.keys_and_integers(block):
            return zip(self.context.watch(columns[0]), columns[1])
        return map(_with_value_decoded, self.context.watch(block[:-1].split(b"\n")))


def _with_value_decoded(line: bytes) -> list[Any]:
    fields: list[Any] = line.split(b"\t")
    fields[1] = decode_value(fields[1])
    return fields
