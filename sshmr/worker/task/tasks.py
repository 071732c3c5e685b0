"""The tasks that the scheduler starts. Each runs the job's program in a folder of its own."""

from __future__ import annotations

import os
import resource
from contextlib import contextmanager, suppress
from typing import Iterator, TypedDict

from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle import bundles
from sshmr.worker.shuffle.shards import ShardStore
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task import output_files
from sshmr.worker.task.environment import task_folder
from sshmr.worker.task.program import Destination, Partitioning, Program, load_program
from sshmr.worker.task.report import Report

SMALL_OUTPUT_BYTES = 256 << 10  # travels with the task's reply, which saves a round trip


class AttemptSpec(TypedDict):
    id: str
    task: str
    index: int  # the map's number, or the reduce's partition
    partitioning: Partitioning | None
    settings: object  # the program's own
    return_small: bool


def run_map(context: Context, attempt: AttemptSpec, splits: list[TaskSplit]) -> Report:
    with _running(context, attempt, is_map=True) as (output, usage):
        key = report = None
        program = load_program(context, attempt["settings"])
        if context.job["cache_key"]:
            from sshmr.worker.task import cache

            key = cache.key_for(
                context, splits, [attempt["partitioning"], program.cache_key(splits)]
            )
            report = cache.restore(context, key, splits, output.path)
        if report is None:
            report = program.map(splits, output)
            _add_files(context, output, report)
            usage.add_to(report, program)
            report["cache_key"] = key
        for split in splits:
            if split["copy"] and not os.path.isabs(split["copy"]):  # or it outlives the job
                os.unlink(context.workspace.path(split["copy"]))
        return _with_content(context, attempt, output, report)


def run_reduce(
    context: Context,
    attempt: AttemptSpec,
    stage: int,
    shard: str,
    partitions: list[int],
    pieces: list[tuple[str, str]],
    ranges: int,
) -> Report:
    """With `ranges`, it does not reduce, but cuts the partition into that many key ranges."""
    with _running(context, attempt, is_map=False) as (output, usage):
        runs, consumed = ShardStore(context.workspace, shard).runs_to_reduce(partitions, pieces)
        program = load_program(context, attempt["settings"])
        if ranges:
            report = program.cut_into_ranges(stage, runs, ranges, output.path)
        else:
            report = program.reduce(stage, partitions, runs, output)
        report["consumed"] = consumed
        _add_files(context, output, report)
        usage.add_to(report, program)
        return report if ranges else _with_content(context, attempt, output, report)


def sample_order(context: Context, name: str, splits: list[TaskSplit]) -> list[tuple[bytes, float]]:
    """Maps a little of the input, and returns weighted keys from which to cut key ranges."""
    with task_folder(context, name, {"task_ismap": "true"}):
        return load_program(context).sample_keys(splits)


def _add_files(context: Context, output: Destination, report: Report) -> None:
    if files := output_files.pack(context, output.path):
        report["files"] = files
    if strays := output_files.strays(context):
        report["strays"] = strays


class _Usage:
    """Counts from its creation, since a process may run several tasks."""

    def __init__(self) -> None:
        self._before = self._cpu()

    @staticmethod
    def _cpu() -> list[float]:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return [usage.ru_utime + usage.ru_stime for usage in usages]

    def add_to(self, report: Report, program: Program) -> None:
        own, commands = (round(now - then, 3) for now, then in zip(self._cpu(), self._before))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        report["cpu"], report["command_cpu"] = own, commands
        if program.runs_an_engine:  # unlike a user's command, that is sshmr's memory
            peak += resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        report["peak_memory"] = peak * (1 if os.uname().sysname == "Darwin" else 1024)


@contextmanager
def _running(
    context: Context, attempt: AttemptSpec, is_map: bool
) -> Iterator[tuple[Destination, _Usage]]:
    """The attempt's output does not survive a failure."""
    variables = {
        "task_id": attempt["task"],
        "task_attempt_id": attempt["id"],
        "task_partition": attempt["index"],
        "task_ismap": "true" if is_map else "false",
    }
    path, usage = context.workspace.path("out", attempt["id"]), _Usage()
    with task_folder(context, attempt["id"], variables):
        try:
            yield Destination(path, attempt["partitioning"]), usage
        except BaseException:
            with suppress(FileNotFoundError):
                os.unlink(path)
            raise


def _with_content(
    context: Context, attempt: AttemptSpec, output: Destination, report: Report
) -> Report:
    _, size, digest = report["produced"]
    if attempt["return_small"] and size <= SMALL_OUTPUT_BYTES:
        if output.partitioning:
            outputs = [(attempt["task"], attempt["id"], digest)]
            partitions = list(range(output.partitioning["partitions"]))
            report["content"] = bundles.pack_small(context, outputs, partitions)
        else:
            with open(output.path, "rb") as part:
                report["content"] = part.read()
    return report
