"""Asks the hosts what they hold, and turns the answers into a plan."""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from sshmr.coordinator.explain import folded, listed
from sshmr.coordinator.fleet import Fleet, Node, on_each, understood
from sshmr.coordinator.planning.splits import stage_input
from sshmr.errors import BadInputPath, SshmrError, UnreadableInput, UsageError
from sshmr.job import plan as planning
from sshmr.job.plan import COORDINATOR, Omission, Plan, Range, Sighting
from sshmr.streaming.splits import plan_splits
from sshmr.worker import inputs
from sshmr.worker.errors import Failure
from sshmr.worker.inputs.model import Listing
from sshmr.worker.shuffle.kernel import choose_boundaries

# A backup starts its task over, so smaller tasks let the others make up for a slow host sooner.
FINER_FOR_BACKUPS = 3

Hex = Annotated[str, Meta(pattern="^([0-9a-f]{2})*$")]


class HostListing(Listing):
    base: str
    home: str


class Discovery:
    def __init__(
        self, fleet: Fleet, nodes: Sequence[Node], absent: Mapping[str, SshmrError]
    ) -> None:
        self._fleet, self._job, self._nodes = fleet, fleet.job, nodes
        self._omitted = [
            Omission(name, None, error.message)
            for name, error in absent.items()
            if self._job.shared_input or self._own_patterns(fleet.nodes[name])
        ]
        self._matched: set[str] = set()
        self._unmatched: dict[str, list[str]] = defaultdict(list)
        self._unreadable: list[tuple[Omission, str | None]] = []

    async def plan(self, stdin: str, compare_copies: bool = True) -> Plan:
        listings, errors = await on_each(self._nodes, self._list_host)
        if errors:
            raise folded(errors)
        own: list[Sighting] = []
        shared: list[Sighting] = []
        for host, found in listings.items():
            for patterns, is_shared, listing in found:
                (shared if is_shared else own).extend(
                    self._take(host, patterns, listing, is_shared)
                )
        own += await self._list_uploads(stdin)
        self._check({sighting.name for sighting in shared})
        files = planning.distinct_files(shared, own)
        if compare_copies:
            await self._compare(list(planning.mere_copies(shared)))
        slots = {node.name: self._fleet.slots(node) for node in self._nodes}
        shape = self._nodes[0].shape
        if different := [node.name for node in self._nodes if node.shape != shape]:
            raise UsageError(
                f"the job has other steps on {different[0]} than on {self._nodes[0].name}"
            )
        if self._job.hadoop:
            maps = plan_splits(files, self._job.hadoop)
        elif self._job.incremental:
            maps = planning.plan_repeatable_maps(files)
        else:
            finer = FINER_FOR_BACKUPS if self._job.speculate else 1
            shares = {name: count * finer for name, count in slots.items()}
            maps = planning.plan_maps(files, shares, shape.maps_by_command)
        plan = Plan(
            slots,
            files,
            maps,
            planning.plan_shuffles(shape.shuffles, slots),
            unmatched=dict(self._unmatched),
            without_inputs=[
                n.name for n in self._fleet.nodes.values() if not self._has_patterns(n)
            ],
            omitted=self._omitted,
            sticky=self._job.incremental,
        )
        if shape.shuffles and shape.shuffles[0][1] and plan.shuffles[0].partitions > 1:
            plan = replace(plan, boundaries=await self._sample_boundaries(plan))
        return plan

    def _own_patterns(self, node: Node) -> Sequence[str]:
        job = self._job
        return job.input or (() if job.shared_input or job.upload else node.host.inputs)

    def _has_patterns(self, node: Node) -> bool:
        job = self._job
        return bool(job.input or job.shared_input or job.upload or node.host.inputs)

    async def _list_host(self, node: Node) -> list[tuple[Sequence[str], bool, dict[str, Any]]]:
        job = self._job
        wanted = [
            (self._own_patterns(node), False),
            *(((pattern,), True) for pattern in job.shared_input),
        ]
        found: list[tuple[Sequence[str], bool, dict[str, Any]]] = []
        for patterns, is_shared in wanted:
            if patterns:
                reply = await node.link.call(
                    "task.prepare.list_input",
                    patterns=patterns,
                    data_dir=job.directory if node.host.is_local else node.host.data_dir,
                    timeout=job.task_timeout,
                )
                understood(reply.result, HostListing)
                found.append((patterns, is_shared, reply.result))
        return found

    async def _list_uploads(self, stdin: str) -> list[Sighting]:
        patterns = [stdin if pattern == "-" else pattern for pattern in self._job.upload]
        try:
            listing = await asyncio.to_thread(
                inputs.list_files, patterns, self._job.directory, self._job.input_format
            )
        except Failure as error:
            raise UsageError(error.message, **error.details) from None
        for file in listing["files"]:
            if file["path"] == stdin:
                file["path"] = "-"
        # A worker on this machine reads the files where they are.
        local = self._nodes[0].host.is_local
        return self._take(self._nodes[0].name if local else COORDINATOR, patterns, dict(listing))

    def _take(
        self, host: str, patterns: Sequence[str], listing: dict[str, Any], shared: bool = False
    ) -> list[Sighting]:
        def name(path: str) -> str | None:
            if not shared:
                return None
            return planning.shared_name(path, patterns[0], listing["base"], listing["home"])

        self._matched.update(set(patterns).difference(listing["unmatched"]))
        for pattern in listing["unmatched"]:
            self._unmatched[pattern].append(host)
        for entry in listing["unreadable"]:
            omission = Omission(host, entry["path"], entry["reason"])
            self._unreadable.append((omission, name(entry["path"])))
        return [Sighting(host, file, name(file["path"])) for file in listing["files"]]

    def _check(self, readable_elsewhere: set[str | None]) -> None:
        if nowhere := [pattern for pattern in self._unmatched if pattern not in self._matched]:
            local = self._nodes[0].host.is_local or nowhere[0] in self._job.upload
            raise BadInputPath(
                f"no file matches {nowhere[0]}" + ("" if local else " on any host"),
                next="check the pattern"
                if local
                else "quote the pattern, and mind that it is relative to each host's data_dir; "
                "for files on this machine, use --upload",
            )
        missing = [entry for entry, name in self._unreadable if name not in readable_elsewhere]
        if missing and not self._job.allow_partial:
            raise UnreadableInput(
                "some input cannot be read",
                input=listed(f"{o.host or 'here'}: {o.path}: {o.reason}" for o in missing),
                next="fix the path, its permissions or the pattern; --allow-partial goes without",
            )
        self._omitted += missing

    async def _compare(self, groups: Sequence[Sequence[Sighting]]) -> None:
        """Equal sizes and ends prove little, and the answer must not depend on who reads."""
        by_host: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for copy in chain(*groups):
            by_host[copy.host].append(copy.file)

        async def digest(node: Node) -> dict[str, str]:
            reply = await node.link.call(
                "task.prepare.digest_input",
                files=by_host[node.name],
                threads=self._fleet.slots(node),
                timeout=self._job.task_timeout,
            )
            return understood(reply.result.get("digests"), dict[str, str])

        digests, errors = await on_each((n for n in self._nodes if n.name in by_host), digest)
        if errors:
            raise folded(errors)
        for group in groups:
            found = [digests[copy.host].get(copy.file["identity"]) for copy in group]
            for copy, its_digest in zip(group, found, strict=True):
                if not its_digest or its_digest != found[0]:
                    raise planning.copies_differ(group[0], copy.host)

    async def _sample_boundaries(self, plan: Plan) -> list[str]:
        by_host: dict[str, list[Range]] = defaultdict(list)
        for index, part in enumerate(planning.plan_sample(plan.files)):
            hosts = plan.files[part.file].hosts or tuple(plan.slots)
            by_host[hosts[index % len(hosts)]].append(part)

        async def sample(node: Node) -> list[tuple[bytes, float]]:
            name = f"sample-{os.urandom(6).hex()}"
            ranges = by_host[node.name]
            readings = await stage_input(self._fleet, node, name, plan.files, ranges)
            reply = await node.link.call(
                "task.tasks.sample_order",
                name=name,
                readings=readings,
                timeout=self._job.task_timeout,
            )
            await node.link.call("runtime.cleanup.of_attempt", attempt=name)
            keys = understood(reply.result.get("keys"), list[tuple[Hex, float]])
            return [(bytes.fromhex(key), weight) for key, weight in keys]

        # A sample affects balance alone. Where it fails, the maps say why, with their retries.
        samples, _ = await on_each((n for n in self._nodes if n.name in by_host), sample)
        keys = (key for found in samples.values() for key in found)
        return [key.hex() for key in choose_boundaries(keys, plan.shuffles[0].partitions)]
