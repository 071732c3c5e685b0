"""The tasks: map, reduce, cut a partition into key ranges, and sample for a total order."""

from __future__ import annotations

import os
import resource
from bisect import bisect_right
from collections import deque
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from typing import Iterator, Sequence, TypedDict

from sshmr.worker import jobapi
from sshmr.worker.errors import BadInput, Damaged, Failure
from sshmr.worker.operators.shuffles import Shuffle
from sshmr.worker.operators.streams import Stream
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.shuffle import kernel
from sshmr.worker.shuffle.outputs import OutputWriter
from sshmr.worker.shuffle.runs import Run, read_batches
from sshmr.worker.shuffle.shards import ShardStore
from sshmr.worker.shuffle.sorting import merge_runs
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task import cache
from sshmr.worker.task.environment import load_stages, task_folder
from sshmr.worker.task.parts import write_part
from sshmr.worker.task.pipeline import Stage, apply_mappers, map_input
from sshmr.worker.task.source import Source
from sshmr.worker.task.tracebacks import user_failure

# Shares of --memory. The rest is for blocks in passing and for the allocator's slack.
BUFFER_SHARE = 0.7
MERGE_SHARE_BESIDE_BUFFER = 0.25
SAMPLED_RECORDS_PER_SPLIT = 2000
SAMPLED_KEYS = 4000


class Target(TypedDict):
    """How a task's output is partitioned."""

    partitions: int
    boundaries: list[str] | None  # in hex


@contextmanager
def _attempt(context: Context, task: str, attempt: str, index: int) -> Iterator[str]:
    """Gives the path of the attempt's output, which does not survive a failure."""
    variables = {
        "task_id": task,
        "task_attempt_id": attempt,
        "task_partition": index,
        "task_ismap": "true" if task.startswith("m") else "false",
    }
    output = context.workspace.path("out", attempt)
    with task_folder(context, attempt, variables):
        try:
            yield output
        except BaseException:
            with suppress(FileNotFoundError):
                os.unlink(output)
            raise


@contextmanager
def blaming(stage: Stage, source: Source | None = None) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        failure = user_failure(error, stage.roles(), "reducer" if stage.reads else "mapper")
        if isinstance(failure, Failure) and source and source.reading:
            position = source.position(with_line=failure is not error)
            failure.details = {"input": position, **failure.details}
            if isinstance(failure, BadInput):
                failure.culprit["file"] = source.reading["file"]
        raise failure from None


def _write(
    context: Context, stage: Stage, stream: Stream, path: str, target: Target | None, share: float
) -> Json:
    if stage.writes is None or target is None:
        hashed = stage.reads is not None and not stage.reads.step.total_order
        return write_part(context, stream, path, interleaved=hashed)
    limits = target["boundaries"]
    boundaries = None if limits is None else list(map(bytes.fromhex, limits))
    partitioner = stage.writes.partitioner(target["partitions"], boundaries)
    writer = OutputWriter(path)
    stage.writes.write(stream, partial(writer.spill, partitioner), context.job["memory"] * share)
    heavy = dict(context.heavy.most_common(5))
    return {"produced": writer.finish(), "emitted": context.emitted, "heavy": heavy}


def _usage() -> Json:
    own, commands = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return {
        "counters": jobapi.counters,
        "cpu": round(own.ru_utime + own.ru_stime, 3),
        "command_cpu": round(commands.ru_utime + commands.ru_stime, 3),
        "peak_memory": own.ru_maxrss * (1 if os.uname().sysname == "Darwin" else 1024),
    }


def run_map(
    context: Context,
    task: str,
    attempt: str,
    index: int,
    readings: list[TaskSplit],
    target: Target | None,
) -> Json:
    with _attempt(context, task, attempt, index) as path:
        key = cache.key_for(context, readings, target)
        result = cache.restore(context, key, readings, path) if key else None
        if result is None:
            stage = load_stages(context)[0]
            source = Source(context, readings)
            with blaming(stage, source):
                stream = map_input(context, stage, source)
                result = _write(context, stage, stream, path, target, BUFFER_SHARE)
            result.update(_usage(), read=source.receipts, cache_key=key)
        for copy in filter(None, (reading["copy"] for reading in readings)):
            os.unlink(context.workspace.path(copy))
        return result


def run_reduce(
    context: Context,
    task: str,
    attempt: str,
    stage: int,
    shard: str,
    partition: int,
    pieces: list[list[str]],
    target: Target | None,
    ranges: int,
) -> Json:
    with _attempt(context, task, attempt, partition) as path:
        runs, consumed = ShardStore(context.workspace, shard).runs_to_reduce(partition, pieces)
        work = load_stages(context)[stage]
        assert work.reads
        if ranges:
            result = _cut_into_ranges(context, work.reads, runs, ranges, path)
        else:
            with blaming(work):
                result = reduce_runs(context, work, runs, path, target)
        return {**result, "consumed": consumed, **_usage()}


def reduce_runs(
    context: Context, stage: Stage, runs: Sequence[Run], path: str, target: Target | None
) -> Json:
    assert stage.reads
    share = MERGE_SHARE_BESIDE_BUFFER if stage.writes else BUFFER_SHARE
    batches = merge_runs(context, runs, context.job["memory"] * share)
    stream = apply_mappers(context, stage.mappers, stage.reads.read(batches))
    result = _write(context, stage, stream, path, target, BUFFER_SHARE - share)
    deque(batches, maxlen=0)  # a run's digest is checked at its end
    if context.merged != sum(run.records for run in runs):
        # A reducer with a broad `except` can swallow the error that ended the merge.
        raise Damaged("a partition could not be read to its end")
    return result


def _cut_into_ranges(
    context: Context, shuffle: Shuffle, runs: Sequence[Run], ranges: int, path: str
) -> Json:
    """Nothing is merged: each run is sorted already, and falls into consecutive slices."""
    boundaries = kernel.choose_boundaries(_sample_keys(context, shuffle, runs), ranges)
    writer = OutputWriter(path)
    for run in runs:
        for partition, batches in kernel.cut_batches(read_batches(run), boundaries):
            writer.add_run(partition, batches)
            context.steps += 1
    return {"produced": writer.finish()}


def _sample_keys(
    context: Context, shuffle: Shuffle, runs: Sequence[Run]
) -> Iterator[tuple[bytes, float]]:
    """The boundary at every nth record, weighted by the records that it stands for."""
    stride = max(1, sum(run.records for run in runs) // SAMPLED_KEYS)
    due = stride // 2  # records until the next one to take
    for run in runs:
        for lines, counts in read_batches(run):
            context.steps += 1
            ends = list(accumulate(counts)) if counts else range(1, len(lines) + 1)
            for record in range(due, ends[-1], stride):
                yield shuffle.boundary(lines[bisect_right(ends, record)]), stride
            due = (due - ends[-1]) % stride


def sample_order(context: Context, name: str, readings: list[TaskSplit]) -> Json:
    """Maps a little of the input, and returns weighted keys from which to cut key ranges."""
    with task_folder(context, name, {"task_ismap": "true"}):
        stage = load_stages(context)[0]
        assert stage.writes
        source = Source(context, readings, SAMPLED_RECORDS_PER_SPLIT)
        writer = OutputWriter(os.path.join(context.scratch, "sample"))
        spill = partial(writer.spill, kernel.Partitioner(1))
        with blaming(stage, source):
            stream = map_input(context, stage, source)
            stage.writes.write(stream, spill, context.job["memory"] * BUFFER_SHARE)
        writer.finish()
        keys = _sample_keys(context, stage.writes, writer.runs[0])
        # A prefix of a boundary is one too, so long keys cost nothing.
        return {"keys": [(key[:256].hex(), weight) for key, weight in keys]}
