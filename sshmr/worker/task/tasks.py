"""The tasks that the scheduler starts. Each runs the job's program in a folder of its own."""

from __future__ import annotations

import os
import resource
import time
from contextlib import contextmanager
from typing import Iterator, TypedDict

from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.processes import RSS_UNIT, usage_of_children
from sshmr.worker.shuffle.pieces import ShardStore, pack_small
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task import cache, output_files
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
    began = _cpu_seconds()
    with _running(context, attempt, is_map=True) as (program, output):
        key = report = None
        if context.job["cache_key"]:
            settings = [attempt["partitioning"], program.cache_key(splits)]
            key = cache.key_for(context, splits, settings)
            report = cache.restore(context, key, splits, output)
        if report is None:
            report = program.map(splits, output)
            _complete(report, program, output, began)
            report["cache_key"] = key
        for split in splits:
            if split["copy"] and not os.path.isabs(split["copy"]):  # or it outlives the job
                os.unlink(context.workspace.path(split["copy"]))
        return _with_content(context, attempt, report)


def run_reduce(
    context: Context,
    attempt: AttemptSpec,
    stage: int,
    shard: str,
    partitions: list[int],
    producers: tuple[int, str, dict[str, str]] | None,
    ranges: int,
) -> Report:
    """Reduces the pieces, or with `ranges` only cuts their partition into that many key ranges."""
    began = _cpu_seconds()
    runs, consumed = ShardStore(context.workspace, shard).runs_to_reduce(partitions, producers)
    with _running(context, attempt, is_map=False) as (program, output):
        if ranges:
            report = program.cut_into_ranges(stage, runs, ranges, output.path)
        else:
            report = program.reduce(stage, partitions, runs, output)
        report["consumed"] = consumed
        _complete(report, program, output, began)
        return report if ranges else _with_content(context, attempt, report)


@contextmanager
def _running(
    context: Context, attempt: AttemptSpec, is_map: bool
) -> Iterator[tuple[Program, Destination]]:
    """Enters the attempt's folder, and loads the job's program there."""
    output = Destination(context.workspace.path("out", attempt["id"]), attempt["partitioning"])
    if gpus := context.job["env"].get("CUDA_VISIBLE_DEVICES"):
        from sshmr.worker.task.detached import wait_for_gpus

        wait_for_gpus(context, gpus.split(","))
    with task_folder(context, attempt["id"], attempt["task"], attempt["index"], is_map):
        yield load_program(context, attempt["settings"]), output


def _cpu_seconds() -> list[float]:
    """Returns the time of this process, which may run several tasks, and that of its children."""
    return [time.process_time(), usage_of_children().seconds]


def _complete(report: Report, program: Program, output: Destination, began: list[float]) -> None:
    """Adds the files that the task has left, and the time and memory that it took."""
    if files := output_files.pack(program.context, output.path):
        report["files"] = files
    if strays := output_files.strays(program.context):
        report["strays"] = strays
    own, commands = (round(now - then, 3) for now, then in zip(_cpu_seconds(), began))
    report["cpu"], report["command_cpu"] = own, commands
    report["peak_memory"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
    if program.runs_an_engine:  # unlike a user's command, that is sshmr's memory
        report["peak_memory"] += usage_of_children().peak_memory


def _with_content(context: Context, attempt: AttemptSpec, report: Report) -> Report:
    if attempt["return_small"] and report["produced"][1] <= SMALL_OUTPUT_BYTES:
        if partitioning := attempt["partitioning"]:
            partitions = list(range(partitioning["partitions"]))
            report["content"] = pack_small(context, [attempt["id"]], partitions)
        else:
            with open(context.workspace.path("out", attempt["id"]), "rb") as part:
                report["content"] = part.read()
    return report
