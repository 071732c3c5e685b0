"""`sshmr grep`: map tasks whose findings are passed on as they come.

A job's scheduler starts once every host has listed its files. Here no host may wait for another,
and no task can move, so each host lists, searches and retries by itself.
"""

from __future__ import annotations

import asyncio
import itertools
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import msgspec
from msgspec.structs import replace

from sshmr.coordinator.commands.visit import visit
from sshmr.coordinator.explain import tail
from sshmr.coordinator.fleet import Fleet, Node, as_error
from sshmr.coordinator.planning.search import FileSearch
from sshmr.coordinator.planning.sources import failure_reason
from sshmr.coordinator.submission import submit
from sshmr.errors import HostError, SshmrError, UsageError
from sshmr.inventory import Cluster
from sshmr.job.options import Job
from sshmr.job.payload import Payload
from sshmr.job.plan import Omission, PlannedFile, plan_maps
from sshmr.store.record import JobRecord
from sshmr.transport.link import LinkDown, in_thread
from sshmr.transport.session import CallFailed
from sshmr.worker.grep.matching import is_plain_word
from sshmr.worker.grep.search import GrepMessage, GrepSpec, Matches, check_pattern
from sshmr.worker.inputs import InputFile
from sshmr.worker.runtime.calls import Request
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.tasks import AttemptSpec, run_map

TICK_SECONDS = 0.1


class Audience(Protocol):
    def show(self, host: str, path: str, found: Matches) -> bool:
        """Returns whether more is wanted. It may block, and the hosts then wait."""

    def has_left(self) -> bool: ...


@dataclass
class Receipt:
    """Filled in as the search goes, so that it can be read after an interruption too."""

    unfinished: set[str] = field(default_factory=set)  # hosts
    files: int = 0  # searched to their ends
    older: int = 0  # left out by --modified-since
    stopped: bool = False  # the audience wanted no more
    errors: dict[str, SshmrError] = field(default_factory=dict)  # by host
    omitted: list[Omission] = field(default_factory=list)
    unreadable: bool = False  # some of those could not even be opened
    unmatched: dict[str, list[str]] = field(default_factory=dict)  # globs, with their hosts
    without_inputs: list[str] = field(default_factory=list)
    logs: list[tuple[str, str]] = field(default_factory=list)  # hosts, with their stderr


def search(
    job: Job, cluster: Cluster, query: GrepSpec, audience: Audience, receipt: Receipt
) -> None:
    job = replace(job, program="grep", resumable=False, allow_partial=True)
    record = JobRecord.create()
    with record.locked():
        payload = submit(record, job, cluster)

        async def work(fleet: Fleet) -> None:
            files = FileSearch(fleet, record, job)
            await _Search(fleet, files, payload, query, audience, receipt).run()

        visit(record, work)


class _Search:
    def __init__(
        self,
        fleet: Fleet,
        files: FileSearch,
        payload: Payload,
        query: GrepSpec,
        audience: Audience,
        receipt: Receipt,
    ) -> None:
        self.fleet, self.payload, self.query, self.receipt = fleet, payload, query, receipt
        self.files = files
        self.listed: list[Node] = []
        self._audience = audience
        self._turn = asyncio.Lock()
        self._hosts: list[asyncio.Future[None]] = []

    async def run(self) -> None:
        self.receipt.unfinished.update(self.fleet.nodes)
        self._hosts = [asyncio.ensure_future(self._on(node)) for node in self.fleet.nodes.values()]
        try:
            running = set(self._hosts)
            while running and not self.receipt.stopped:
                done, running = await asyncio.wait(running, timeout=TICK_SECONDS)
                for host in done:
                    with suppress(asyncio.CancelledError):
                        host.result()
                self.receipt.stopped |= bool(running) and self._audience.has_left()
        finally:
            await _cancel(self._hosts)
            self._note_what_was_listed()
        if len(self.listed) == len(self._hosts) and not self.receipt.stopped:
            self.files.check_patterns()

    def _note_what_was_listed(self) -> None:
        files, receipt = self.files, self.receipt
        files.review(self.listed)
        receipt.omitted += files.omitted
        receipt.unreadable = any(entry.path not in self.fleet.job.source for entry in files.omitted)
        receipt.unmatched, receipt.without_inputs = files.unmatched, files.without_inputs
        receipt.older, receipt.logs = files.older_files, files.notes.source_logs

    async def _on(self, node: Node) -> None:
        try:
            await _HostSearch(self, node).run()
        except (LinkDown, CallFailed) as error:
            self.receipt.errors[node.name] = as_error(error)
        except (HostError, UsageError) as error:
            self.receipt.errors[node.name] = error
        self.receipt.unfinished.remove(node.name)

    async def show(self, host: str, path: str, found: Matches) -> None:
        async with self._turn:
            if self.receipt.stopped or await in_thread(
                lambda: self._audience.show(host, path, found)
            ):
                return
            self.receipt.stopped = True
        for each in self._hosts:
            each.cancel()


class _HostSearch:
    def __init__(self, whole: _Search, node: Node) -> None:
        self._whole, self._node = whole, node
        self._fleet, self._receipt, self._job = whole.fleet, whole.receipt, whole.fleet.job
        self._files: list[InputFile] = []
        self._shown: dict[int, int] = {}  # the last line of each file that was passed on
        self._ended: set[int] = set()
        self._attempts = itertools.count()

    async def run(self) -> None:
        fleet, node, payload = self._fleet, self._node, self._whole.payload
        await fleet.enlist(node, payload, self._check_pattern, self._whole.files.list_host)
        self._files = self._whole.files.files_on(node)
        self._whole.listed.append(node)
        planned = [PlannedFile({node.name: dict(file)}) for file in self._files]
        maps = plan_maps(planned, {node.name: fleet.slots(node)}, whole=True)
        tasks = [[part.file for part in ranges] for ranges in maps]
        for _ in range(self._job.retries):
            with suppress(LinkDown):
                return await self._run_tasks(tasks)
            await fleet.regain(node, patience=self._job.host_timeout)
        await self._run_tasks(tasks)

    async def _check_pattern(self, node: Node) -> None:
        if not is_plain_word(pattern := self._whole.query["pattern"]):
            try:
                await node.session.call(Request(check_pattern, pattern))
            except CallFailed as failure:
                cause = tail(failure.log) or failure.problem.message
                raise UsageError("grep does not take the pattern", cause=cause) from None

    async def _run_tasks(self, tasks: Sequence[list[int]]) -> None:
        waiting = deque(tasks)

        async def slot() -> None:
            while waiting:
                await self._run_task(waiting.popleft())

        count = min(len(tasks), self._fleet.slots(self._node))
        slots = [asyncio.ensure_future(slot()) for _ in range(count)]
        try:
            await asyncio.gather(*slots)
        finally:
            # Not cancelled for a lost link, since a slot may be in the middle of showing a line.
            await asyncio.gather(*slots, return_exceptions=True)

    async def _run_task(self, numbers: list[int]) -> None:
        reason = "the search did not get to its end"
        for _ in range(self._job.retries + 1):
            if splits := [self._split(number) for number in numbers if number not in self._ended]:
                request = Request(run_map, self._attempt(numbers[0]), splits)
                try:
                    await self._node.session.run(request, on_message=self._receive)
                except CallFailed as failure:
                    reason = failure_reason(failure)
        for number in numbers:
            self._end(number, reason)

    def _attempt(self, index: int) -> AttemptSpec:
        task = f"m{index:05}"
        return {
            "id": f"{task}-{next(self._attempts)}",
            "task": task,
            "index": index,
            "partitioning": None,
            "settings": self._whole.query,
            "return_small": False,
        }

    def _split(self, number: int) -> TaskSplit:
        file = self._files[number]
        return {
            "file": number,
            "split": {"file": file, "start": 0, "end": file["size"]},
            "copy": None,
        }

    async def _receive(self, raw: object) -> None:
        message = msgspec.convert(raw, GrepMessage)
        if ended := message.get("ended"):
            self._end(ended["file"], ended["problem"])
        elif found := _after(message["found"], self._shown.get(message["found"]["file"], 0)):
            self._shown[found["file"]] = found["numbers"][-1]
            await self._whole.show(self._node.name, self._files[found["file"]]["path"], found)

    def _end(self, number: int, problem: str | None) -> None:
        if number not in self._ended:
            self._ended.add(number)
            if problem:
                self._omit(self._files[number]["path"], problem)
            else:
                self._receipt.files += 1

    def _omit(self, path: str, reason: str) -> None:
        self._receipt.omitted.append(Omission(self._node.name, path, reason))


def _after(found: Matches, line: int) -> Matches | None:
    """Leaves out what an earlier attempt has shown."""
    count = bisect_right(found["numbers"], line)
    if count == len(found["numbers"]):
        return None
    text = found["text"].split(b"\n", count)[-1]
    cut = len(found["text"]) - len(text)
    return {
        **found,
        "numbers": found["numbers"][count:],
        "kinds": found["kinds"][count:],
        "text": text,
        "spans": [(start - cut, end - cut) for start, end in found["spans"] if start >= cut],
    }


async def _cancel(tasks: Sequence[asyncio.Future[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
