"""`sshmr check`: does on each host, and between each pair, what a job would do."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sshmr.coordinator.commands.visit import run_errand
from sshmr.coordinator.explain import listed
from sshmr.coordinator.fleet import Background, Fleet, Node, on_each, understood
from sshmr.coordinator.loop import to_the_end
from sshmr.coordinator.shuffle import route_failures
from sshmr.coordinator.shuffle.route_failures import RouteFailure
from sshmr.coordinator.shuffle.routes import Routes
from sshmr.errors import HostError, SshmrError
from sshmr.inventory import Cluster
from sshmr.job.options import Job
from sshmr.job.plan import Sighting, seen_twice
from sshmr.store.record import FORMAT, JobRecord, Request
from sshmr.transport import Connector
from sshmr.transport.bootstrap import NoPython
from sshmr.transport.link import CallFailed, LinkDown
from sshmr.worker.inputs import Listing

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
    obstacle: RouteFailure | None
    tried: bool


@dataclass
class Findings:
    hosts: dict[str, HostReport]
    pairs: list[PairReport] = field(default_factory=list)
    errors: dict[str, SshmrError] = field(default_factory=dict)  # by host
    listings: dict[str, Listing] = field(default_factory=dict)


def examine(cluster: Cluster, patterns: Sequence[str], accept_new: bool) -> Findings:
    record = JobRecord.create(check=True)
    request = Request(FORMAT, time.time(), Job(), cluster, code="")
    fleet = Fleet(record.id, request, Connector(accept_new))
    wanted = {host.name: patterns or host.inputs for host in cluster.hosts}
    with record.locked():
        record.save("job", request)
        findings = run_errand(record, fleet, lambda: _examine(fleet, wanted))
    for host in (name for name, node in fleet.nodes.items() if node.visited):
        lost = HostError("the check could not tidy up", next=f"sshmr clean {record.id}")
        findings.errors.setdefault(host, lost)
    _judge_input(findings, wanted)
    return findings


async def _examine(fleet: Fleet, patterns: Mapping[str, Sequence[str]]) -> Findings:
    findings = Findings({name: HostReport(name) for name in fleet.nodes})
    nodes, background = list(fleet.nodes.values()), Background()
    _, findings.errors = await on_each(
        nodes, lambda node: _examine_host(fleet, node, patterns[node.name], findings)
    )
    if fleet.cluster.shuffle != "relay":
        usable = [node for node in nodes if findings.hosts[node.name].scratch is not None]
        try:
            findings.pairs = await _try_pairs(Routes(background, fleet.cluster.peer_auth), usable)
        finally:
            await to_the_end(background.stop())
    return findings


async def _examine_host(
    fleet: Fleet, node: Node, patterns: Sequence[str], findings: Findings
) -> None:
    report = findings.hosts[node.name]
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
    space = await node.link.call("task.prepare.check_space", timeout=PATIENCE_SECONDS)
    report.scratch = understood(space.result.get("free"), int)
    if patterns:
        reply = await node.link.call(
            "task.prepare.list_input",
            patterns=patterns,
            data_dir=node.host.data_dir,
            timeout=PATIENCE_SECONDS,
        )
        findings.listings[node.name] = listing = understood(reply.result, Listing)
        report.input = stock = Stock(
            len(listing["files"]),
            sum(file["size"] for file in listing["files"]),
            listing["unmatched"],
            [(entry["path"], entry["reason"]) for entry in listing["unreadable"]],
        )
        if stock.unreadable:
            raise HostError(
                "some input cannot be read",
                input=listed(f"{path}: {reason}" for path, reason in stock.unreadable),
                next="fix the path, its permissions or the pattern",
            )


def _judge_input(findings: Findings, patterns: Mapping[str, Sequence[str]]) -> None:
    """As in a job, a pattern has to match on some host, and no two hosts may see one file."""
    listings = findings.listings
    matched = {
        p for host in listings for p in patterns[host] if p not in listings[host]["unmatched"]
    }
    owners: dict[str, Sighting] = {}
    for host in filter(listings.__contains__, findings.hosts):
        if nowhere := [p for p in patterns[host] if p not in matched]:
            error = HostError(
                f"no file matches {nowhere[0]}",
                next="quote the pattern, and mind that it is relative to each host's data_dir",
            )
            findings.errors.setdefault(host, error)
        for file in listings[host]["files"]:
            first = owners.setdefault(file["identity"], Sighting(host, dict(file)))
            if first.host != host and host not in findings.errors:
                findings.errors[host] = seen_twice(first, host)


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
                obstacle = None if copy.payload == probe else route_failures.NOT_WHOLE
        except CallFailed as failure:
            obstacle = route_failures.route_failure_of(failure.fault)
        except LinkDown:
            obstacle = route_failures.UNREACHABLE
        return PairReport(source.name, target.name, obstacle, tried=not route.presumed)

    # In rounds, so that the hosts do not all start with the same peer.
    return await asyncio.gather(
        *(
            attempt(source, nodes[(rank + step) % len(nodes)])
            for step in range(1, len(nodes))
            for rank, source in enumerate(nodes)
        )
    )
