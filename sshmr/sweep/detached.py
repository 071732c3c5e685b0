"""The program of a detached sweep. The items are dealt out to queues on the hosts, all at once.

Each task attends one runner: it holds that runner's place in the client's account, collects its
outcomes, and finds it more items when its host's queue is empty. The runners need none of that.
"""

import asyncio
import hashlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import cast

import msgspec

from sshmr.coordinator.client import Client
from sshmr.coordinator.explain import folded
from sshmr.coordinator.lifecycle import open_job
from sshmr.coordinator.nodes import Node, on_each
from sshmr.errors import HostError, UsageError
from sshmr.inventory import Cluster
from sshmr.job import pickling
from sshmr.job.options import Job
from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m
from sshmr.store.record import JobRecord, Status
from sshmr.sweep.batches import Batch
from sshmr.sweep.checkpoint import Checkpoint
from sshmr.sweep.items import Items
from sshmr.sweep.program import Delivery, SweepJob
from sshmr.transport.link import in_thread
from sshmr.transport.session import CallFailed, LinkDown, Reply, Request
from sshmr.worker.codec.values import decode_value
from sshmr.worker.task import detached
from sshmr.worker.task.report import Report

DELIVERY_BYTES = 4 << 20
IDLE_SECONDS, IDLE_LOOKS = 0.1, 10  # for items, between two visits
_NEEDS = attrgetter("cpus", "gpus", "ram")


def record_for(checkpoint: Checkpoint, where: Client | Cluster, code: pickling.Code) -> JobRecord:
    """Returns the record of the job that the same call has detached, or else a new one."""
    names = [host.name for host in (where.cluster if isinstance(where, Client) else where).hosts]
    for file in sorted(checkpoint.folder.glob("*.detached"), key=checkpoint.job_file.__ne__):
        try:
            earlier = JobRecord.find(file.read_text().partition(" ")[0])
        except (OSError, UsageError):
            continue
        if earlier.last_status().state == "detached":
            first, stop = earlier.request, f"sshmr clean {earlier.id} ends it"
            if names != [host.name for host in first.cluster.hosts] or file != checkpoint.job_file:
                print(f"another sweep is detached; {stop}", file=sys.stderr)
            elif _NEEDS(first.job) != _NEEDS(code.job):
                raise UsageError("the sweep was detached with other cpus, gpus or ram", next=stop)
            else:
                return earlier
    record = JobRecord.create()
    modules = (path for path in code.project.files if path.endswith(".py"))
    checkpoint.folder.mkdir(parents=True, exist_ok=True)
    checkpoint.job_file.write_text(" ".join([record.id, *map(_mark_of, modules)]))
    return record


def _mark_of(path: str) -> str:
    return hashlib.sha256(os.fsencode(path) + Path(path).read_bytes()).hexdigest()


class DetachedJob(SweepJob):
    _items: Items
    _has_begun = False
    _has_others = False  # the hosts also hold items that this call does not ask for

    async def begin(self) -> Scheduler:
        fleet, is_new = self.fleet, not self.record.load("status", Status)
        if not is_new:  # whatever happens now, the runners go on
            self._keep_folders()
            for node in fleet.nodes.values():
                node.may_have_folder = True
        scheduler = await super().begin()
        self._hosts, nodes = scheduler.hosts, [fleet.nodes[name] for name in scheduler.hosts]
        if is_new:
            await self._check_logouts(nodes)
        self._places = {node.name: self._count_runners(node) for node in nodes}
        self._runners = [(host, n) for host, count in self._places.items() for n in range(count)]
        self._queues: dict[str, set[int]] = defaultdict(set)  # what each host has, unsettled
        self._contents = await in_thread(self._pickle_all)
        self._positions = {self._name(position): position for position in range(len(self._items))}
        self._keep_folders()
        await asyncio.gather(*map(self.on_return, nodes))
        held = set[int]().union(*self._queues.values())
        waiting, count = [n for n in self._contents if n not in held], len(self._runners)
        shares: dict[str, list[int]] = defaultdict(list)
        for turn, (host, _) in enumerate(sorted(self._runners, key=lambda runner: runner[1])):
            shares[host] += waiting[turn::count]
        await asyncio.gather(*(self._deliver(host, share) for host, share in shares.items()))
        return scheduler

    def _keep_folders(self) -> None:
        self.fleet.keeps_folders = True
        self.fleet.save_status(Status("detached"))

    def _count_runners(self, node: Node) -> int:
        job, all_ram = self.job, self.fleet.client.capacity[node.name].all_ram
        limits = [(node.slots, job.cpus or 1), (len(node.gpus), job.gpus)]
        return min(amount // need for amount, need in [*limits, (all_ram, job.ram)] if need)

    def _pickle_all(self) -> dict[int, bytes]:
        contents = {n: self._items.dump([n])[0] for n in self._batcher.take_all()}
        # Results name classes by position, so they hold only for the same list.
        self._classes = pickling.fingerprint(self._items.classes)[:8]
        return contents

    def _name(self, position: int) -> str:
        return f"{self._classes}-{self._items.name_of(position)}"

    def _position(self, path: str) -> int | None:
        """A file's name has its position in the call that sent it, for the order, and its name."""
        position = self._positions.get(path.rpartition("/")[2].partition("-")[2])
        return position if position in self._contents else None

    async def _check_logouts(self, nodes: Sequence[Node]) -> None:
        """Leaves a process behind from a second login, and sees whether it outlives that."""
        locks = {node.name: f"{node.root}/probe" for node in nodes if not node.host.is_local}

        def log_in_and_out() -> dict[str, bool]:
            async def start(node: Node) -> bool:
                await fleet.attach(node)
                return await node.session.call(Request(detached.start_probe, locks[node.name]))

            with open_job(Cluster(tuple(n.host for n in nodes if n.name in locks)), Job()) as fleet:
                results, errors = fleet.run(lambda: on_each(fleet.nodes.values(), start))
            if errors:
                raise folded(errors)
            time.sleep(0.3)
            return results

        errors = {}
        for host, is_set_to_kill in (await in_thread(log_in_and_out) if locks else {}).items():
            request = Request(detached.end_probe, locks[host])
            if not await self.fleet.nodes[host].session.call(request) or is_set_to_kill:
                errors[host] = HostError(
                    "the host ends a user's processes at logout, so a detached sweep would stop",
                    next="leave it out, or have KillUserProcesses=no set in its logind.conf",
                )
        if errors:
            raise folded(errors)

    async def on_return(self, node: Node, is_routine: bool = False) -> None:
        """Finds out what the host holds. What it has lost, the first idle runner gets."""
        async with node.sending:
            names = await node.session.call(Request(detached.inventory), inline=True)
        self._has_others |= any(name.partition("-")[2] not in self._positions for name in names)
        held = {n for n in map(self._position, names) if n is not None}
        self._health.reruns += [(n, None) for n in self._queues[node.name] - held]
        self._queues[node.name] = held & self._queues[node.name] if is_routine else held

    async def _deliver(self, host: str, positions: Sequence[int]) -> None:
        self._queues[host].update(positions)
        items, size, session = {}, 0, self.fleet.nodes[host].session
        for number, position in enumerate(positions, 1):
            if content := self._contents.get(position):
                items[f"{position:09}-{self._name(position)}"], size = content, size + len(content)
            if size > DELIVERY_BYTES or number == len(positions):
                await session.call(Request(detached.deliver, items))
                items, size = {}, 0

    def offers(self, scheduler: Scheduler) -> Iterator[m.Event]:
        self._outcomes.is_job_awake = False
        usable = [name for name, host in scheduler.hosts.items() if host.state != "lost"]
        self._health.review(usable, lambda host: not self._queues[host], time.monotonic())
        if not self._has_begun:
            self._has_begun = True
            for index, (host, _) in enumerate(self._runners):
                yield m.MapOffered(index, m.MapSpec((0,), (host,), 0))
            yield m.NoMoreMaps()

    @property
    def wants_to_stop(self) -> bool:
        return super().wants_to_stop or (self._has_begun and not self._batcher.unsettled)

    def note(self, commands: Sequence[m.Command]) -> None:
        for command in commands:
            if isinstance(command, m.Abandon):
                self._health.reruns += [(n, None) for n in self._queues.pop(command.host, ())]
            if isinstance(command, m.Abandon) or getattr(command, "problem", None):
                super().note([command])

    async def run(self, order: m.Order) -> Reply[Report]:
        assert isinstance(order, m.RunMap)
        host, slot = self._runners[order.index]
        node, taken = self.fleet.nodes[host], list[str]()
        needs = self.job.cpus or 1, len(order.gpus), self.job.ram or 0
        while True:
            gpus = [gpu for attempt in self._hosts[host].running.values() for gpu in attempt.gpus]
            terms = detached.Terms(retries=self.job.retries, needs=needs, gpus=gpus)
            request = Request(detached.visit, slot, self._places[host], taken, terms)
            variables = node.variables_for(order.gpus)
            found = (await node.session.run(request, variables=variables)).result
            for path, size in sorted(found["done"].items()):
                await self._collect(node, path, size)
            taken = list(found["done"])
            if not (found["is_busy"] or taken) and self._queues[host]:
                await self.on_return(node, is_routine=True)
            if any(avoided not in (None, host) for _, avoided in self._health.reruns):
                await self._find_work(host)  # a trial must not wait for the whole queue
            for _ in range(0 if found["is_busy"] or taken else IDLE_LOOKS):
                if await self._find_work(host):
                    break
                await asyncio.sleep(IDLE_SECONDS)

    async def _collect(self, node: Node, path: str, size: int) -> None:
        position = self._position(path)
        if position is None or position not in self._queues[node.name]:
            return
        delivery, heading = Delivery(node.name, Batch([position], True, 0), [position]), bytearray()
        async for chunk in node.session.download(path, size):
            if not heading.endswith(b"\n"):
                start, end, chunk = chunk.partition(b"\n")
                if (heading := heading + start + end).endswith(b"\n"):
                    news = decode_value(bytes(heading[:-1]))
                    printed, files = msgspec.convert(news, tuple[str, dict[str, bool]])
                    self._refuse_changed(files)
                    output = printed.encode(errors="replace")
                    await self._receive(delivery, {"files": files, "output": output})
            await self._receive(delivery, chunk)
        self._queues[node.name].discard(position)
        if delivery.to_retry or not delivery.received:
            self._health.reruns.append((position, None))
        elif not self._batcher.open_items(Batch([position], True, 0)):
            del self._contents[position]

    def _refuse_changed(self, files: Iterable[str]) -> None:
        """Refuses an outcome for which a file was read that has changed between the calls."""
        first_call = cast(Checkpoint, self._items.checkpoint).job_file
        began = first_call.stat().st_mtime
        for path in filter(os.path.isfile, files):
            is_newer = began < os.stat(path).st_ctime < self.record.request.started
            if is_newer and _mark_of(path) not in first_call.read_text():
                raise UsageError(
                    f"{path} has changed since the sweep was detached",
                    next=f"sshmr clean {self.record.id}, and make the call again",
                )

    async def _find_work(self, host: str) -> bool:
        """Gives the host items that are to run again, or some that wait on the busiest host."""
        health, queues = self._health, self._queues
        if health.is_shunned(host) and any(not health.is_shunned(other) for other in queues):
            return False
        others = (name for name in queues if name != host and self.fleet.nodes[name].connected)
        busiest = max(others, key=lambda name: len(queues[name]) - self._places[name], default=None)
        if not health.reruns and busiest and len(queues[busiest]) > self._places[busiest]:
            # Shielded, since what has left one queue must reach another.
            await asyncio.shield(self._withdraw(busiest))
        async with self.fleet.nodes[host].sending:  # or an inventory would find them missing
            positions = [n for n, avoided in health.reruns if avoided != host]
            health.reruns[:] = [(n, avoided) for n, avoided in health.reruns if avoided == host]
            await self._deliver(host, positions)
        return bool(positions)

    async def _withdraw(self, host: str) -> None:
        with suppress(LinkDown, CallFailed):  # when it is back, it is asked what it has
            request = Request(detached.withdraw, 2 * self._places[host])
            names = await self.fleet.nodes[host].session.call(request, inline=True)
            positions = self._queues[host].intersection(map(self._position, names))
            self._queues[host] -= positions
            self._health.reruns += [(position, None) for position in sorted(positions)]

    async def end(self, error: BaseException | None) -> None:
        fleet = self.fleet
        if self._has_begun and not (self._batcher.unsettled or self._has_others):
            fleet.keeps_folders, fleet.status = False, None
            cast(Checkpoint, self._items.checkpoint).job_file.unlink(missing_ok=True)
        elif fleet.keeps_folders:
            again = "the same call collects its results"
            stop = f"sshmr clean {self.record.id} stops it"
            print(f"the sweep goes on on the hosts: {again}, and {stop}", file=sys.stderr)
