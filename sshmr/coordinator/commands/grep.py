"""The program of `sshmr grep`: open work, in which no host waits for another."""

import asyncio
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sshmr.coordinator.explain import failure_reason, tail
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Node
from sshmr.coordinator.planning.search import FileSearch
from sshmr.coordinator.program import Program
from sshmr.errors import HostUnreachable, SshmrError, UsageError
from sshmr.job.plan import Omission, PlannedFile, plan_maps
from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m
from sshmr.transport.link import in_thread
from sshmr.transport.session import CallFailed, Reply, Request, Stream
from sshmr.worker.grep.matching import is_plain_word
from sshmr.worker.grep.search import MATCH, GrepMessage, GrepSpec, Matches, check_pattern, part_of
from sshmr.worker.host.discovery import run_source
from sshmr.worker.inputs import InputFile, Split
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.report import Report


class Audience(Protocol):
    def show(self, host: str, path: str, found: Matches) -> bool:
        """Returns whether more is wanted. It may block, and the hosts then wait."""

    def tally(self, host: str, path: str, matches: int) -> bool:
        """Hears of a file that has been searched, and returns whether more is wanted."""

    def notice(self, text: str) -> None: ...

    def has_left(self) -> bool: ...


@dataclass
class Receipt:
    """Filled in however the search ends, so that it can be read after an interruption too."""

    unfinished: set[str] = field(default_factory=set)  # hosts
    files: int = 0  # searched to their ends
    older: int = 0  # left out by --since or --modified-since
    older_bytes: int = 0  # at the starts of files
    stopped: bool = False  # the audience wanted no more
    errors: dict[str, SshmrError] = field(default_factory=dict)  # by host
    omitted: list[Omission] = field(default_factory=list)
    unmatched: dict[str, list[str]] = field(default_factory=dict)  # globs, with their hosts
    without_inputs: list[str] = field(default_factory=list)
    logs: list[tuple[str, str]] = field(default_factory=list)  # hosts, with their stderr


class GrepJob(Program[None]):
    _runs_sources = True  # while the hosts are listed
    _host_timeout: float | None = None  # in place of the job's

    def __init__(self, fleet: Fleet, query: GrepSpec, audience: Audience, receipt: Receipt) -> None:
        super().__init__(fleet)
        self._query, self._audience, self._receipt = query, audience, receipt
        self._search = FileSearch(fleet, self.job, self._runs_sources)
        self._listed: dict[str, list[InputFile]] = {}  # by host, until their maps are offered
        self._files: dict[str, dict[int, InputFile]] = {}  # those not yet searched, by host
        self._shown: dict[tuple[str, int], int] = defaultdict(int)  # each file's last line
        self._maps: dict[int, m.MapSpec] = {}
        self._turn = asyncio.Lock()
        self.set_up_actions = self._check_pattern, self._list_host

    async def _check_pattern(self, node: Node) -> None:
        if not is_plain_word(pattern := self._query["pattern"]):
            try:
                await node.session.call(Request(check_pattern, pattern))
            except CallFailed as failure:
                cause = tail(failure.log) or failure.problem.message
                raise UsageError("grep does not take the pattern", cause=cause) from None

    async def _list_host(self, node: Node) -> None:
        await self._search.list_host(node)
        self._listed[node.name] = self._search.files_on(node)

    async def _repeat_source(self, node: Node, number: int) -> None:
        """Runs a --source again, since a lost connection takes its output along."""
        old, folder = self._files[node.name][number], node.host.data_dir
        request = Request(run_source, old["path"], folder, self.job.input_format)
        self._files[node.name][number] = new = (await node.session.run(request)).result
        has_changed = (new["size"], new["ends"]) != (old["size"], old["ends"])
        if self._shown[node.name, number] and has_changed:
            self._end_file(node.name, number, "the connection was lost, and its output has changed")

    async def begin(self) -> Scheduler:
        work = m.Work(dict.fromkeys(self.fleet.nodes, 0), is_open=True)
        return self.schedule(work, host_timeout=self._host_timeout)

    def offers(self, scheduler: Scheduler) -> Iterator[m.MapOffered | m.NoMoreMaps]:
        for name in [name for name in self._listed if scheduler.hosts[name].state == "up"]:
            files, slots = self._listed.pop(name), {name: scheduler.hosts[name].claim.slots}
            self._files[name] = dict(enumerate(files))
            self._receipt.older_bytes += sum(file.get("skipped", 0) for file in files)
            for ranges in plan_maps([PlannedFile({name: f}) for f in files], slots, whole=True):
                spec = m.MapSpec(tuple(part.file for part in ranges), (name,), 0)
                self._maps[index := len(self._maps)] = spec
                yield m.MapOffered(index, spec)
        hosts = scheduler.hosts
        if all(name in self._files or hosts[name].state == "lost" for name in reversed(hosts)):
            yield m.NoMoreMaps()

    @property
    def wants_to_stop(self) -> bool:
        self._receipt.stopped |= self._audience.has_left()
        return self._receipt.stopped

    async def run(self, order: m.Order) -> Reply[Report]:
        assert isinstance(order, m.RunMap)
        host, files = order.host, self._files[order.host]
        node = self.fleet.nodes[host]
        for number in order.files if node.sessions > 1 else ():
            if number in files and files[number]["path"] in self.job.source:
                await self._repeat_source(node, number)
        splits = [
            TaskSplit(file=n, split=Split(file=files[n], start=0, end=files[n]["size"]), copy=None)
            for n in order.files
            if n in files
        ]

        async def receive(message: GrepMessage) -> None:
            path = files[number := message["file"]]["path"]
            if ended := message.get("ended"):
                self._end_file(host, number, ended["problem"])
                if not ended["problem"] and self._query["report"] in ("count", "any"):
                    await self._tell(self._audience.tally, host, path, ended["matches"])
            elif found := _after(message["found"], self._shown[host, number]):
                self._shown[host, number] = found["numbers"][-1]
                await self._tell(self._audience.show, host, path, found)

        return await self.call_task(order, self._query, splits, Stream(GrepMessage, receive))

    async def _tell(self, hear: Callable[..., bool], *news: object) -> None:
        """Calls the audience, which may block, for one host at a time."""

        async def tell() -> None:
            async with self._turn:
                if not (self._receipt.stopped or await in_thread(lambda: hear(*news))):
                    self._receipt.stopped = True
                    self.on_change()

        await asyncio.shield(tell())  # since no later attempt will bring this news

    def _end_file(self, host: str, number: int, problem: str | None) -> None:
        if (file := self._files[host].pop(number, None)) and problem:
            self._receipt.omitted.append(Omission(host, file["path"], problem))
        elif file:
            self._receipt.files += 1

    def note(self, commands: Sequence[m.Command]) -> None:
        for command in commands:
            if isinstance(command, m.Dropped) and command.problem:
                self._give_up(command.index, failure_reason(command.problem))

    def _give_up(self, index: int, why: str) -> None:
        """Notes what a map leaves unsearched, once it has failed for good."""
        for number in self._maps[index].files:
            self._end_file(self._maps[index].hosts[0], number, why)

    def failure(self, abort: m.Abort) -> None:
        """Every host is lost, and the receipt names them."""

    async def end(self, error: BaseException | None) -> None:
        receipt, search, nodes = self._receipt, self._search, self.fleet.nodes
        if not (error or receipt.stopped):
            await self._turn.acquire()  # for lines that are still being shown
        for name, node in nodes.items():
            if self._files.get(name) == {}:
                continue
            if node.error or not (error or receipt.stopped):
                receipt.errors[name] = node.error or HostUnreachable("it kept dropping out")
                node.accepts_login &= node.connected  # so that nothing waits for it a second time
            else:
                receipt.unfinished.add(name)
        search.review([nodes[name] for name in self._files])
        receipt.omitted += search.omitted
        receipt.unmatched, receipt.without_inputs = search.unmatched, search.without_inputs
        receipt.older, receipt.logs = search.older_files, search.notes.source_logs

    def result(self) -> None:
        if len(self._files) == len(self.fleet.nodes) and not self._receipt.stopped:
            self._search.check_patterns()


def _after(found: Matches, line: int) -> Matches | None:
    """Leaves out what an earlier attempt has shown."""
    count = bisect_right(found["numbers"], line)
    if count == len(found["numbers"]):
        return None
    text = found["text"].split(b"\n", count)[-1]
    rest = part_of(found, count, text, len(found["text"]) - len(text))
    return {**rest, "times": found["times"][found["kinds"].count(MATCH, 0, count) :]}
