"""Asks the hosts what they hold, and turns the answers into a plan."""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Protocol

from msgspec.structs import replace

from sshmr.coordinator.explain import folded, listed
from sshmr.coordinator.fleet import Fleet, Node, as_error, on_each
from sshmr.coordinator.planning.cutting import keeps_files_whole, plan_tasks
from sshmr.coordinator.planning.sources import failure_reason, read_source
from sshmr.coordinator.planning.splits import stage_input
from sshmr.errors import BadInputPath, SshmrError, UnreadableInput, UsageError
from sshmr.job import plan as planning
from sshmr.job.plan import COORDINATOR, Omission, Plan, Range, Sighting
from sshmr.store.notes import Notes
from sshmr.store.record import JobRecord
from sshmr.transport.session import CallFailed
from sshmr.worker import inputs
from sshmr.worker.errors import Failure
from sshmr.worker.host.discovery import digest_input, list_input
from sshmr.worker.runtime.calls import Request
from sshmr.worker.runtime.cleanup import discard_attempt
from sshmr.worker.task.tasks import sample_order

if TYPE_CHECKING:
    from sshmr.coordinator.planning.earlier import EarlierParts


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
        self.notes = Notes()
        self._fleet, self._job, self._record = fleet, fleet.job, record
        self._stdin, self._compare_copies = str(record.folder / "stdin"), compare_copies
        self._listings: dict[str, list[tuple[Sequence[str], bool, inputs.Listing]]] = {}
        self._sources: dict[str, list[Sighting]] = defaultdict(list)
        self._errors: dict[str, SshmrError] = {}
        self._omitted: list[Omission] = []
        self._matched: set[str] = set()
        self._unmatched: dict[str, list[str]] = defaultdict(list)
        self._unreadable: list[tuple[Omission, str | None]] = []

    @cached_property
    def _earlier(self) -> EarlierParts:
        from sshmr.coordinator.planning.earlier import EarlierParts

        return EarlierParts(self._fleet)

    async def list_host(self, node: Node) -> None:
        job = self._job
        wanted = [(self._own_patterns(node), False), *(((p,), True) for p in job.shared_input)]
        data_dir = job.directory if node.host.is_local else node.host.data_dir
        try:
            self._listings[node.name] = [
                (some, shared, await node.session.call(Request(list_input, list(some), data_dir)))
                for some, shared in wanted
                if some
            ]
            if self._holds_parts(node):
                self._listings[node.name].append(((), False, await self._earlier.list_host(node)))
            self._sources[node.name].clear()
            for command in job.source:
                await self._run_source(node, command)
        except CallFailed as failure:
            self._errors[node.name] = as_error(failure)

    async def _run_source(self, node: Node, command: str) -> None:
        try:
            reply = await read_source(self._fleet, node, command)
        except CallFailed as failure:
            if not self._job.allow_partial:
                raise
            self._omitted.append(Omission(node.name, command, failure_reason(failure)))
        else:
            self._sources[node.name].append(Sighting(node.name, dict(reply.result)))
            if reply.log:
                self.notes.source_logs.append((node.name, reply.log))

    async def plan(self, nodes: Sequence[Node], absent: Mapping[str, SshmrError]) -> Plan:
        self._nodes = nodes
        if errors := {n.name: self._errors[n.name] for n in nodes if n.name in self._errors}:
            raise folded(errors)
        self._omitted += (
            Omission(name, None, error.message)
            for name, error in absent.items()
            if self._job.shared_input or self._has_own_input(self._fleet.nodes[name])
        )
        own: list[Sighting] = []
        shared: list[Sighting] = []
        for node in nodes:
            for patterns, is_shared, listing in self._listings.pop(node.name):
                (shared if is_shared else own).extend(
                    self._take(node.name, patterns, dict(listing), is_shared)
                )
            own += self._sources[node.name]
        if self._job.earlier:
            own += self._take(self._here, (), dict(await self._earlier.list_here()))
        if self._job.upload:
            own += await self._list_uploads(self._stdin)
        self._check({sighting.name for sighting in shared})
        files = planning.distinct_files(shared, own)
        if self._compare_copies:
            await self._compare(list(planning.mere_copies(shared)))
        slots = {node.name: self._fleet.slots(node) for node in self._nodes}
        shape = self._nodes[0].shape
        if different := [node.name for node in self._nodes if node.shape != shape]:
            raise UsageError(
                f"the job has other steps on {different[0]} than on {self._nodes[0].name}"
            )
        whole = keeps_files_whole(self._job, shape["maps_by_command"])
        maps = await plan_tasks(self._fleet, files, slots, whole)
        self.notes.worth_splitting = planning.worth_splitting(files, slots) if whole else None
        if self.notes != Notes():
            self._record.save("notes", self.notes)
        plan = Plan(
            slots,
            files,
            maps,
            planning.plan_shuffles(shape["shuffles"], slots),
            unmatched=dict(self._unmatched),
            without_inputs=[
                n.name for n in self._fleet.nodes.values() if not self._has_patterns(n)
            ],
            omitted=self._omitted,
            sticky=self._job.incremental,
        )
        if (
            plan.shuffles
            and shape["shuffles"][0]["total_order"]
            and plan.shuffles[0].partitions > 1
        ):
            plan = replace(plan, boundaries=await self._sample_boundaries(plan))
        return plan

    def _own_patterns(self, node: Node) -> Sequence[str]:
        job = self._job
        return job.input or (() if job.names_input else node.host.inputs)

    def _holds_parts(self, node: Node) -> bool:
        return bool(self._job.earlier) and node.name in self._earlier.digests

    def _has_own_input(self, node: Node) -> bool:
        return bool(self._own_patterns(node) or self._job.source or self._holds_parts(node))

    @property
    def _here(self) -> str:
        """The holder of this machine's files. A worker on it reads them where they are."""
        return self._nodes[0].name if self._nodes[0].host.is_local else COORDINATOR

    def _has_patterns(self, node: Node) -> bool:
        return bool(self._job.names_input or node.host.inputs)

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
        return self._take(self._here, patterns, dict(listing))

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
                next="fix the path, its permissions or the pattern; --allow-partial goes without\n"
                "to read root's files, use --source 'sudo -n cat FILE'",
            )
        self._omitted += missing

    async def _compare(self, groups: Sequence[Sequence[Sighting]]) -> None:
        """Equal sizes and ends prove little, and the answer must not depend on who reads."""
        by_host: dict[str, list[Any]] = defaultdict(list)
        for copy in chain(*groups):
            by_host[copy.host].append(copy.file)

        async def digest(node: Node) -> dict[str, str]:
            threads = self._fleet.slots(node)
            return await node.session.call(Request(digest_input, by_host[node.name], threads))

        digests, errors = await on_each((n for n in self._nodes if n.name in by_host), digest)
        if errors:
            raise folded(errors)
        for group in groups:
            found = [digests[copy.host].get(copy.file["identity"]) for copy in group]
            for copy, its_digest in zip(group, found, strict=True):
                if not its_digest or its_digest != found[0]:
                    raise planning.copies_differ(group[0], copy.host)

    async def _sample_boundaries(self, plan: Plan) -> list[str]:
        from sshmr.worker.shuffle.kernel import choose_boundaries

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
