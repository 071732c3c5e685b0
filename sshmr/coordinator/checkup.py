"""`sshmr check`: does on each host, and between each pair, what a job would do."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from sshmr import journal
from sshmr.coordinator import obstacles
from sshmr.coordinator.errand import run_errand
from sshmr.coordinator.explain import listed
from sshmr.coordinator.fleet import Background, Fleet, Node, on_each, understood
from sshmr.coordinator.loop import to_the_end
from sshmr.coordinator.obstacles import Obstacle
from sshmr.coordinator.routes import Routes
from sshmr.errors import HostError, SshmrError
from sshmr.inventory import Cluster
from sshmr.job import Job
from sshmr.transport import Connector
from sshmr.transport.bootstrap import NoPython
from sshmr.transport.link import LinkDown, WorkerFailure

PATIENCE_SECONDS = 120  # for a listing, which a dead mount would hold up for ever
PROBE_BYTES = 4096


@dataclass
class Stock:
    """What a host has of the input."""

    files: int
    bytes: int
    unmatched: list[str]
    unreadable: list[tuple[str, str]]


@dataclass
class HostReport:
    """None is what could not be found out."""

    name: str
    login: bool = False
    python: str | None = None
    cores: int | None = None
    memory: int | None = None
    scratch: int | None = None
    input: Stock | None = None


@dataclass
class PairReport:
    source: str
    target: str
    obstacle: Obstacle | None
    tried: bool


@dataclass
class Findings:
    hosts: dict[str, HostReport]
    pairs: list[PairReport] = field(default_factory=list)
    errors: dict[str, SshmrError] = field(default_factory=dict)  # by host


def examine(cluster: Cluster, patterns: Sequence[str], accept_new: bool) -> Findings:
    record = journal.Record.create(check=True)
    request = journal.Request(journal.FORMAT, time.time(), Job(), cluster, code="")
    fleet = Fleet(record.id, request, Connector(accept_new))
    with record.locked():
        record.save("job", request)
        findings = run_errand(record, fleet, lambda: _examine(fleet, patterns))
    for host in (name for name, node in fleet.nodes.items() if node.visited):
        lost = HostError("the check could not tidy up", next=f"sshmr clean {record.id}")
        findings.errors.setdefault(host, lost)
    _judge_input(findings)
    return findings


async def _examine(fleet: Fleet, patterns: Sequence[str]) -> Findings:
    findings = Findings({name: HostReport(name) for name in fleet.nodes})
    nodes, background = list(fleet.nodes.values()), Background()
    _, findings.errors = await on_each(
        nodes, lambda node: _examine_host(fleet, node, patterns, findings.hosts[node.name])
    )
    if fleet.cluster.shuffle != "relay":
        usable = [node for node in nodes if findings.hosts[node.name].scratch is not None]
        try:
            findings.pairs = await _try_pairs(Routes(background, fleet.cluster.peer_auth), usable)
        finally:
            await to_the_end(background.stop())
    return findings


async def _examine_host(
    fleet: Fleet, node: Node, patterns: Sequence[str], report: HostReport
) -> None:
    try:
        await fleet.attach(node)
    except NoPython:
        report.login = True
        raise
    finally:
        if node.session:
            report.login = True
            report.python = ".".join(map(str, node.machine.python))
            report.cores, report.memory = node.machine.cores, node.machine.memory
    space = await node.link.call("upkeep.check_space", timeout=PATIENCE_SECONDS)
    report.scratch = understood(space.result.get("free"), int)
    if patterns := patterns or node.host.inputs:
        reply = await node.link.call(
            "upkeep.measure_input",
            patterns=patterns,
            data_dir=node.host.data_dir,
            timeout=PATIENCE_SECONDS,
        )
        report.input = stock = understood(reply.result, Stock)
        if stock.unreadable:
            raise HostError(
                "some input cannot be read",
                input=listed(f"{path}: {reason}" for path, reason in stock.unreadable),
                next="fix the path, its permissions or the pattern",
            )


def _judge_input(findings: Findings) -> None:
    """As in a job, a pattern has to match on some host."""
    stocks = {name: host.input for name, host in findings.hosts.items() if host.input}
    if not any(stock.files for stock in stocks.values()):
        for name, stock in stocks.items():
            if stock.unmatched:
                error = HostError(
                    f"no file matches {stock.unmatched[0]}",
                    next="quote the pattern, and mind that it is relative to each host's data_dir",
                )
                findings.errors.setdefault(name, error)


async def _try_pairs(routes: Routes, nodes: Sequence[Node]) -> list[PairReport]:
    probe = os.urandom(PROBE_BYTES)

    async def attempt(source: Node, target: Node) -> PairReport:
        route, name = routes.between(source, target), f"probe-{source.index}-{target.index}"
        await route.settled.wait()
        try:
            await source.link.call("write", probe, path=f"outbox/{name}", offset=0)
            if not (obstacle := await routes.copy(route, name)):
                copy = await target.link.call(
                    "read", path=f"inbox/{name}", offset=0, size=PROBE_BYTES + 1
                )
                obstacle = None if copy.payload == probe else obstacles.NOT_WHOLE
        except WorkerFailure as failure:
            obstacle = obstacles.obstacle_of(failure.fault)
        except LinkDown:
            obstacle = obstacles.UNREACHABLE
        return PairReport(source.name, target.name, obstacle, tried=not route.presumed)

    # In rounds, so that the hosts do not all start with the same peer.
    return await asyncio.gather(
        *(
            attempt(source, nodes[(rank + step) % len(nodes)])
            for step in range(1, len(nodes))
            for rank, source in enumerate(nodes)
        )
    )
