"""The program of mappers and reducers: it lists the files that the job names, and cuts them up."""

import asyncio
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise

from msgspec.structs import replace

from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Node, on_each
from sshmr.coordinator.planned import PlannedJob
from sshmr.coordinator.planning.search import FileSearch
from sshmr.coordinator.planning.splits import stage_input
from sshmr.errors import SshmrError, UsageError
from sshmr.job import plan as planning
from sshmr.job.options import Job
from sshmr.job.plan import COORDINATOR, Plan, PlannedFile, Range
from sshmr.store.history import Notes
from sshmr.worker.host.discovery import MAX_TASKS, find_cuts
from sshmr.worker.host.storage import discard_attempt
from sshmr.worker.runtime.calls import Request

# A backup starts its task over, so smaller tasks let the others make up for a slow host sooner.
FINER_FOR_BACKUPS = 3


class StepsJob(PlannedJob):
    compares_copies = True

    @cached_property
    def _search(self) -> FileSearch:
        return FileSearch(self.fleet, self.job)

    async def list_host(self, node: Node) -> None:
        await self._search.list_host(node)

    async def make_plan(self, nodes: Sequence[Node], absent: Mapping[str, SshmrError]) -> Plan:
        search, notes = self._search, self._search.notes
        files = await search.files(nodes, absent, self.compares_copies)
        slots = {node.name: node.slots for node in nodes}
        shape = nodes[0].shape
        if different := [node.name for node in nodes if node.shape != shape]:
            raise UsageError(f"the job has other steps on {different[0]} than on {nodes[0].name}")
        whole = keeps_files_whole(self.job, shape["maps_by_command"])
        if self.job.hadoop:
            maps = planning.plan_hadoop_maps(files, self.job.hadoop)
        elif self.job.split_lines:
            maps = await _plan_by_lines(self.fleet, files, self.job.split_lines)
        elif self.job.incremental:
            maps = planning.plan_repeatable_maps(files, whole)
        elif self.job.speculate:
            finer = {name: count * FINER_FOR_BACKUPS for name, count in slots.items()}
            maps = planning.plan_maps(files, finer, whole)
        else:
            in_waves = partial(planning.in_waves, waves=shape["waves"])
            maps = planning.plan_maps(files, slots, whole, in_waves)
        notes.worth_splitting = planning.worth_splitting(files, slots) if whole else None
        if notes != Notes():
            self.record.save("notes", notes)
        # Under --incremental the cache would be lost as the input grows.
        total = math.inf if self.job.incremental else sum(map(planning.weight, files))
        plan = Plan(
            slots,
            files,
            maps,
            planning.plan_shuffles(shape["shuffles"], slots, total),
            unmatched=dict(search.unmatched),
            without_inputs=search.without_inputs,
            omitted=search.omitted,
            older_files=search.older_files,
            sticky=self.job.incremental,
        )
        shuffles = plan.shuffles
        if shuffles and shape["shuffles"][0]["total_order"] and shuffles[0].partitions > 1:
            plan = replace(plan, boundaries=await self._sample_boundaries(plan))
        return plan

    async def _sample_boundaries(self, plan: Plan) -> list[str]:
        from sshmr.worker.shuffle.sorting import choose_boundaries
        from sshmr.worker.task.steps import sample_order

        by_host: dict[str, list[Range]] = defaultdict(list)
        for index, part in enumerate(planning.plan_sample(plan.files)):
            hosts = plan.files[part.file].hosts or tuple(plan.slots)
            by_host[hosts[index % len(hosts)]].append(part)

        async def sample(node: Node) -> list[tuple[bytes, float]]:
            name = f"sample-{os.urandom(6).hex()}"
            ranges = by_host[node.name]
            splits = await stage_input(self.fleet, node, name, plan.files, ranges)
            async with self.fleet.slot(node):
                keys = await node.session.call(Request(sample_order, name, splits))
            await node.session.call(Request(discard_attempt, name))
            return keys

        # A sample affects balance alone. Where it fails, the maps say why, with their retries.
        samples, _ = await on_each(map(self.fleet.nodes.__getitem__, by_host), sample)
        keys = (key for found in samples.values() for key in found)
        return [key.hex() for key in choose_boundaries(keys, plan.shuffles[0].partitions)]


def keeps_files_whole(job: Job, maps_by_command: bool) -> bool:
    """A command may count lines or remember them, so only its user can allow a cut."""
    return maps_by_command and not (job.split or job.split_lines or job.hadoop)


async def _plan_by_lines(
    fleet: Fleet, files: Sequence[PlannedFile], lines: int
) -> list[list[Range]]:
    check_splittable(files)
    views, form = defaultdict(list), fleet.job.input_format
    for file in files:
        views[next(iter(file.views))].append(file.first)
    requests = {host: Request(find_cuts, its, form, lines) for host, its in views.items()}
    found = await fleet.ask_each(requests)
    found[COORDINATOR] = await asyncio.to_thread(find_cuts, None, views[COORDINATOR], form, lines)
    cuts = {host: iter(of_each_file) for host, of_each_file in found.items()}
    return tasks_between(files, [next(cuts[next(iter(file.views))]) for file in files])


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
