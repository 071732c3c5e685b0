"""Chooses how a job's files become map tasks."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise

from sshmr.coordinator.explain import folded
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Node, on_each
from sshmr.errors import UsageError
from sshmr.job import plan as planning
from sshmr.job.hadoop_splits import plan_splits
from sshmr.job.options import Job
from sshmr.job.plan import COORDINATOR, PlannedFile, Range
from sshmr.worker.host.discovery import MAX_TASKS, cuts_of, find_cuts
from sshmr.worker.inputs import InputFile
from sshmr.worker.runtime.calls import Request

# A backup starts its task over, so smaller tasks let the others make up for a slow host sooner.
FINER_FOR_BACKUPS = 3


def keeps_files_whole(job: Job, maps_by_command: bool) -> bool:
    """A command may count lines or remember them, so only its user can allow a cut."""
    return maps_by_command and not (job.split or job.split_lines or job.hadoop)


async def plan_tasks(
    fleet: Fleet, files: Sequence[PlannedFile], slots: Mapping[str, int], whole: bool, waves: int
) -> list[list[Range]]:
    job = fleet.job
    if job.hadoop:
        return plan_splits(files, job.hadoop)
    if job.split_lines:
        return await _plan_by_lines(fleet, files, job.split_lines)
    if job.incremental:
        return planning.plan_repeatable_maps(files, whole)
    if job.speculate:
        finer = {name: count * FINER_FOR_BACKUPS for name, count in slots.items()}
        return planning.plan_maps(files, finer, whole)
    return planning.plan_maps(files, slots, whole, partial(planning.in_waves, waves=waves))


async def _plan_by_lines(
    fleet: Fleet, files: Sequence[PlannedFile], lines: int
) -> list[list[Range]]:
    check_splittable(files)
    numbers: dict[str, list[int]] = defaultdict(list)
    for number, file in enumerate(files):
        numbers[next(iter(file.views))].append(number)

    def views(host: str) -> list[InputFile]:
        return [files[number].first for number in numbers[host]]

    async def ask(node: Node) -> list[list[int]]:
        return await fleet.ask(node, Request(find_cuts, views(node.name), lines))

    found, errors = await on_each((n for n in fleet.nodes.values() if n.name in numbers), ask)
    if errors:
        raise folded(errors)
    input_format = fleet.job.input_format
    found[COORDINATOR] = await asyncio.to_thread(cuts_of, views(COORDINATOR), input_format, lines)
    cuts = {n: its for host in found for n, its in zip(numbers[host], found[host], strict=True)}
    return tasks_between(files, [cuts[number] for number in range(len(files))])


def check_splittable(files: Sequence[PlannedFile]) -> None:
    for file in files:
        if file.first["size"] and not file.first["splittable"]:
            raise UsageError(
                "--split-lines cannot cut a file that has to be read from its start",
                input=file.first["path"],
                next="make it plain UTF-8 lines first, as with zcat FILE | sshmr run --upload -",
            )


def tasks_between(files: Sequence[PlannedFile], cuts: Sequence[Sequence[int]]) -> list[list[Range]]:
    tasks = [
        [Range(number, start, end)]
        for number, file in enumerate(files)
        for start, end in pairwise([0, *cuts[number], file.first["size"]])
    ]
    if len(tasks) > MAX_TASKS:
        raise UsageError(
            f"--split-lines would make over {MAX_TASKS:,} tasks",
            next="give it a larger number, or use --split",
        )
    return tasks
