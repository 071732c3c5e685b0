"""The program of `sshmr grep --follow`: on each host, tasks that never end."""

import math
from collections.abc import Iterator

from sshmr.coordinator.commands.grep import Audience, GrepJob, Receipt
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Node
from sshmr.job.plan import Omission
from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m
from sshmr.transport.session import Reply, Stream
from sshmr.worker.grep.follow import FollowMessage, FollowSpec
from sshmr.worker.grep.search import GrepSpec
from sshmr.worker.task.report import Report


class FollowJob(GrepJob):
    _runs_sources = False  # its tasks start them, and read as they print
    _host_timeout = math.inf

    def __init__(self, fleet: Fleet, query: GrepSpec, audience: Audience, receipt: Receipt) -> None:
        super().__init__(fleet, query, audience, receipt)
        self._specs: list[tuple[str, FollowSpec]] = []  # by map, each with its host
        self._begun: set[int] = set()
        self._states: dict[str, str] = {}  # of the hosts, as the user was last told

    def offers(self, scheduler: Scheduler) -> Iterator[m.MapOffered | m.NoMoreMaps]:
        for name, host in scheduler.hosts.items():
            node, before = self.fleet.nodes[name], self._states.get(name)
            self._states[name] = host.state
            if before != host.state and (host.state in ("down", "lost") or before == "down"):
                news = {"down": "waiting for it", "lost": "going on without it", "up": "it is back"}
                why = f"{node.error.message}; " if node.error else ""
                self._audience.notice(f"{name}: {why}{news[host.state]}")
            if host.state == "up" and name in self._listed:
                yield from self._offer(node)
        if "joining" not in self._states.values():
            yield m.NoMoreMaps()

    def _offer(self, node: Node) -> Iterator[m.MapOffered]:
        job, patterns = self.job, list(self._search.own_patterns(node))
        files, self._files[node.name] = self._listed.pop(node.name), {}
        self._receipt.files += len(files)
        for pattern in self._search.unmatched_on(node):
            self._audience.notice(f"{node.name}: waiting for a file that matches {pattern}")
        data_dir = job.directory if node.host.is_local else node.host.data_dir
        for source in [*job.source, None] if patterns else job.source:  # None follows the files
            spec = FollowSpec(
                query=self._query,
                data_dir=data_dir,
                source=source,
                patterns=patterns,
                files=files,
                position=None,
            )
            self._specs.append((node.name, spec))
            yield m.MapOffered(len(self._specs) - 1, m.MapSpec((0,), (node.name,), 0))

    async def run(self, order: m.Order) -> Reply[Report]:
        assert isinstance(order, m.RunMap)
        host, spec = self._specs[order.index]
        if spec["source"] and order.index in self._begun:
            again = "is run again, so lines may be missing or repeated"
            self._audience.notice(f"{host}: {spec['source']} {again}")
        self._begun.add(order.index)

        def show(message: FollowMessage) -> bool:
            for text in message["notices"]:
                self._audience.notice(f"{host}: {text}")
            return all(self._audience.show(host, *found) for found in message["found"])

        async def receive(message: FollowMessage) -> None:
            spec["position"] = message["position"]
            await self._tell(show, message)

        return await self.call_task(order, spec, (), Stream(FollowMessage, receive))

    def _give_up(self, index: int, why: str) -> None:
        host, spec = self._specs[index]
        what = spec["source"] or " ".join(spec["patterns"])
        self._receipt.omitted.append(Omission(host, what, why))
        self._audience.notice(f"{host}: {what} is no longer followed: {why}")

    def result(self) -> None:
        """A pattern that matches nothing yet is no error."""
