"""Loads a job's steps, and regroups them into stages: what one task does between two shuffles."""

from __future__ import annotations

import os
import re
import sys
import types
from typing import Any, NamedTuple, Sequence

from sshmr.worker import jobapi
from sshmr.worker.errors import Refusal
from sshmr.worker.jobapi import AGGREGATES, MAX_REDUCERS, PARTS, Part, Step
from sshmr.worker.operators.aggregates import AggregateReduction
from sshmr.worker.operators.command import CommandOperator
from sshmr.worker.operators.function import FunctionOperator
from sshmr.worker.operators.records import Records, Text
from sshmr.worker.operators.reductions import Operator, Reduction, TextReduction, Top
from sshmr.worker.operators.rendering import as_text
from sshmr.worker.runtime.context import Context
from sshmr.worker.spec import PICKLED_STEPS, JobSpec
from sshmr.worker.task.environment import harden_links
from sshmr.worker.task.task_input import TaskInput
from sshmr.worker.tracebacks import loading

_loaded: dict[str, list[Step]] = {}  # by the id of the latest job
_NEAR_MISSES = {
    part: rf"(my_?|do_)?{stem}(_?(fn|func|function))?"
    for part, stem in zip(PARTS, ("map(p?er)?", "reduc(e|er|or)", "combin(e|er|or)"))
}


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
    steps, stages = _loaded[job["id"]], [Stage(None, [], None)]
    pairs = job["in_memory"]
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
            pairs = callable(step.reducer) or not isinstance(reduction, TextReduction)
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
    return (TextReduction if of_text else Reduction)(context, step, combiner, reducer)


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
        from sshmr.worker.hadoop.reduction import rejoined

        return Text(rejoined(as_text(records), rules["map_output"], rules["output_separator"]))
    return records


def apply_mappers(mappers: Sequence[Operator], records: Records) -> Records:
    for mapper in mappers:
        records = mapper.map(records)
    return records


def load_steps(job: JobSpec) -> list[Step]:
    """Returns the checked steps of the job file, in the current folder, and of the options."""
    steps = _declared_steps(job, job["script"]) if job["script"] else [Step()]
    options = {name: value for name, value in job["options"].items() if value is not None}
    for name in PARTS:
        if name in options and (len(steps) > 1 or getattr(steps[0], name)):
            raise Refusal(f"--{name} conflicts with the job file", next="keep one of the two")
    reducers = options.pop("reducers", None)
    *earlier, last = steps
    # -n serves every step that leaves it open. The other options describe the last step.
    if None not in (step.reducers for step in steps) and reducers not in (None, last.reducers):
        raise Refusal("-n conflicts with the reducers in the job file", next="keep one of the two")
    steps = [*earlier, last._replace(**options)]
    for number, step in enumerate(steps):
        sorts = _reduces(step) or step.key_fields or step.partition_fields
        default = reducers if number == len(earlier) else (reducers or None) if sorts else 0
        steps[number] = step._replace(reducers=default) if step.reducers is None else step
        _check(steps[number])
    return steps


def _reduces(step: Step) -> bool:
    return bool(step.reducer or step.combiner or step.aggregate or step.total_order)


def _declared_steps(job: JobSpec, script: str) -> list[Step]:
    from sshmr.worker import unpickling  # which a job of commands does without
    from sshmr.worker.unpickling import pools, randomness

    steps: Any
    if script == PICKLED_STEPS:
        steps = unpickling.load_job(job)
    else:
        unpickling.forget_job()
        pools.allow_pools(run_file, os.path.realpath(script))
        module = run_file(script)
        # A top level may have seeded them, and it runs in every task.
        shipped = os.path.dirname(os.path.realpath(script)) + os.sep
        tops = {name.partition(".")[0] for name in os.listdir(shipped)}
        randomness.track_generators(vars(module).values())
        for name, own in sorted(sys.modules.items()):
            path = getattr(own, "__file__", None) if name.partition(".")[0] in tops else None
            if path and os.path.realpath(path).startswith(shipped):
                randomness.track_generators(vars(own).values())
        randomness.track_generators(randomness.global_generators().values())
        parts = {name: vars(module)[name] for name in PARTS if name in vars(module)}
        if "steps" not in vars(module):
            _check_names(script, vars(module))
        steps = vars(module).get("steps", [Step(**parts)] if parts else None)
    if not isinstance(steps, (list, tuple)) or {type(step) for step in steps} != {Step}:
        raise Refusal(
            f"{script} defines no job",
            next="define mapper(key, value), reducer(key, values), or steps = [sshmr.Step(...)]",
        )
    return list(steps)


def run_file(path: str) -> types.ModuleType:
    module = sys.modules["__job__"] = types.ModuleType("__job__")
    module.__file__ = path
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec", dont_inherit=True), vars(module))
    return module


def _check_names(script: str, names: dict[str, Any]) -> None:
    """A part that is left out passes records through, so a misnamed one gives a wrong answer."""
    functions = {name: one for name, one in names.items() if isinstance(one, types.FunctionType)}
    defined = {name: one for name, one in functions.items() if one.__module__ == names["__name__"]}
    called = {name for function in defined.values() for name in function.__code__.co_names}
    parts = [names[part] for part in PARTS if part in names]
    unused = [name for name, f in defined.items() if name not in called and f not in parts]
    for part in (part for part in PARTS if part not in names):
        for name in unused:
            if re.fullmatch(_NEAR_MISSES[part], name, re.IGNORECASE):
                raise Refusal(f"{script} defines {name} but no {part}", next=f"rename it to {part}")


def _check(step: Step) -> None:
    for name in PARTS:
        part = getattr(step, name)
        if not (part is None or callable(part) or (isinstance(part, str) and part.strip())):
            raise Refusal(f"the {name} is neither a function nor a command")
    for name, least in (("reducers", 0), ("key_fields", 1), ("partition_fields", 1)):
        value = getattr(step, name)
        if value is not None and not (isinstance(value, int) and least <= value <= MAX_REDUCERS):
            raise Refusal(f"{name} must be a whole number from {least} to {MAX_REDUCERS:,}")
    if step.aggregate is not None and step.aggregate not in AGGREGATES:
        raise Refusal(f"unknown aggregate {step.aggregate!r}", next=f"use {', '.join(AGGREGATES)}")
    if step.aggregate and (step.reducer or step.combiner):
        raise Refusal("--aggregate is itself a combiner and a reducer", next="leave those out")
    if step.reducers == 0 and _reduces(step):
        raise Refusal(
            "-n 0 is a map-only job, so nothing can be combined, reduced or sorted",
            next="leave out -n 0, or keep only the mapper",
        )
