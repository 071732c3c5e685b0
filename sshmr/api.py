"""The library. It prints nothing, and raises the errors of `sshmr.errors`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from sshmr.coordinator import lifecycle
from sshmr.errors import JobFailed, UsageError
from sshmr.inventory import choose_cluster
from sshmr.job import pickling
from sshmr.job.options import Format, make_job, path_list
from sshmr.store.record import JobRecord
from sshmr.worker.codec.keys import encode_key
from sshmr.worker.codec.values import decode_value, shipped_classes
from sshmr.worker.errors import Refusal
from sshmr.worker.jobapi import PARTS, Part, Step

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Pair = tuple[Any, Any]


@dataclass(frozen=True)
class Result:
    job_id: str
    complete: bool  # False only with allow_partial
    counters: dict[str, int]
    output: Path | None
    pairs: list[Pair] | None = field(repr=False)  # the result, where there is no output folder
    manifest: dict[str, Any] = field(repr=False)


def run(
    job: PathLike | Step | Sequence[Step] | None = None,
    *,
    input: Paths = (),
    shared_input: Paths = (),
    upload: Paths = (),
    cluster: PathLike | None = None,
    hosts: str | Sequence[str] | None = None,
    output: PathLike | None = None,
    mapper: Part = None,
    combiner: Part = None,
    reducer: Part = None,
    reducers: int | None = None,
    aggregate: str | None = None,
    top: int | None = None,
    key_fields: int | None = None,
    partition_fields: int | None = None,
    total_order: bool | None = None,
    format: Format | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    output_format: Literal["tsv", "jsonl"] | None = None,
    keep_remote: bool = False,
    file: Paths = (),
    env: Mapping[str, str] | None = None,
    ok_exit: Sequence[int] = (),
    slots: int | None = None,
    memory: int | str | None = None,
    retries: int | None = None,
    task_timeout: float | None = None,
    host_timeout: float | None = None,
    allow_partial: bool = False,
    speculate: bool = False,
    incremental: bool = False,
    ignore_names: bool = False,
    spark: str | None = None,
) -> Result:
    """Runs a job file, steps, or functions and commands. The options are those of `sshmr run`."""
    return _run(JobRecord.create(), **locals())


def map_reduce(
    data: Mapping[Any, Any] | Iterable[Any],
    mapper: Part = None,
    reducer: Part = None,
    *,
    combiner: Part = None,
    cluster: PathLike | None = None,
    hosts: str | Sequence[str] | None = None,
    reducers: int | None = None,
    file: Paths = (),
    slots: int | None = None,
    memory: int | str | None = None,
) -> list[Pair]:
    """Maps each item of `data`, keyed by its key or position. Returns the pairs in key order."""
    options = {name: value for name, value in locals().items() if name not in PARTS}
    if callable(data) and not isinstance(data, Iterable):
        raise UsageError("the data comes first", next="call map_reduce(data, mapper, reducer)")
    record = JobRecord.create()
    try:
        pairs = _run(record, Step(mapper, reducer, combiner), **options).pairs or []
    except JobFailed as error:
        _forget(error, record.id)
        raise
    finally:
        record.remove()  # with the data gone, there is nothing to resume or look up
    with suppress(Refusal):  # a reducer may yield keys that have no order
        pairs = sorted(pairs, key=lambda pair: encode_key(pair[0]))
    return pairs


def _forget(error: JobFailed, job_id: str) -> None:
    """Takes out the advice to run commands that need the job's record."""
    advice = error.details.pop("next", "").splitlines()
    if kept := [line for line in advice if not re.search(rf"sshmr \w+ {job_id}", line)]:
        error.details["next"] = "\n".join(kept)


def _run(
    record: JobRecord,
    job: PathLike | Step | Sequence[Step] | None,
    cluster: PathLike | None,
    hosts: str | Sequence[str] | None,
    spark: str | None = None,
    **options: Any,
) -> Result:
    in_memory = "data" in options
    classes: list[type] = []
    try:
        if not isinstance(cluster, str | os.PathLike | None):
            raise UsageError("cluster= is the path of an inventory", next="list hosts as hosts=")
        names = hosts if isinstance(hosts, str | None) else ",".join(hosts)
        where = choose_cluster(cluster, names, spark)
        if options.get("output") in (None, "-"):
            if options.get("output_format"):
                raise UsageError("output_format= needs output=", next="or use the result's pairs")
            options["output_format"] = "pairs"
        options |= _code(record, job, options, classes)
        what = make_job(**options)
    except BaseException:
        record.remove()
        raise
    pairs: list[Pair] = []

    def consume(blocks: Iterator[bytes]) -> None:
        before = shipped_classes.set(classes)
        try:
            for block in blocks:
                pairs.extend(map(decode_value, block[:-1].split(b"\n")))
        except Refusal as error:
            raise JobFailed(error.message, next="yield plain values, or import it here") from None
        finally:
            shipped_classes.reset(before)

    if spark is None:
        manifest = lifecycle.start(record, what, where, consume, resumable=not in_memory)
    else:
        from sshmr.spark import run_on_spark

        manifest = run_on_spark(record, what, spark, consume)
    output = Path(what.output) if what.output else None
    complete, counters = manifest["complete"], manifest["counters"]
    return Result(record.id, complete, counters, output, None if output else pairs, manifest)


def _code(
    record: JobRecord,
    job: PathLike | Step | Sequence[Step] | None,
    options: dict[str, Any],
    classes: list[type],
) -> dict[str, Any]:
    """The options that carry the job's code. Takes functions and data out of `options`."""
    if any(callable(options.get(name)) for name in PARTS):
        if job is not None:
            raise UsageError("give either a job, or its mapper, combiner and reducer")
        job = Step(**{name: options.pop(name) for name in PARTS})
    if job is None or isinstance(job, str | os.PathLike):
        return {"script": job}
    steps: list[Any] = [job] if isinstance(job, Step) or callable(job) else list(job)
    if not steps or not all(isinstance(step, Step) for step in steps):
        raise UsageError(
            "a job is a path, a sshmr.Step or a list of them",
            next="give functions as mapper= and reducer=",
        )
    with pickling.pickling(steps):
        code: dict[str, Any] = {}
        if "data" in options:
            pickling.store_data(folder := record.folder / "input", options.pop("data"), classes)
            code = {"upload": folder, "format": "whole", "in_memory": True}
        code |= pickling.store_steps(record.folder, steps, classes)
    return {**code, "file": [*path_list("file", options["file"]), *pickling.support_files()]}
