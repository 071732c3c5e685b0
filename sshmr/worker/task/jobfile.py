"""Loads a job's steps from its file and the command line's options, and checks them."""

from __future__ import annotations

import os
import re
import sys
import types
from typing import Any, Iterator

from sshmr.worker.errors import Refusal
from sshmr.worker.jobapi import AGGREGATES, PARTS, Step
from sshmr.worker.spec import PICKLED_STEPS, JobSpec

MAX_REDUCERS = 10_000
_NEAR_MISSES = {
    part: rf"(my_?|do_)?{stem}(_?(fn|func|function))?"
    for part, stem in zip(PARTS, ("map(p?er)?", "reduc(e|er|or)", "combin(e|er|or)"))
}


def load_steps(job: JobSpec) -> list[Step]:
    """Runs the job file, which is in the current folder."""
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
    steps = [
        *(_with_reducers(step, (reducers or None) if _sorts(step) else 0) for step in earlier),
        _with_reducers(last._replace(**options), reducers),
    ]
    for step in steps:
        _check(step)
    return steps


def _with_reducers(step: Step, default: int | None) -> Step:
    return step._replace(reducers=default) if step.reducers is None else step


def _sorts(step: Step) -> bool:
    return bool(_reduces(step) or step.key_fields or step.partition_fields)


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
        for own in [module, *_modules_from(shipped)]:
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


def _modules_from(folder: str) -> Iterator[types.ModuleType]:
    names = {name.partition(".")[0] for name in os.listdir(folder)}
    for name, module in sorted(sys.modules.items()):
        if name.partition(".")[0] in names:
            path = getattr(module, "__file__", None) or ""
            if os.path.realpath(path).startswith(folder):
                yield module


def _check_names(script: str, names: dict[str, Any]) -> None:
    """A part that is left out passes records through, so a misnamed one gives a wrong answer."""
    defined = {
        name: value
        for name, value in names.items()
        if isinstance(value, types.FunctionType) and value.__module__ == names["__name__"]
    }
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
