"""The program of mappers and reducers: it lists the files that the job names, and cuts them up."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

from msgspec.structs import replace

from sshmr.coordinator.nodes import Node, on_each
from sshmr.coordinator.planned import PlannedJob
from sshmr.coordinator.planning.cutting import keeps_files_whole, plan_tasks
from sshmr.coordinator.planning.search import FileSearch
from sshmr.coordinator.planning.splits import stage_input
from sshmr.errors import SshmrError, UsageError
from sshmr.job import plan as planning
from sshmr.job.plan import Plan, Range
from sshmr.store.notes import Notes
from sshmr.worker.runtime.calls import Request
from sshmr.worker.runtime.cleanup import discard_attempt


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
        slots = {node.name: self.fleet.slots(node) for node in nodes}
        shape = nodes[0].shape
        if different := [node.name for node in nodes if node.shape != shape]:
            raise UsageError(f"the job has other steps on {different[0]} than on {nodes[0].name}")
        whole = keeps_files_whole(self.job, shape["maps_by_command"])
        maps = await plan_tasks(self.fleet, files, slots, whole, shape["waves"])
        notes.worth_splitting = planning.worth_splitting(files, slots) if whole else None
        if notes != Notes():
            self.record.save("notes", notes)
        plan = Plan(
            slots,
            files,
            maps,
            planning.plan_shuffles(shape["shuffles"], slots),
            unmatched=dict(search.unmatched),
            without_inputs=search.without_inputs,
            omitted=search.omitted,
            older_files=search.older_files,
            sticky=self.job.incremental,
        )
        if (
            plan.shuffles
            and shape["shuffles"][0]["total_order"]
            and plan.shuffles[0].partitions > 1
        ):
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
            keys = await node.session.call(Request(sample_order, name, splits))
            await node.session.call(Request(discard_attempt, name))
            return keys

        # A sample affects balance alone. Where it fails, the maps say why, with their retries.
        samples, _ = await on_each(map(self.fleet.nodes.__getitem__, by_host), sample)
        keys = (key for found in samples.values() for key in found)
        return [key.hex() for key in choose_boundaries(keys, plan.shuffles[0].partitions)]
