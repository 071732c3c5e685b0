"""The reduction under Hadoop's rules.

A record travels as its escaped key, a TAB and its value, behind the comparator's token and a TAB
where there is one. Such lines sort bytewise as Hadoop sorts their keys.
"""

from __future__ import annotations

from collections import deque
from functools import lru_cache, partial
from itertools import chain, groupby, islice, repeat
from typing import Iterable, Iterator, Sequence

from sshmr.worker.codec.tokens import escape, unescape
from sshmr.worker.hadoop.aggregate import aggregated
from sshmr.worker.hadoop.keys import (
    KeyValue,
    end_lines_at_cr,
    is_plain,
    joined,
    partition_hash,
    records_of,
    rejoined,
    sort_token,
    splitter,
)
from sshmr.worker.jobapi import Step
from sshmr.worker.operators.records import Records, Text
from sshmr.worker.operators.reductions import Operator, TextReduction, strange_key
from sshmr.worker.operators.rendering import as_text
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.merging import expand
from sshmr.worker.shuffle.runs import BLOCK_LINES, LineBatch, split_lines
from sshmr.worker.shuffle.sorting import Partitioner, SortedPartitions

_REMEMBERED_TOKENS = 1024


class HadoopReduction(TextReduction):
    def __init__(
        self, context: Context, step: Step, combiner: Operator | None, reducer: Operator | None
    ) -> None:
        super().__init__(context, step, combiner, reducer)
        rules = context.job["hadoop"]
        assert rules
        self.combines |= rules["aggregate"]
        self.key_of = self._key_of
        self._rules = rules
        self._tokens = 1 if rules["sort_on"] else 0  # fields before the key
        self._sort_token = lru_cache(_REMEMBERED_TOKENS)(partial(sort_token, rules=rules))

    def partitioner(self, partitions: int, boundaries: Sequence[bytes] | None) -> SortedPartitions:
        def by_hash(lines: list[bytes]) -> list[list[bytes]]:
            lines.sort()  # first, so that each key is hashed once
            buckets: list[list[bytes]] = [[] for _ in range(partitions)]
            for key, members in groupby(lines, self._key_of):
                buckets[partition_hash(key, self._rules) % partitions] += members
            return buckets

        return by_hash if partitions > 1 else Partitioner(1).deal

    def _encode(self, records: Iterable[KeyValue]) -> list[bytes]:
        if self._tokens:
            return [b"%s\t%s\t%s\n" % (self._sort_token(k), escape(k), v) for k, v in records]
        return [b"%s\t%s\n" % (escape(key), value) for key, value in records]

    def _decode(self, line: bytes) -> KeyValue:
        parts = line.split(b"\t", self._tokens + 1)
        return unescape(parts[-2]), parts[-1][:-1]

    def _key_of(self, line: bytes) -> bytes:
        return unescape(line.split(b"\t", self._tokens + 1)[-2])

    def _text(self, batches: Iterable[LineBatch], separator: str) -> Iterator[bytes]:
        for block in self.context.stepping(expand(batches)):
            unchanged = separator == "\t" and not self._tokens and 0x0C not in block
            yield block if unchanged else joined(map(self._decode, split_lines(block)), separator)

    def _aggregate(self, batches: Iterable[LineBatch], final: bool) -> Iterator[list[KeyValue]]:
        counted = (
            zip(map(self._decode, self.context.watch(lines)), counts or repeat(1))
            for lines, counts in batches
        )
        results = aggregated(chain.from_iterable(counted), final)
        return iter(lambda: list(islice(results, BLOCK_LINES)), [])

    def lines_of(self, block: bytes) -> list[bytes]:
        layout = self._rules["map_output"]
        if not self._tokens and is_plain(block, layout):
            return split_lines(block)
        return self._encode(records_of(block, layout))

    def combine(self, batch: LineBatch, keys: set[bytes]) -> Iterable[list[bytes]]:
        if self.combiner and not self._rules["aggregate"]:
            return map(self._encode, self._run_combiner(self.combiner, batch, keys))
        return map(self._encode, self._aggregate([batch], final=False))

    def _run_combiner(
        self, combiner: Operator, batch: LineBatch, keys: set[bytes]
    ) -> Iterator[list[KeyValue]]:
        # A combiner stands for both sides, so its key may end where either side's does.
        splits = splitter(self._rules["map_output"]), splitter(self._rules["reduce_output"])

        def parse(line: bytes) -> KeyValue:
            for split in splits:
                if (record := split(line))[0] in keys:
                    return record
            raise strange_key(record[0])

        for block in self._run(combiner, [batch]):
            yield list(map(parse, split_lines(end_lines_at_cr(block))))

    def _run(self, operator: Operator, batches: Iterable[LineBatch]) -> Iterator[bytes]:
        blocks = self._text(batches, self._rules["reduce_input_separator"])
        return as_text(operator.reduce_text(Text(blocks)))

    def read(self, batches: Iterator[LineBatch]) -> Records:
        separator = self._rules["output_separator"]
        if self._rules["aggregate"]:
            return Text(joined(some, separator) for some in self._aggregate(batches, final=True))
        if not self.reducer:
            return Text(self._text(batches, separator))
        first = list(islice(batches, 1))
        output = self._run(self.reducer, chain(first, batches))
        if not first:
            deque(output, maxlen=0)  # Hadoop runs an empty partition's reducer, and keeps nothing
        return Text(rejoined(output, self._rules["reduce_output"], separator))
