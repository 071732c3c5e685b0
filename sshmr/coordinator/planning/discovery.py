"""Turns the files that the hosts hold into a plan."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from sshmr.coordinator.fleet import Fleet, Node, on_each
from sshmr.coordinator.planning.cutting import keeps_files_whole, plan_tasks
from sshmr.coordinator.planning.search import FileSearch
from sshmr.coordinator.planning.splits import stage_input
from sshmr.errors import SshmrError, UsageError
from sshmr.job import plan as planning
from sshmr.job.plan import Plan, Range
from sshmr.store.notes import Notes
from sshmr.store.record import JobRecord
from sshmr.worker.runtime.calls import Request
from sshmr.worker.runtime.cleanup import discard_attempt
from sshmr.worker.task.tasks import sample_order


class Planner(Protocol):
    """Makes a new job's plan. A program other than steps may bring its own."""

    async def list_host(self, node: Node) -> None:
        """Runs on each host as soon as it is reached, while its code is being prepared."""

    async def plan(self, nodes: Sequence[Node], absent: Mapping[str, SshmrError]) -> Plan:
        """`nodes` are ready for tasks, and the `absent` hosts are not."""


class Discovery:
    """The usual planner: it lists the files that the job's options name, and cuts them up."""

    _nodes: Sequence[Node]

    def __init__(self, fleet: Fleet, record: JobRecord, compare_copies: bool = True) -> None:
        self._fleet, self._job, self._record = fleet, fleet.job, record
        self._compare_copies = compare_copies
        self._search = FileSearch(fleet, record, fleet.job)
        self.notes = self._search.notes

    async def list_host(self, node: Node) -> None:
        await self._search.list_host(node)

    async def plan(self, nodes: Sequence[Node], absent: Mapping[str, SshmrError]) -> Plan:
        self._nodes, search = nodes, self._search
        files = await search.files(nodes, absent, self._compare_copies)
        slots = {node.name: self._fleet.slots(node) for node in self._nodes}
        shape = self._nodes[0].shape
        if different := [node.name for node in self._nodes if node.shape != shape]:
            raise UsageError(
                f"the job has other steps on {different[0]} than on {self._nodes[0].name}"
            )
        whole = keeps_files_whole(self._job, shape["maps_by_command"])
        maps = await plan_tasks(self._fleet, files, slots, whole, shape["waves"])
        self.notes.worth_splitting = planning.worth_splitting(files, slots) if whole else None
        if self.notes != Notes():
            self._record.save("notes", self.notes)
        plan = Plan(
            slots,
            files,
            maps,
            planning.plan_shuffles(shape["shuffles"], slots),
            unmatched=dict(search.unmatched),
            without_inputs=search.without_inputs,
            omitted=search.omitted,
            older_files=search.older_files,
            sticky=self._job.incremental,
        )
        if (
            plan.shuffles
            and shape["shuffles"][0]["total_order"]
            and plan.shuffles[0].partitions > 1
        ):
            plan = replace(plan, boundaries=await self._sample_boundaries(plan))
        return plan

    async def _sample_boundaries(self, plan: Plan) -> list[str]:
        from sshmr.worker.shuffle.partitioning import choose_boundaries

        by_host: dict[str, list[Range]] = defaultdict(list)
        for index, part in enumerate(planning.plan_sample(plan.files)):
            hosts = plan.files[part.file].hosts or tuple(plan.slots)
            by_host[hosts[index % len(hosts)]].append(part)

        async def sample(node: Node) -> list[tuple[bytes, float]]:
            name = f"sample-{os.urandom(6).hex()}"
            ranges = by_host[node.name]
            splits = await stage_input(self._fleet, node, name, plan.files, ranges)
            keys = await node.session.call(Request(sample_order, name, splits))
            await node.session.call(Request(discard_attempt, name))
            return keys

        # A sample affects balance alone. Where it fails, the maps say why, with their retries.
        samples, _ = await on_each((n for n in self._nodes if n.name in by_host), sample)
        keys = (key for found in samples.values() for key in found)
        return [key.hex() for key in choose_boundaries(keys, plan.shuffles[0].partitions)]
