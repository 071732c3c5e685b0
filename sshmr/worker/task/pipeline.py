"""Regroups a job's steps into stages. A stage is what one task does between two shuffles."""

from __future__ import annotations

from typing import NamedTuple

from sshmr.worker.errors import Refusal
from sshmr.worker.jobapi import Function, Step
from sshmr.worker.operators import streams
from sshmr.worker.operators.aggregates import AggregateShuffle, TopShuffle
from sshmr.worker.operators.command import run_command
from sshmr.worker.operators.shuffles import PairShuffle, Shuffle, TextShuffle
from sshmr.worker.operators.streams import Pairs, Stream, Text
from sshmr.worker.runtime.context import Context
from sshmr.worker.task.source import Source


class Stage(NamedTuple):
    reads: Shuffle | None  # None: the input
    mappers: list[Function | str]
    writes: Shuffle | None  # None: a part of the result

    def roles(self) -> dict[object, str]:
        parts = [(mapper, "mapper") for mapper in self.mappers]
        reducer = self.reads.step.reducer if self.reads else None
        return {
            getattr(part, "__code__", None): role for part, role in [*parts, (reducer, "reducer")]
        }


def build_stages(context: Context, steps: list[Step]) -> list[Stage]:
    stages = [Stage(None, [], None)]
    pairs = context.job["in_memory"]
    verbatim = not pairs  # no function has had the records since they were lines

    def end_stage(shuffle: Shuffle) -> None:
        stages[-1:] = [stages[-1]._replace(writes=shuffle), Stage(shuffle, [], None)]

    for step in steps:
        if step.mapper:
            stages[-1].mappers.append(step.mapper)
            pairs = callable(step.mapper)
            verbatim = not pairs
        if step.reducers != 0:
            end_stage(shuffle := _shuffle_for(context, step, pairs))
            pairs = shuffle.yields_pairs
            verbatim = not pairs or (verbatim and not step.reducer and not step.combiner)
            shuffle.verbatim = verbatim
    if top := context.job["top"]:
        end_stage(TopShuffle(context, top))
    return stages


def _shuffle_for(context: Context, step: Step, pairs: bool) -> Shuffle:
    if rules := context.job["hadoop"]:
        from sshmr.worker.hadoop.shuffle import HadoopShuffle

        return HadoopShuffle(context, step, rules)
    has_command = isinstance(step.reducer, str) or isinstance(step.combiner, str)
    of_text = has_command or not pairs
    if pairs and has_command and callable(step.reducer):
        raise Refusal(
            "a command cannot combine for a Python reducer: the values would lose their types",
            next="write the combiner as a function",
        )
    key_fields = step.key_fields or (1 if of_text else None)
    if key_fields and (step.partition_fields or 0) > key_fields:
        raise Refusal(
            "--partition-fields is larger than --key-fields, which would scatter a key",
            next=f"add --key-fields {step.partition_fields}",
        )
    if step.aggregate:
        return AggregateShuffle(context, step, of_text)
    return TextShuffle(context, step) if of_text else PairShuffle(context, step)


def map_input(context: Context, stage: Stage, source: Source) -> Stream:
    stream = _mapped(context, stage, source)
    if (rules := context.job["hadoop"]) and not stage.writes:
        from sshmr.worker.hadoop.lines import rejoined

        layout, separator = rules["map_output"], rules["output_separator"]
        return Text(rejoined(streams.as_text(stream), layout, separator))
    return stream


def _mapped(context: Context, stage: Stage, source: Source) -> Stream:
    first = stage.mappers[0] if stage.mappers else None
    if isinstance(first, str) and not context.job["in_memory"]:
        return apply_mappers(context, stage.mappers[1:], source.through(first))
    return apply_mappers(context, stage.mappers, source.stream(for_function=callable(first)))


def apply_mappers(context: Context, mappers: list[Function | str], stream: Stream) -> Stream:
    for mapper in mappers:
        if callable(mapper):
            stream = Pairs(streams.call_on_each("mapper", mapper, streams.as_pairs(stream)))
        else:
            output = run_command(context, "mapper", mapper, streams.as_text(stream))
            stream = Text(streams.whole_lines(output))
    return stream
