"""The reduction of lines, which cross the shuffle as they are."""

from __future__ import annotations

import reprlib
from functools import partial
from typing import Callable, Iterable, Iterator, Mapping

from sshmr.worker.jobapi import Step
from sshmr.worker.operators.base import Operator, Reduction, text_key_name
from sshmr.worker.operators.function import FunctionOperator, changed_key
from sshmr.worker.operators.groups import Groups, group_text, join_groups
from sshmr.worker.operators.pairs import COMBINING_SHARE, combined, emitted_batches
from sshmr.worker.operators.records import CurrentKey, Pairs, Records, Text, decode, leading_fields
from sshmr.worker.operators.rendering import as_text, tsv_lines
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.merging import expand
from sshmr.worker.shuffle.runs import LineBatch, split_lines
from sshmr.worker.shuffle.sorting import LineBuffer, Spill, batch_of


class TextReduction(Reduction):
    def __init__(
        self, context: Context, step: Step, combiner: Operator | None, reducer: Operator | None
    ) -> None:
        super().__init__(context, step)
        self.combiner, self.reducer = combiner, reducer
        self.combines = combiner is not None
        self.yields_pairs = bool(reducer and reducer.yields_pairs)
        self._key_fields = step.key_fields or 1
        self.key_of = leading_fields(self._key_fields)

    def partition_key(self) -> Callable[[bytes], bytes] | None:
        fields = self.step.partition_fields or self._key_fields
        return None if fields == 1 else leading_fields(fields)

    def write(self, records: Records, spill: Spill, budget: float) -> None:
        if isinstance(self.combiner, FunctionOperator) and isinstance(records, Pairs):
            # Combining comes first, while the values still have their types.
            last = LineBuffer(budget * (1 - COMBINING_SHARE), spill)
            batches = emitted_batches(self, records)
            for keys, values in combined(batches, self.combiner, budget * COMBINING_SHARE):
                last.add(split_lines(tsv_lines(keys, values, records.verbatim)))
        else:
            last = LineBuffer(budget / 4 if self.combines else budget, spill)
            first = LineBuffer(budget / 2, partial(self._combine, last)) if self.combines else last
            for block in as_text(records):
                lines = self.lines_of(block)
                self.note_emitted(lines, lambda line: text_key_name(self.key_of(line)))
                first.add(lines, len(block))
            first.flush()
        last.flush()

    def lines_of(self, block: bytes) -> list[bytes]:
        """A block of a mapper's output, as the lines that cross the shuffle."""
        return split_lines(block)

    def _combine(
        self, buffer: LineBuffer, lines: list[bytes], counts: Mapping[bytes, int] | None
    ) -> None:
        lines.sort()
        for result in self.combine(batch_of(lines, counts), set(map(self.key_of, lines))):
            buffer.add(result)

    def combine(self, batch: LineBatch, keys: set[bytes]) -> Iterable[list[bytes]]:
        assert self.combiner
        output = self.combiner.reduce_text(Text(expand([batch]), self._key_fields))
        if isinstance(output, Pairs):
            output = output._replace(verbatim=True)
        for lines in map(split_lines, as_text(output)):
            if strangers := set(map(self.key_of, lines)) - keys:
                raise strange_key(min(strangers))
            yield lines

    def read(self, batches: Iterator[LineBatch]) -> Records:
        text = Text(expand(batches), self._key_fields)
        return self.reducer.reduce_text(text) if self.reducer else text

    def preview(self, batches: Iterator[LineBatch]) -> Groups | None:
        blocks = group_text(Text(expand(batches), self._key_fields))
        return join_groups(self.context, blocks, CurrentKey())


def strange_key(key: bytes) -> Exception:
    return changed_key(f"{reprlib.repr(decode(key))} was not in its input")
