"""Regroups a job's steps into stages. A stage is what one task does between two shuffles."""

from __future__ import annotations

import os
from typing import NamedTuple, Sequence

from sshmr.worker import jobapi
from sshmr.worker.errors import Refusal
from sshmr.worker.jobapi import Part, Step
from sshmr.worker.operators.aggregates import AggregateReduction
from sshmr.worker.operators.command import CommandOperator
from sshmr.worker.operators.function import FunctionOperator
from sshmr.worker.operators.records import Records, Text
from sshmr.worker.operators.reductions import Operator, PairReduction, Reduction, TextReduction, Top
from sshmr.worker.operators.rendering import as_text
from sshmr.worker.runtime.context import Context
from sshmr.worker.task.environment import harden_links
from sshmr.worker.task.jobfile import load_steps
from sshmr.worker.task.task_input import TaskInput
from sshmr.worker.tracebacks import loading

_loaded: dict[str, list[Step]] = {}  # by the id of the latest job


class Stage(NamedTuple):
    reads: Reduction | None  # None: the input
    mappers: list[Operator]
    writes: Reduction | None  # None: a part of the result

    def roles(self) -> dict[object, str]:
        """Returns the role of each function that the stage calls, by its code object."""
        operators = [self.writes and self.writes.combiner, *self.mappers]
        operators.append(self.reads and self.reads.reducer)
        return {one.code: one.role for one in operators if isinstance(one, FunctionOperator)}


def load_stages(context: Context) -> list[Stage]:
    """Loads the job anew for each task, unless `once` has results that belong to the loaded one."""
    job = context.job
    if not (jobapi.once_results and job["id"] in _loaded):
        _loaded.clear()
        with loading("job file"):
            _loaded[job["id"]] = load_steps(job)
    if job["script"]:
        from sshmr.worker.unpickling import randomness

        randomness.reseed(os.environ.get("mapreduce_task_id", ""))  # noqa: SIM112
    return _build_stages(context, _loaded[job["id"]])


def _build_stages(context: Context, steps: list[Step]) -> list[Stage]:
    stages = [Stage(None, [], None)]
    pairs = context.job["in_memory"]
    verbatim = not pairs  # no function has had the records since they were lines

    def end_stage(reduction: Reduction) -> None:
        reduction.verbatim = verbatim
        stages[-1:] = [stages[-1]._replace(writes=reduction), Stage(reduction, [], None)]

    for number, step in enumerate(steps):
        if mapper := _operator(context, "mapper", step.mapper):
            stages[-1].mappers.append(mapper)
            pairs = mapper.yields_pairs
            verbatim = not pairs
        if step.reducers != 0:
            consumer = _consumer(steps[number + 1 :], context.job["output_format"])
            reduction = _reduction(context, step, pairs, consumer)
            pairs = reduction.yields_pairs
            verbatim = not pairs or (verbatim and not step.reducer and not step.combiner)
            end_stage(reduction)
    if top := context.job["top"]:
        end_stage(Top(context, top))
    return stages


def _operator(context: Context, role: str, part: Part) -> Operator | None:
    if not isinstance(part, str):
        return part and FunctionOperator(context, role, part)
    if context.job["hadoop"]:
        from sshmr.worker.hadoop.command import HadoopOperator

        return HadoopOperator(context, role, part)
    harden_links(context)
    return CommandOperator(context, role, part)


def _reduction(context: Context, step: Step, of_pairs: bool, consumer: str) -> Reduction:
    combiner = _operator(context, "combiner", step.combiner)
    reducer = _operator(context, "reducer", step.reducer)
    if context.job["hadoop"]:
        from sshmr.worker.hadoop.reduction import HadoopReduction

        return HadoopReduction(context, step, combiner, reducer)
    has_command = any(part and not part.yields_pairs for part in (combiner, reducer))
    if of_pairs and has_command and reducer and reducer.yields_pairs:
        raise Refusal(
            "a command cannot combine for a Python reducer: the values would lose their types",
            next="write the combiner as a function",
        )
    of_text = has_command or not of_pairs
    key_fields = step.key_fields or (1 if of_text else None)
    if key_fields and (step.partition_fields or 0) > key_fields:
        raise Refusal(
            "--partition-fields is larger than --key-fields, which would scatter a key",
            next=f"add --key-fields {step.partition_fields}",
        )
    if step.aggregate:
        return AggregateReduction(context, step, of_text, consumer)
    return (TextReduction if of_text else PairReduction)(context, step, combiner, reducer)


def _consumer(later_steps: list[Step], output_format: str) -> str:
    """Says what first looks at a step's results: "python", "aggregate" or "text"."""
    for step in later_steps:
        if part := step.mapper or step.combiner or step.reducer:
            return "python" if callable(part) else "text"
        if step.aggregate:
            return "aggregate"
    return "python" if output_format == "pairs" else "text"


def map_input(context: Context, stage: Stage, task_input: TaskInput) -> Records:
    """Takes a map task's input through the first stage's mappers."""
    first = stage.mappers[0] if stage.mappers else None
    if isinstance(first, CommandOperator) and not context.job["in_memory"]:
        records = apply_mappers(stage.mappers[1:], task_input.through(first))
    else:
        records = apply_mappers(stage.mappers, task_input.records(for_function=bool(first)))
    if (rules := context.job["hadoop"]) and not stage.writes:
        from sshmr.worker.hadoop.keys import rejoined

        return Text(rejoined(as_text(records), rules["map_output"], rules["output_separator"]))
    return records


def apply_mappers(mappers: Sequence[Operator], records: Records) -> Records:
    for mapper in mappers:
        records = mapper.map(records)
    return records
