"""Loads a job's steps from its file and the command line's options, and checks them."""

from __future__ import annotations

import sys
import types
from typing import Any

from sshmr.worker.aggregates import AGGREGATES
from sshmr.worker.failures import Refusal
from sshmr.worker.jobapi import Step
from sshmr.worker.spec import PICKLED_STEPS, JobSpec

MAX_REDUCERS = 10_000
_PARTS = ("mapper", "reducer", "combiner")


def load_steps(job: JobSpec) -> list[Step]:
    """Runs the job file, which is in the current folder."""
    steps = _declared_steps(job["script"]) if job["script"] else [Step()]
    options = {name: value for name, value in job["options"].items() if value is not None}
    for name in _PARTS:
        if name in options and (len(steps) > 1 or getattr(steps[0], name)):
            raise Refusal(f"--{name} conflicts with the job file", next="keep one of the two")
    *earlier, last = steps
    # -n serves every step that leaves it open. The other options describe the last step.
    if reducers := options.get("reducers"):
        earlier = [
            step._replace(reducers=reducers) if step.reducers is None and _reduces(step) else step
            for step in earlier
        ]
    earlier = [
        step._replace(reducers=0) if step.reducers is None and not _reduces(step) else step
        for step in earlier
    ]
    steps = [*earlier, last._replace(**options)]
    for step in steps:
        _check(step)
    return steps


def _reduces(step: Step) -> bool:
    return bool(step.reducer or step.combiner or step.aggregate or step.total_order)


def _declared_steps(script: str) -> list[Step]:
    with open(script, "rb") as file:
        content = file.read()
    steps: Any
    if script == PICKLED_STEPS:
        import pickle  # from the coordinator, like any other job's code

        steps = pickle.loads(content)
    else:
        module = sys.modules["__job__"] = types.ModuleType("__job__")
        module.__file__ = script
        exec(compile(content, script, "exec", dont_inherit=True), vars(module))
        parts = {name: vars(module)[name] for name in _PARTS if name in vars(module)}
        steps = vars(module).get("steps", [Step(**parts)] if parts else None)
    if not isinstance(steps, (list, tuple)) or {type(step) for step in steps} != {Step}:
        raise Refusal(
            f"{script} defines no job",
            next="define mapper(key, value), reducer(key, values), or steps = [sshmr.Step(...)]",
        )
    return list(steps)


def _check(step: Step) -> None:
    for name in _PARTS:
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
