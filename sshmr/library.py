"""Runs the library's steps, over files or data in memory, and decodes their output."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from sshmr.coordinator.client import Client
from sshmr.coordinator.lifecycle import run_job
from sshmr.coordinator.output.manifest import warn_of_cautions
from sshmr.coordinator.planning.scatter import ScatteredFiles, ScatterJob
from sshmr.coordinator.planning.steps import StepsJob
from sshmr.errors import JobFailed, UsageError, failures_as
from sshmr.inventory import Cluster
from sshmr.job import pickling
from sshmr.job.flags import several
from sshmr.job.options import make_job
from sshmr.shipping import shipped
from sshmr.store.manifest import Manifest
from sshmr.store.record import JobRecord
from sshmr.worker.codec.columns import decode_values, encode_keys
from sshmr.worker.codec.values import shipped_classes
from sshmr.worker.errors import Refusal
from sshmr.worker.jobapi import PARTS, Step
from sshmr.worker.operators.records import Pair

PathLike = str | os.PathLike[str]
Data = Mapping[Any, Any] | Iterable[Any]


class Scattered:
    """Items that the hosts keep, which stand for data in `client.map_reduce` until it closes."""

    def __init__(self, client: Client, data: Data) -> None:
        self.classes: list[type] = []
        self.definitions: set[Any] = set()  # of the caller's, which are in the data

        def store(folder: Path) -> None:
            self.definitions = pickling.store_data(folder, data, self.classes)

        self.files = ScatteredFiles(client, store)
        client.run_on_loop(self.files.spread)

    def __iter__(self) -> NoReturn:
        raise UsageError("scattered data is on the hosts", next="pass it to client.map_reduce")


@dataclass(frozen=True)
class Result:
    job_id: str
    complete: bool  # False only with allow_partial
    counters: dict[str, int]
    output: Path | None
    pairs: list[Pair] | None = field(repr=False)  # the result, where there is no output folder
    manifest: Manifest = field(repr=False)


def reduce_data(client: Client, data: Data, step: Step, options: dict[str, Any]) -> list[Pair]:
    """Returns the pairs in key order, or for `top` largest first."""
    if isinstance(data, Scattered) and data.files.client is not client:
        raise UsageError("another client scattered this data", next="call that one's map_reduce")
    record = JobRecord.create()
    try:
        pairs = run_steps(client, record, step, options, data).pairs or []
    finally:
        record.remove()  # with the data gone, there is nothing to resume or look up
    if not options.get("top"):
        with suppress(Refusal):  # a reducer may yield keys that have no order
            order = encode_keys([key for key, _ in pairs])
            pairs = [pairs[index] for index in sorted(range(len(pairs)), key=order.__getitem__)]
    return pairs


def run_steps(
    where: Client | Cluster,
    record: JobRecord,
    job: PathLike | Step | Sequence[Step] | None,
    options: dict[str, Any],
    data: Data | None = None,
    spark: str | None = None,
) -> Result:
    classes: list[type] = list(data.classes) if isinstance(data, Scattered) else []
    try:
        options = _with_results_as_input(options)
        if options.get("output") in (None, "-"):
            if options.get("output_format"):
                raise UsageError("output_format= needs output=", next="or use the result's pairs")
            options["output_format"] = "pairs"
        steps = _steps_of(job, options)
        met = data.definitions if isinstance(data, Scattered) else set()
        if data is not None:
            options |= {"upload": record.folder / "input", "format": "whole"}
            options |= {"in_memory": True, "resumable": False}
            if not isinstance(data, Scattered):
                met = pickling.store_data(options["upload"], data, classes)
        what = make_job(**options, script=None if steps else job)
        code = pickling.Code(steps, what, classes, met) if steps else None
    except BaseException:
        record.remove()
        raise
    pairs: list[Pair] = []

    def consume(blocks: Iterator[bytes]) -> None:
        before = shipped_classes.set(classes)
        try:
            with failures_as(JobFailed):
                for block in blocks:
                    pairs.extend(decode_values(block[:-1].split(b"\n")))
        finally:
            shipped_classes.reset(before)

    with shipped(code, where, record) if code else nullcontext(what) as what:
        if spark is None:
            program = partial(ScatterJob, data.files) if isinstance(data, Scattered) else StepsJob
            manifest = run_job(where, what, lambda fleet: program(fleet, consume), record)
        else:
            from sshmr.spark.run import run_on_spark

            manifest = run_on_spark(record, what, spark, consume)
    warn_of_cautions(manifest)
    output = Path(what.output) if what.output else None
    complete, counters = manifest["complete"], manifest["counters"]
    return Result(record.id, complete, counters, output, None if output else pairs, manifest)


def _with_results_as_input(options: dict[str, Any]) -> dict[str, Any]:
    """input=result is --from."""
    given = several("input", options.get("input"))
    if not (results := [one for one in given if isinstance(one, Result)]):
        return options
    if not all(result.output for result in results):
        fix = "pass its pairs to map_reduce"
        raise UsageError("a result can be input only if its job had output=", next=fix)
    patterns = [one for one in given if not isinstance(one, Result)]
    return options | {"input": patterns, "earlier": [result.output for result in results]}


def _steps_of(job: PathLike | Step | Sequence[Step] | None, options: dict[str, Any]) -> list[Step]:
    """None for a job file or commands. Takes functions out of `options`."""
    if any(callable(options.get(name)) for name in PARTS):
        if job is not None:
            raise UsageError("give either a job, or its mapper, combiner and reducer")
        job = Step(**{name: options.pop(name, None) for name in PARTS})
    if job is None or isinstance(job, str | os.PathLike):
        return []
    steps: list[Any] = [job] if isinstance(job, Step) or callable(job) else list(job)
    if not steps or not all(isinstance(step, Step) for step in steps):
        message = "a job is a path, a sshmr.Step or a list of them"
        raise UsageError(message, next="give functions as mapper= and reducer=")
    return steps
