"""The shuffle under Hadoop's rules.

A record travels as its escaped key, a TAB and its value, behind the comparator's token and a TAB
where there is one. Such lines sort bytewise as Hadoop sorts their keys.
"""

from __future__ import annotations

import reprlib
from collections import deque
from functools import lru_cache, partial
from itertools import chain, groupby, islice, repeat
from typing import Callable, Iterable, Iterator, Mapping, Sequence

from sshmr.worker.codec.tokens import escape, unescape
from sshmr.worker.hadoop import fields
from sshmr.worker.hadoop.aggregate import aggregated
from sshmr.worker.hadoop.lines import (
    KeyValue,
    end_lines_at_cr,
    is_plain,
    joined,
    records_of,
    rejoined,
    splitter,
)
from sshmr.worker.jobapi import Step
from sshmr.worker.operators.combine import changed_key
from sshmr.worker.operators.command import run_command
from sshmr.worker.operators.shuffles import Shuffle
from sshmr.worker.operators.streams import Stream, Text, as_text, decode, whole_lines
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle import kernel
from sshmr.worker.shuffle.runs import BLOCK_LINES, Batch, split_lines
from sshmr.worker.shuffle.sorting import LineBuffer, Spill, batch_of
from sshmr.worker.spec import HadoopRules

_REMEMBERED_TOKENS = 1024


class _Partitioner(kernel.Partitioner):
    hash_of: Callable[[bytes], int]

    def sorted_partitions(self, lines: list[bytes]) -> list[list[bytes]]:
        lines.sort()  # first, so that each key is hashed once
        buckets: list[list[bytes]] = [[] for _ in range(self.partitions)]
        assert self.key
        for key, members in groupby(lines, self.key):
            buckets[self.hash_of(key) % self.partitions] += members
        return buckets


class HadoopShuffle(Shuffle):
    yields_pairs = False

    def __init__(self, context: Context, step: Step, rules: HadoopRules) -> None:
        super().__init__(context, step)
        self._rules = rules
        self._tokens = 1 if rules["sort_on"] else 0  # fields before the key
        self._sort_token = lru_cache(_REMEMBERED_TOKENS)(partial(fields.sort_token, rules=rules))

    def partitioner(
        self, partitions: int, boundaries: Sequence[bytes] | None
    ) -> kernel.Partitioner:
        if partitions == 1:
            return kernel.Partitioner(1)
        partitioner = _Partitioner(partitions, self._key_of)
        partitioner.hash_of = partial(fields.partition_hash, rules=self._rules)
        return partitioner

    def _encode(self, records: Iterable[KeyValue]) -> list[bytes]:
        if self._tokens:
            return [b"%s\t%s\t%s\n" % (self._sort_token(k), escape(k), v) for k, v in records]
        return [b"%s\t%s\n" % (escape(key), value) for key, value in records]

    def _decode(self, line: bytes) -> KeyValue:
        parts = line.split(b"\t", self._tokens + 1)
        return unescape(parts[-2]), parts[-1][:-1]

    def _key_of(self, line: bytes) -> bytes:
        return unescape(line.split(b"\t", self._tokens + 1)[-2])

    def _text(self, batches: Iterable[Batch], separator: str) -> Iterator[bytes]:
        for block in kernel.expand(batches):
            self.context.steps += 1
            unchanged = separator == "\t" and not self._tokens and 0x0C not in block
            yield block if unchanged else joined(map(self._decode, split_lines(block)), separator)

    def _aggregate(self, batches: Iterable[Batch], final: bool) -> Iterator[list[KeyValue]]:
        counted = (
            zip(map(self._decode, self.context.watch(lines)), counts or repeat(1))
            for lines, counts in batches
        )
        results = aggregated(chain.from_iterable(counted), final)
        return iter(lambda: list(islice(results, BLOCK_LINES)), [])

    def write(self, stream: Stream, spill: Spill, budget: float) -> None:
        layout = self._rules["map_output"]
        combines = self.step.combiner or self._rules["aggregate"]
        last = LineBuffer(budget / 4 if combines else budget, spill)
        first = LineBuffer(budget / 2, partial(self._combine, last)) if combines else last
        for block in as_text(stream):
            if not self._tokens and is_plain(block, layout):
                lines = split_lines(block)
            else:
                lines = self._encode(records_of(block, layout))
            self.note_lines(lines, self._key_of)
            first.add(lines, sum(map(len, lines)))
        first.flush()
        last.flush()

    def _combine(
        self, buffer: LineBuffer, lines: list[bytes], counts: Mapping[bytes, int] | None
    ) -> None:
        lines.sort()
        batches = [batch_of(lines, counts)]
        if self._rules["aggregate"]:
            results = self._aggregate(batches, final=False)
        else:
            results = self._run_combiner(batches, set(map(self._key_of, lines)))
        for combined in map(self._encode, results):
            buffer.add(combined, sum(map(len, combined)))

    def _run_combiner(self, batches: list[Batch], keys: set[bytes]) -> Iterator[list[KeyValue]]:
        # A combiner stands for both sides, so its key may end where either side's does.
        splits = splitter(self._rules["map_output"]), splitter(self._rules["reduce_output"])

        def parse(line: bytes) -> KeyValue:
            for split in splits:
                if (record := split(line))[0] in keys:
                    return record
            raise changed_key("", reprlib.repr(decode(record[0])))

        for block in self._run("combiner", str(self.step.combiner), batches):
            yield list(map(parse, split_lines(end_lines_at_cr(block))))

    def _run(self, role: str, command: str, batches: Iterable[Batch]) -> Iterator[bytes]:
        blocks = self._text(batches, self._rules["reduce_input_separator"])
        return whole_lines(run_command(self.context, role, command, blocks))

    def read(self, batches: Iterator[Batch]) -> Stream:
        separator = self._rules["output_separator"]
        if self._rules["aggregate"]:
            return Text(joined(some, separator) for some in self._aggregate(batches, final=True))
        if not self.step.reducer:
            return Text(self._text(batches, separator))
        first = list(islice(batches, 1))
        output = self._run("reducer", str(self.step.reducer), chain(first, batches))
        if not first:
            deque(output, maxlen=0)  # Hadoop runs an empty partition's reducer, and keeps nothing
        return Text(rejoined(output, self._rules["reduce_output"], separator))
