"""The reduction that runs an aggregate, over lines or pairs."""

from __future__ import annotations

import re
from decimal import Decimal
from importlib import import_module
from itertools import repeat
from typing import Any, Iterator

from sshmr.worker.codec import exact
from sshmr.worker.codec.keys import decode_key
from sshmr.worker.jobapi import Step
from sshmr.worker.operators.aggregates import AGGREGATES
from sshmr.worker.operators.aggregates.base import Aggregate
from sshmr.worker.operators.base import text_key_name
from sshmr.worker.operators.combining import Columns, hashing
from sshmr.worker.operators.groups import GroupedBlock, Groups, group_pairs, join_groups
from sshmr.worker.operators.pairs import (
    COMBINING_SHARE,
    PairReduction,
    emitted_batches,
    write_pairs,
)
from sshmr.worker.operators.records import (
    CurrentKey,
    Pairs,
    Records,
    Text,
    decode,
    split_block,
    text_keys,
)
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.merging import expand
from sshmr.worker.shuffle.runs import LineBatch
from sshmr.worker.shuffle.sorting import Spill

PARSED_BYTES = 1 << 15  # so that a block's fields leave the processor's cache to the table
_BLANK_LINE = re.compile(rb"^[^\S\n]*\n", re.MULTILINE)


class AggregateReduction(PairReduction):
    """Decimal objects from a function cross the shuffle as strings, to tell them from text's."""

    def __init__(self, context: Context, step: Step, of_text: bool, consumer: str) -> None:
        """`consumer` is what reads the results: "python", "aggregate" or "text"."""
        super().__init__(context, step)
        module, name = AGGREGATES[step.aggregate or ""].split(".")
        kind = getattr(import_module(f"{__package__}.{module}"), name)
        self._aggregate: Aggregate = kind(f"--aggregate {step.aggregate}")
        self._of_text, self._consumer = of_text, consumer
        self._key_fields = step.key_fields or 1
        self._has_decimal_objects = False

    def write(self, records: Records, spill: Spill, budget: float) -> None:
        batches = (
            self._from_text(records) if isinstance(records, Text) else self._from_pairs(records)
        )
        states = self._combined(batches, budget * COMBINING_SHARE)
        write_pairs(map(self._for_shuffle, states), spill, budget * (1 - COMBINING_SHARE))

    def _from_text(self, text: Text) -> Iterator[Columns]:
        for block in _cut_small(text.blocks):
            keys, values = split_block(block, self._key_fields)
            if self._aggregate.needs_numbers and (not all(values) or _has_space(values)):
                # A blank line has neither key nor number, so it adds to nothing.
                keys, values = split_block(_BLANK_LINE.sub(b"", block), self._key_fields)
            self.note_emitted(keys, text_key_name)
            yield keys, values

    def _from_pairs(self, pairs: Pairs) -> Iterator[Columns]:
        fields = self.step.key_fields
        for batch in emitted_batches(self, pairs):
            keys, values = batch.keys + batch.ones, batch.values + [1] * len(batch.ones)
            if fields:
                keys = [key[:fields] if isinstance(key, tuple) else key for key in keys]
            self._has_decimal_objects |= Decimal in set(map(type, batch.values))
            yield keys, values

    def _combined(self, batches: Iterator[Columns], budget: float) -> Iterator[Columns]:
        aggregate = self._aggregate
        for keys, values in batches:
            with hashing(keys):
                aggregate.add(keys, values)
            if not aggregate.fits(budget):
                yield from aggregate.drain()
        yield from aggregate.drain()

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

    def _groups(self, batches: Iterator[LineBatch], current: CurrentKey) -> Groups:
        blocks = map(self._from_shuffle, group_pairs(expand(batches)))
        return join_groups(self.context, blocks, current)

    def read(self, batches: Iterator[LineBatch]) -> Records:
        finish, current = self._aggregate.finish, CurrentKey()
        results = ((key, finish(states)) for key, states in self._groups(batches, current))
        pairs = ((k, self._present(r) if type(r) is Decimal else r) for k, r in results)
        return Pairs(pairs, self.verbatim, current)

    def _present(self, result: Decimal) -> Any:
        if self._consumer == "text":
            return exact.simplest(result)
        if self._has_decimal_objects:
            return result
        return exact.int_or_float(result) if self._consumer == "python" else str(result)

    def preview(self, batches: Iterator[LineBatch]) -> Groups | None:
        return ((key, map(_shown, states)) for key, states in self._groups(batches, CurrentKey()))


def _cut_small(blocks: Iterator[bytes]) -> Iterator[bytes]:
    for block in blocks:
        start = 0
        while start < len(block):
            end = block.find(b"\n", start + PARSED_BYTES) + 1 or len(block)
            yield block[start:end]
            start = end


def _has_space(values: list[bytes]) -> bool:
    joined = b"".join(values)
    return any(space in joined for space in b" \t\r\v\f")


def _shown(state: Any) -> Any:
    """A state of bytes is a value, encoded as a key."""
    value = decode_key(state) if type(state) is bytes else state
    return decode(value) if isinstance(value, bytes) else value
