"""Regroups a job's steps into stages. A stage is what one task does between two shuffles."""

from __future__ import annotations

import os
from typing import NamedTuple, Sequence

from sshmr.worker import jobapi
from sshmr.worker.jobapi import Step
from sshmr.worker.operators.base import Operator, Reduction
from sshmr.worker.operators.records import Records
from sshmr.worker.runtime.context import Context
from sshmr.worker.task.framework import framework_of
from sshmr.worker.task.jobfile import load_steps
from sshmr.worker.task.task_input import TaskInput
from sshmr.worker.task.tracebacks import loading

_loaded: dict[str, list[Step]] = {}  # by the id of the latest job


class Stage(NamedTuple):
    reads: Reduction | None  # None: the input
    mappers: list[Operator]
    writes: Reduction | None  # None: a part of the result

    def roles(self) -> dict[object, str]:
        """The role of each function that the stage calls, by its code object."""
        operators = [self.writes and self.writes.combiner, *self.mappers]
        operators.append(self.reads and self.reads.reducer)
        return {operator.code: operator.role for operator in operators if operator}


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
    return build_stages(context, _loaded[job["id"]])


def build_stages(context: Context, steps: list[Step]) -> list[Stage]:
    framework = framework_of(context)
    stages = [Stage(None, [], None)]
    pairs = context.job["in_memory"]
    verbatim = not pairs  # no function has had the records since they were lines

    def end_stage(reduction: Reduction) -> None:
        stages[-1:] = [stages[-1]._replace(writes=reduction), Stage(reduction, [], None)]

    for number, step in enumerate(steps):
        if mapper := framework.operator("mapper", step.mapper):
            stages[-1].mappers.append(mapper)
            pairs = mapper.yields_pairs
            verbatim = not pairs
        if step.reducers != 0:
            consumer = _consumer(steps[number + 1 :], context.job["output_format"])
            end_stage(reduction := framework.reduction(step, pairs, consumer))
            pairs = reduction.yields_pairs
            verbatim = not pairs or (verbatim and not step.reducer and not step.combiner)
            reduction.verbatim = verbatim
    if top := context.job["top"]:
        from sshmr.worker.operators.top import Top

        end_stage(Top(context, top))
    return stages


def _consumer(later_steps: list[Step], output_format: str) -> str:
    """What first looks at a step's results: "python", "aggregate" or "text"."""
    for step in later_steps:
        if part := step.mapper or step.combiner or step.reducer:
            return "python" if callable(part) else "text"
        if step.aggregate:
            return "aggregate"
    return "python" if output_format == "pairs" else "text"


def map_input(context: Context, stage: Stage, task_input: TaskInput) -> Records:
    if stage.mappers and not context.job["in_memory"]:
        records = apply_mappers(stage.mappers[1:], stage.mappers[0].map_input(task_input))
    else:
        records = apply_mappers(stage.mappers, task_input.records(for_function=False))
    return records if stage.writes else framework_of(context).map_only_output(records)


def apply_mappers(mappers: Sequence[Operator], records: Records) -> Records:
    for mapper in mappers:
        records = mapper.map(records)
    return records
