"""Data that a client sends once, and that its hosts keep for many jobs.

It has a folder of its own on each host, which lasts as long as the client. This process keeps a
copy in a file without a name, from which it sends again whatever a host has lost.
"""

import asyncio
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby, pairwise
from pathlib import Path

from sshmr.coordinator.client import Client
from sshmr.coordinator.concurrency import chunks_in_thread
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.lifecycle import open_job
from sshmr.coordinator.nodes import Node, on_each
from sshmr.coordinator.planned import Consumer, PlannedJob
from sshmr.coordinator.planning.splits import splits_on
from sshmr.errors import SshmrError
from sshmr.job.options import Job
from sshmr.job.plan import COORDINATOR, Plan, PlannedFile, Range, plan_shuffles
from sshmr.transport.session import LinkDown, Request
from sshmr.worker import inputs
from sshmr.worker.codec.ranges import FileRange
from sshmr.worker.host.storage import upload_sizes
from sshmr.worker.spec import TaskSplit


class ScatteredFiles:
    def __init__(self, client: Client, store: Callable[[Path], object]) -> None:
        """`store` writes the files into the folder that it is given."""
        with ExitStack() as stack:
            self.client, self._fleet = client, stack.enter_context(open_job(client, Job()))
            record = self._fleet.record
            store(folder := record.folder / "input")
            self.files = inputs.list_files([str(folder)], "/", {"name": "whole"})["files"]
            self._copies: list[FileRange] = []
            with record.writing():
                spool = stack.enter_context(tempfile.TemporaryFile(dir=record.folder))
                for file in self.files:
                    self._copies.append(FileRange(spool, spool.tell(), file["size"]))
                    with open(file["path"], "rb") as source:
                        shutil.copyfileobj(source, spool)
                spool.flush()
            shutil.rmtree(folder)
            self._resources = stack.pop_all()
        self._held: dict[str, set[int]] = defaultdict(set)  # the files that each host has
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        client.on_close.append(self._release)

    async def spread(self) -> None:
        """Sends each host its share. Whatever fails here is made up for by the next job."""
        nodes = self._fleet.nodes
        reached, _ = await on_each(nodes.values(), lambda node: self.check(node.name))
        shares: dict[str, list[int]] = defaultdict(list)
        slots = {host: nodes[host].slots for host in reached}
        for number, host in enumerate(self.homes(slots)):
            shares[host].append(number)
        await on_each(map(nodes.__getitem__, shares), lambda n: self.fetch(n.name, shares[n.name]))

    def homes(self, slots: Mapping[str, int]) -> list[str]:
        """Where each file is best read: where it is, or else in even stretches by slot."""
        places = [host for host, count in slots.items() for _ in range(count)]
        holders = {number: host for host in slots for number in self._held[host]}
        total = sum(copy.size for copy in self._copies) + 1
        return [
            holders.get(number) or places[copy.start * len(places) // total]
            for number, copy in enumerate(self._copies if places else ())
        ]

    async def check(self, host: str) -> None:
        """Finds out what the host still has."""
        node = self._fleet.nodes[host]
        async with self._locks[host]:
            self._held[host] = set()
            try:
                sizes = await self._sizes(node)
            except LinkDown:  # its folder or its worker has gone, unnoticed until now
                sizes = await self._sizes(node)
            whole = (n for n, file in enumerate(self.files) if sizes.get(str(n)) == file["size"])
            self._held[host].update(whole)

    async def _sizes(self, node: Node) -> dict[str, int]:
        if not node.connected:
            await self._fleet.attach(node)
        return await node.session.call(Request(upload_sizes), inline=True)

    async def fetch(self, host: str, numbers: Sequence[int]) -> list[str]:
        """The files' paths on the host, to which it first sends those that are not there."""
        node = self._fleet.nodes[host]
        async with self._locks[host]:
            for number in sorted(set(numbers) - self._held[host]):
                chunks = chunks_in_thread(self._copies[number].blocks())
                await node.session.upload(f"uploads/{number}", chunks)
                self._held[host].add(number)
        return [f"{node.root}/uploads/{number}" for number in numbers]

    async def _release(self) -> None:
        with self._resources:
            await self._fleet.release()


class ScatterJob(PlannedJob):
    """Steps over scattered files, with a task for each slot of the hosts that hold them."""

    def __init__(self, scattered: ScatteredFiles, fleet: Fleet, consume: Consumer) -> None:
        super().__init__(fleet, consume)
        self._scattered = scattered
        self._asked: set[int] = set()
        self.may_lack_hosts = True  # what a host had can be sent again

    async def list_host(self, node: Node) -> None:
        await self._scattered.check(node.name)

    async def make_plan(self, nodes: Sequence[Node], absent: Mapping[str, SshmrError]) -> Plan:
        files, slots = self._scattered.files, {n.name: n.slots for n in nodes}
        homes = self._scattered.homes(slots)
        maps: list[list[Range]] = []
        preferred: list[str] = []
        by_home = sorted(range(len(files)), key=homes.__getitem__)
        for host, group in groupby(by_home, homes.__getitem__):
            ranges = [Range(number, 0, files[number]["size"]) for number in group]
            count = min(slots[host], len(ranges))
            edges = (len(ranges) * n // count for n in range(count + 1))
            maps += (ranges[start:end] for start, end in pairwise(edges))
            preferred += [host] * count
        planned = [PlannedFile({COORDINATOR: file}) for file in files]
        shuffles = plan_shuffles(nodes[0].shape["shuffles"], slots)
        return Plan(slots, planned, maps, shuffles, preferred=preferred)

    async def stage_input(self, node: Node, name: str, ranges: Sequence[Range]) -> list[TaskSplit]:
        numbers = [part.file for part in ranges]
        if self._asked.intersection(numbers):  # a retry, perhaps because the files have gone
            await self._scattered.check(node.name)
        self._asked.update(numbers)
        paths = await self._scattered.fetch(node.name, numbers)
        splits = splits_on(node.name, name, self.plan.files, ranges)
        return [{**split, "copy": path} for split, path in zip(splits, paths, strict=True)]
