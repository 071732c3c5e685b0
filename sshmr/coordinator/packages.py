"""Gives each of a job's hosts its packages.

Versions are chosen for all hosts together, so each waits until the others have described their
platforms or failed to connect. A host is sent only the distributions that its cache lacks.
"""

import asyncio
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from sshmr.coordinator.client import Client
from sshmr.coordinator.concurrency import chunks_in_thread
from sshmr.coordinator.nodes import Node
from sshmr.errors import HostError, UsageError, os_errors_as
from sshmr.job.packages.archives import Package
from sshmr.job.packages.requirements import NoWheel, Target
from sshmr.job.packages.resolution import Choice, resolve
from sshmr.store.hosts import note_caches
from sshmr.store.manifest import PackageVersions
from sshmr.store.record import JobRecord
from sshmr.transport.link import in_thread
from sshmr.transport.session import CallFailed, Request
from sshmr.worker.host.storage import chunks_of
from sshmr.worker.packages import cache


class Packages:
    def __init__(self, client: Client, record: JobRecord) -> None:
        self._record, self._job, self._hosts = record, record.request.job, client.cluster.hosts
        # A resume gets the very packages that the job began with, and needs no index or password.
        self._recorded = self._record.load("packages", Choice) or Choice([])
        self._chosen = dict(self._recorded.sets)
        self._targets: dict[str, Target] = {}
        self._awaited: set[str] = set()
        self._all_described = asyncio.Event()
        self._choosing = asyncio.Lock()
        self._refusal: UsageError | None = None
        self._sent = 0
        self._versions: dict[str, list[tuple[str, str]]] = {}  # of each host's packages, by name

    @contextmanager
    def awaiting(self, node: Node) -> Iterator[None]:
        """Holds up the choice of versions while this host connects."""
        self._awaited.add(node.name)
        self._all_described.clear()
        try:
            yield
        finally:
            self._stop_awaiting(node)

    def _stop_awaiting(self, node: Node) -> None:
        self._awaited.discard(node.name)
        if not self._awaited:
            self._all_described.set()

    async def find_engine(self, node: Node) -> None:
        """Gives a query the DuckDB that the host has from an earlier one, if it has any."""
        name, _, version = self._job.packages[0].partition("==")
        request = Request(cache.use_cached, f"{name.replace('-', '_')}-{version}")
        if node.host.is_local:
            node.gets_packages = True
        elif await node.session.call(request, inline=True):
            node.gets_packages, self._versions[node.name] = True, [(name, version)]
            note_caches([node.host])

    async def install(self, node: Node) -> None:
        described = await node.session.call(Request(cache.describe_platform), inline=True)
        try:
            target = msgspec.convert(described, Target)
        except msgspec.ValidationError as error:
            raise HostError("the worker sent a malformed reply", reply=str(error)) from None
        if wanted := self._job.requires_python:
            from packaging.specifiers import SpecifierSet

            if not SpecifierSet(wanted).contains(target.python_version):
                raise UsageError(
                    f"the job file requires Python {wanted}, not {target.python_version}",
                    next="set python in the inventory, or change requires-python in its header",
                )
        if not self._job.packages or self._are_importable_here(node, target):
            return
        self._targets[node.name] = target
        self._stop_awaiting(node)
        if packages := await self._choose(target):
            note_caches([node.host])
            self._compare(packages)
            await self._send(node, {package.digest: package for package in packages})
            self._versions[node.name] = [(package.name, package.version) for package in packages]

    def _are_importable_here(self, node: Node, target: Target) -> bool:
        """A job on this machine alone uses what its own Python has."""
        hosts = [node.host] if self._job.query else self._hosts
        if not all(host.is_local and host.python == sys.executable for host in hosts):
            return False
        # The key of --incremental must change with their contents, and a table names their index.
        if self._job.incremental or self._job.uv_table:
            return False
        if self._job.query:  # which needs only the DuckDB that planned it
            return True
        from sshmr.job.packages.solver import are_installed

        return are_installed(self._job.packages, target)

    def _compare(self, packages: list[Package]) -> None:
        """Warns the library's caller, whose code was tried with the versions here."""
        from importlib import metadata

        for package in packages if self._job.python_path else ():
            with suppress(metadata.PackageNotFoundError):
                own = metadata.version(package.name)
                if own.partition("+")[0] != package.version.partition("+")[0]:
                    message = f"a host gets {package.name} {package.version}, and you have {own}"
                    warnings.warn(message, stacklevel=1)

    async def _choose(self, target: Target) -> list[Package]:
        if not self._is_chosen(target):
            await self._all_described.wait()
        async with self._choosing:
            if not self._is_chosen(target) and self._refusal is None:
                job, targets = self._job, [*self._targets.values(), *self._chosen]
                try:
                    found = await in_thread(lambda: resolve(job.packages, targets, job.uv_table))
                    self._chosen.update({t: found[t] for t in targets if not self._is_chosen(t)})
                except UsageError as error:
                    self._refusal = error
        if self._is_chosen(target):
            choice = Choice(list(self._chosen.items()))
            if not self._job.query and choice != self._recorded:  # a query names one exact version
                self._recorded = choice
                self._record.save("packages", choice)
            return self._chosen[target]
        assert self._refusal
        if isinstance(self._refusal, NoWheel) and self._refusal.target != target:
            raise HostError("the packages were not sent, since another host cannot have them")
        raise self._refusal

    def _is_chosen(self, target: Target) -> bool:
        return target in self._chosen and all(p.archive.exists() for p in self._chosen[target])

    async def _send(self, node: Node, packages: dict[str, Package]) -> None:
        uploads: dict[str, str] = {}
        try:
            while lacking := await node.session.call(
                Request(cache.install, list(packages), uploads), timeout=0
            ):
                if not packages.keys() - uploads.keys() >= set(lacking):
                    raise HostError("the worker asked for packages that it should not need")
                for digest in lacking:
                    uploads[digest] = f"uploads/package-{os.urandom(8).hex()}"
                    chunks = chunks_in_thread(self._read(packages[digest]))
                    await node.session.upload(uploads[digest], chunks)
        except CallFailed as failure:
            if failure.problem.kind == "damaged":  # so that the next job fetches them anew
                for digest in uploads:
                    packages[digest].archive.unlink(missing_ok=True)
            raise

    def _read(self, package: Package) -> Iterator[bytes]:
        path = package.archive
        with os_errors_as(HostError, f"cannot read {path}"), open(path, "rb") as file:
            for chunk in chunks_of(file):
                self._sent += len(chunk)
                yield chunk

    def digests(self) -> dict[str, set[str]]:
        """Returns the digests of each package's files, of which a version says too little."""
        chosen = [package for packages in self._chosen.values() for package in packages]
        return {one.name: {p.digest for p in chosen if p.name == one.name} for one in chosen}

    def receipt(self) -> PackageVersions:
        """For the manifest: the hosts that have each version of each package."""
        versions: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for host in self._hosts:
            for name, version in self._versions.get(host.name, ()):
                versions[name][version].append(host.name)
        return {
            "versions": {name: dict(hosts) for name, hosts in sorted(versions.items())},
            "sent_bytes": self._sent,
        }
