"""`sshmr check`: does on each host, and between each pair, what a job would do."""

import asyncio
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from sshmr.coordinator.client import Client
from sshmr.coordinator.concurrency import Background, to_the_end
from sshmr.coordinator.explain import listed
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.lifecycle import open_job
from sshmr.coordinator.nodes import Node, on_each
from sshmr.coordinator.planning.search import NO_FOLDER, missing_folders
from sshmr.coordinator.shuffle import routes
from sshmr.errors import HostError, SshmrError
from sshmr.inventory import Cluster, fold_hosts
from sshmr.job.listed_files import ListedFile, seen_twice
from sshmr.job.options import Job
from sshmr.store.hosts import Refusals
from sshmr.transport.bootstrap import NoPython
from sshmr.transport.session import CallFailed, LinkDown, Request
from sshmr.transport.settings import require_recent_client
from sshmr.worker.host.discovery import list_input
from sshmr.worker.host.equipment import Gpu, inspect_host, survey
from sshmr.worker.inputs import Listing
from sshmr.worker.runtime.calls import read_file, write_file

PATIENCE_SECONDS = 120  # for a listing, which a dead mount would hold up for ever
PROBE_BYTES = 4096
PROBES_PER_HOST = 4


@dataclass
class InputReport:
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
    noexec: bool | None = None
    fips: bool | None = None
    no_sql: str | None = None  # why queries cannot run there
    gpus: list[Gpu] | None = None
    input: InputReport | None = None


@dataclass
class PairReport:
    source: str
    target: str
    failure: routes.RouteFailure | None
    tried: bool


@dataclass
class Findings:
    hosts: dict[str, HostReport]
    pairs: list[PairReport] = field(default_factory=list)
    errors: dict[str, SshmrError] = field(default_factory=dict)  # by host
    listings: dict[str, Listing] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def examine(cluster: Cluster, patterns: Sequence[str], accept_new: bool) -> Findings:
    wanted = {host.name: patterns or host.inputs for host in cluster.hosts}
    job = Job(task_timeout=PATIENCE_SECONDS)
    with Client(cluster, accept_new=accept_new) as client, open_job(client, job) as fleet:
        findings = fleet.run(lambda: _examine(fleet, wanted))
    for host in fleet.unclean:
        lost = HostError("the check could not tidy up", next=f"sshmr clean {fleet.job_id}")
        findings.errors.setdefault(host, lost)
    _judge_input(findings, wanted)
    findings.notes = list(_notes(findings, cluster))
    return findings


def _notes(findings: Findings, cluster: Cluster) -> Iterator[str]:
    """What stops only some jobs."""
    if fips := fold_hosts(host.name for host in findings.hosts.values() if host.fips):
        effect = "sshmr works there, but a job's own code may be refused MD5 and BLAKE2"
        yield f"FIPS mode is on for {fips}: {effect}"
    for reason in dict.fromkeys(host.no_sql for host in findings.hosts.values() if host.no_sql):
        hosts = fold_hosts(host.name for host in findings.hosts.values() if host.no_sql == reason)
        yield f"sshmr sql fetches the records of {hosts}, and computes here: {reason}"
    if any(findings.hosts[host.name].login and not host.is_local for host in cluster.hosts):
        try:
            require_recent_client()
        except HostError as error:
            yield f"{error.message} for jump hosts and for logins that paramiko cannot make"


async def _examine(fleet: Fleet, patterns: Mapping[str, Sequence[str]]) -> Findings:
    findings = Findings({name: HostReport(name) for name in fleet.nodes})
    nodes, background = list(fleet.nodes.values()), Background()
    _, findings.errors = await on_each(nodes, partial(_examine_host, fleet, patterns, findings))
    if fleet.cluster.shuffle != "relay":
        usable = [node for node in nodes if findings.hosts[node.name].scratch is not None]
        Refusals(fleet.cluster).forget()
        try:
            findings.pairs = await _try_pairs(routes.Routes(background, fleet.cluster), usable)
        finally:
            await to_the_end(background.stop())
    return findings


async def _examine_host(
    fleet: Fleet, wanted: Mapping[str, Sequence[str]], findings: Findings, node: Node
) -> None:
    report, patterns = findings.hosts[node.name], wanted[node.name]
    try:
        await fleet.attach(node)
    except NoPython:
        report.login = True
        raise
    finally:
        if node.sessions and (machine := node.session.link.machine):
            report.login = True
            report.python = ".".join(map(str, machine.python))
            report.cores, report.memory = machine.cores, machine.memory
    inspection = await node.session.call(Request(inspect_host))
    report.scratch, report.noexec = inspection["free"], inspection["noexec"]
    report.fips, report.no_sql = inspection["fips"], inspection["no_sql"]
    report.gpus = (await node.session.call(Request(survey, True)))["gpus"]
    if patterns:
        listing = await node.session.call(Request(list_input, list(patterns), node.host.data_dir))
        findings.listings[node.name] = listing
        report.input = found = InputReport(
            len(listing["files"]),
            sum(file["size"] for file in listing["files"]),
            listing["unmatched"],
            [(entry["path"], entry["reason"]) for entry in listing["unreadable"]],
        )
        if found.unreadable:
            raise HostError(
                "some input cannot be read",
                input=listed(f"{path}: {reason}" for path, reason in found.unreadable),
                next="fix the path, its permissions or the pattern",
            )
    if report.noexec:
        raise HostError(
            "the work folder is mounted noexec, so shipped programs and packages cannot run",
            folder=node.host.work_dir,
            next="set work_dir in the inventory to a folder on another disk",
        )


def _judge_input(findings: Findings, patterns: Mapping[str, Sequence[str]]) -> None:
    """As in a job, a pattern has to match on some host, and no two hosts may see one file."""
    listings = findings.listings
    matched = {p for h in listings for p in patterns[h] if p not in listings[h]["unmatched"]}
    owners: dict[str, ListedFile] = {}
    for host in filter(listings.__contains__, findings.hosts):
        if nowhere := [p for p in patterns[host] if p not in matched]:
            advice = "quote the pattern, and mind that it is relative to each host's data_dir"
            error = HostError(f"no file matches {nowhere[0]}", next=advice)
            findings.errors.setdefault(host, error)
        if not listings[host]["files"]:
            for path in missing_folders(listings[host], list(listings.values())):
                error = HostError(NO_FOLDER, folder=path, next="mount it, or leave the host out")
                findings.errors.setdefault(host, error)
        for file in listings[host]["files"]:
            first = owners.setdefault(file["identity"], ListedFile(host, file))
            if first.host != host and host not in findings.errors:
                findings.errors[host] = seen_twice(first, host)


async def _try_pairs(peers: routes.Routes, nodes: Sequence[Node]) -> list[PairReport]:
    probe = os.urandom(PROBE_BYTES)
    turns = {node.name: asyncio.Semaphore(PROBES_PER_HOST) for node in nodes}

    async def attempt(source: Node, target: Node) -> PairReport:
        async with turns[source.name]:
            route, name = peers.between(source, target), f"probe-{source.index}-{target.index}"
            write = Request(write_file, f"outbox/{name}", 0, probe)
            read = Request(read_file, f"inbox/{name}", 0, PROBE_BYTES + 1)
            try:
                await source.session.call(write, inline=True)
                failure = await peers.copy(route, name)
                if not failure and await target.session.call(read, inline=True) != probe:
                    failure = routes.NOT_WHOLE
            except CallFailed as error:
                failure = routes.failure_of(error.problem)
            except LinkDown:
                failure = routes.UNREACHABLE
        return PairReport(source.name, target.name, failure, tried=not route.presumed)

    # In rounds, so that the hosts do not all start with the same peer.
    rounds = (map(attempt, nodes, [*nodes[n:], *nodes[:n]]) for n in range(1, len(nodes)))
    return await asyncio.gather(*chain(*rounds))
