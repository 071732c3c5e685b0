"""Asks the hosts which files they hold, and checks that none is missing or seen twice."""

import asyncio
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain

import msgspec

from sshmr.coordinator.explain import failure_reason, folded, listed, with_stderr
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Node, as_error, on_each
from sshmr.coordinator.output.parts import MANIFEST
from sshmr.errors import BadInputPath, SshmrError, UnreadableInput, UsageError, failures_as
from sshmr.inventory import LOCAL, fold_hosts
from sshmr.job import listed_files
from sshmr.job.listed_files import ListedFile
from sshmr.job.options import Job
from sshmr.job.plan import COORDINATOR, HERE, FileTable, Omission
from sshmr.store.history import Notes
from sshmr.transport.session import CallFailed, Request
from sshmr.worker import inputs
from sshmr.worker.host import discovery
from sshmr.worker.inputs.model import PagedList
from sshmr.worker.logs.zone import local_zone

NO_FOLDER = "the folder does not exist"


class _Part(msgspec.Struct):
    name: str
    host: str
    sha256: str
    path: str | None = None  # on its host, after --keep-remote


class _Manifest(msgspec.Struct):
    complete: bool
    parts: list[_Part]


def _read_manifest(folder: str) -> _Manifest:
    try:
        with open(os.path.join(folder, MANIFEST), "rb") as file:
            return msgspec.convert(json.load(file), _Manifest)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{folder} is not the output of a job",
            cause=f"{MANIFEST}: {error.strerror if isinstance(error, OSError) else error}",
            next="give --from the folder that -o named; other files are read with -i or --upload",
        ) from None


class FileSearch:
    """Finds the input that `job` names. A program with several inputs makes one for each."""

    _nodes: Sequence[Node]

    def __init__(self, fleet: Fleet, job: Job, runs_sources: bool = True) -> None:
        self.notes = Notes()
        self.bases: set[str] = set()  # where relative patterns started
        self.omitted: list[Omission] = []
        self.unmatched: dict[str, list[str]] = defaultdict(list)
        bare = (node.name for node in fleet.nodes.values() if not node.host.inputs)
        self.without_inputs = [] if job.names_input else list(bare)
        self._fleet, self._job, self._runs_sources = fleet, job, runs_sources
        self._listings: dict[str, list[tuple[Sequence[str], bool, inputs.Listing]]] = {}
        self._sources: dict[str, list[ListedFile]] = defaultdict(list)
        self._errors: dict[str, SshmrError] = {}
        self._matched: set[str] = set()
        self._unreadable: list[tuple[Omission, str | None]] = []
        self._older: Counter[tuple[str | None, tuple[str, ...]]] = Counter()

    @property
    def older_files(self) -> int:
        return self._older.total()

    @cached_property
    def _earlier(self) -> dict[str, _Manifest]:
        """The manifests of --from, by folder."""
        return {folder: _read_manifest(folder) for folder in self._job.earlier}

    @cached_property
    def _parts(self) -> dict[str, dict[str, str]]:
        """The digests of the parts that those name, by host and path."""
        digests: dict[str, dict[str, str]] = defaultdict(dict)
        for folder, manifest in self._earlier.items():
            for part in manifest.parts:
                is_here = part.path is None or part.host in (LOCAL, HERE)
                path = part.path or os.path.join(folder, part.name)
                digests[COORDINATOR if is_here else part.host][path] = part.sha256
        if strangers := digests.keys() - self._fleet.nodes.keys() - {COORDINATOR}:
            raise UsageError(
                f"--from needs parts that were kept on {fold_hosts(strangers)}",
                next="name those hosts with -c or -H, as the earlier job did",
            )
        return digests

    async def list_host(self, node: Node) -> None:
        job = self._job
        wanted = [(self.own_patterns(node), False), *(((p,), True) for p in job.shared_input)]
        data_dir = job.directory if node.host.is_local else node.host.data_dir
        listings = self._listings[node.name] = []
        try:
            for patterns, is_shared in wanted:
                if patterns:
                    options = data_dir, job.input_format, job.modified_since
                    request = Request(discovery.list_input, list(patterns), *options, paged=True)
                    listings.append((patterns, is_shared, await self._fleet.ask(node, request)))
            if digests := self._parts.get(node.name):
                request = Request(discovery.list_parts, digests, job.input_format)
                listings.append(((), False, await self._fleet.ask(node, request)))
            self._sources[node.name].clear()
            for command in job.source if self._runs_sources else ():
                await self._run_source(node, command, data_dir)
        except CallFailed as failure:
            self._errors[node.name] = as_error(failure)

    async def _run_source(self, node: Node, command: str, data_dir: str | None) -> None:
        """Has the host run a --source command, whose output is then one of its own files."""
        try:
            request = Request(discovery.run_source, command, data_dir, self._job.input_format)
            async with self._fleet.slot(node):
                reply = await node.session.run(request)
        except CallFailed as failure:
            if not self._job.allow_partial:
                raise
            reason = failure_reason(with_stderr(failure.problem, failure.log))
            self.omitted.append(Omission(node.name, command, reason))
        else:
            self._sources[node.name].append(ListedFile(node.name, reply.result))
            if reply.log:
                self.notes.source_logs.append((node.name, reply.log))

    async def files(
        self, nodes: Sequence[Node], absent: Mapping[str, SshmrError], compare_copies: bool = True
    ) -> FileTable:
        """`nodes` have been listed, and the `absent` hosts have not."""
        self._nodes = nodes
        if errors := {n.name: self._errors[n.name] for n in nodes if n.name in self._errors}:
            raise folded(errors)
        for name, error in absent.items():
            has_own = self.own_patterns(self._fleet.nodes[name]) or name in self._parts
            if has_own or self._job.source or self._job.shared_input:
                self.omitted.append(Omission(name, None, error.message))
        own: list[Iterator[ListedFile]] = []
        shared: list[ListedFile] = []
        for node in nodes:
            for patterns, is_shared, listing in self._listings[node.name]:
                found = self._take(node.name, patterns, listing, is_shared)
                if is_shared:
                    shared += found
                else:
                    own.append(found)
            own.append(iter(self._sources[node.name]))
        if self._job.earlier:
            digests, input_format = self._parts[COORDINATOR], self._job.input_format
            listing = await asyncio.to_thread(discovery.list_parts, None, digests, input_format)
            gap = "the job that wrote it went without some of its input"
            partial = (folder for folder, found in self._earlier.items() if not found.complete)
            listing["unreadable"] += ({"path": folder, "reason": gap} for folder in partial)
            own.append(self._take(self._here, (), listing))
        if self._job.upload:
            own.append(await self._list_uploads())
        self.check_patterns()
        self._check_readable({entry.name for entry in shared})
        self._listings.clear()
        files = listed_files.distinct_files(shared, chain(*own))
        if (self._job.since, self._job.until) != (None, None):
            await self.check_one_zone()
        if compare_copies:
            await self._compare(list(listed_files.mere_copies(shared)))
        return files

    async def check_one_zone(self) -> None:
        """For a job that reads times: those in a shared file must not depend on who reads it."""
        nodes = self._nodes if self._job.shared_input else ()
        zones, _ = await on_each(nodes, lambda node: self._fleet.ask(node, Request(local_zone)))
        if len({zone["checksum"] for zone in zones.values()}) > 1:
            raise UsageError(
                "the hosts are in several time zones, so the times in a shared file are ambiguous",
                zones=listed(f"{host}: {zone['name']}" for host, zone in zones.items()),
                next="choose the hosts of the zone in which it was written, with -H",
            )

    def files_on(self, node: Node) -> list[inputs.InputFile]:
        """One host's own files, for a caller that cannot wait for the others. `review` follows."""
        if node.name in self._errors:
            raise self._errors[node.name]
        listed_files = (PagedList(x["files"], x["pages"]) for *_, x in self._listings[node.name])
        return [*chain(*listed_files), *(source.file for source in self._sources[node.name])]

    def unmatched_on(self, node: Node) -> list[str]:
        return [one for *_, listing in self._listings[node.name] for one in listing["unmatched"]]

    def review(self, nodes: Sequence[Node]) -> None:
        """Fills in what was omitted or unmatched on the hosts that were listed."""
        self._nodes = nodes
        self._listings = {node.name: self._listings[node.name] for node in nodes}
        for host, listings in self._listings.items():
            for patterns, _, listing in listings:
                self._take(host, patterns, listing)
        self._check_readable(set())

    def own_patterns(self, node: Node) -> Sequence[str]:
        job = self._job
        return job.input or (() if job.names_input else node.host.inputs)

    @property
    def _here(self) -> str:
        """The holder of this machine's files. A worker on it reads them where they are."""
        return self._nodes[0].name if self._nodes[0].host.is_local else COORDINATOR

    async def _list_uploads(self) -> Iterator[ListedFile]:
        stdin = str(self._fleet.record.folder / "stdin")
        patterns = [stdin if pattern == "-" else pattern for pattern in self._job.upload]
        listing = await asyncio.to_thread(list_here, self._job, patterns, paged=True)
        return (
            ListedFile(host, {**f, "path": "-", "live": False} if f["path"] == stdin else f)
            for host, f, _ in self._take(self._here, patterns, listing)
        )

    def _take(
        self, host: str, patterns: Sequence[str], listing: inputs.Listing, shared: bool = False
    ) -> Iterator[ListedFile]:
        def name(path: str) -> str | None:
            if not shared:
                return None
            return listed_files.shared_name(path, patterns[0], listing["base"], listing["home"])

        self.bases.add(listing.get("base", self._job.directory))
        self._matched.update(set(patterns).difference(listing["unmatched"]))
        for pattern in listing["unmatched"]:
            self.unmatched[pattern].append(host)
        for entry in listing["unreadable"]:
            omission = Omission(host, entry["path"], entry["reason"])
            self._unreadable.append((omission, name(entry["path"])))
        # Hosts that share a pattern count the same files.
        counted_as = None if shared else host, tuple(patterns)
        self._older[counted_as] = max(self._older[counted_as], listing["older"])
        files = PagedList(listing["files"], listing["pages"])
        return (ListedFile(host, file, name(file["path"])) for file in files)

    def check_patterns(self) -> None:
        if nowhere := [pattern for pattern in self.unmatched if pattern not in self._matched]:
            if self._nodes[0].host.is_local or nowhere[0] in self._job.upload:
                raise BadInputPath(f"no file matches {nowhere[0]}", next="check the pattern")
            raise BadInputPath(
                f"no file matches {nowhere[0]} on any host",
                next="quote the pattern, and mind that it is relative to each host's data_dir; "
                "for files on this machine, `run` has --upload and SQL has upload('GLOB')",
            )

    def _check_readable(self, readable_elsewhere: set[str | None]) -> None:
        """Omits or refuses what cannot be read, and the folders that a bare host lacks."""
        listings = [listing for found in self._listings.values() for *_, listing in found]
        for host, found in self._listings.items():
            has_files = any(x["files"] or x["pages"] or x["older"] for *_, x in found)
            if has_files or self._sources[host]:
                continue
            for _, is_shared, listing in found:
                for path in () if is_shared else missing_folders(listing, listings):
                    self._unreadable.append((Omission(host, path, NO_FOLDER), None))
        missing = [entry for entry, name in self._unreadable if name not in readable_elsewhere]
        if missing and not self._job.allow_partial:
            raise UnreadableInput(
                "some input cannot be read",
                input=listed(f"{o.host or 'here'}: {o.path}: {o.reason}" for o in missing),
                next="fix the path, its permissions or the pattern; --allow-partial goes without\n"
                "to read root's files, use --source 'sudo -n cat FILE'",
            )
        self.omitted += missing

    async def _compare(self, groups: Sequence[Sequence[ListedFile]]) -> None:
        """Equal sizes and ends prove little, and the answer must not depend on who reads."""
        by_host: dict[str, list[inputs.InputFile]] = defaultdict(list)
        for copy in chain(*groups):
            by_host[copy.host].append(copy.file)
        slots = {host: self._fleet.nodes[host].slots for host in by_host}
        requests = {h: Request(discovery.digest_input, by_host[h], slots[h]) for h in by_host}
        digests = await self._fleet.ask_each(requests)
        for group in groups:
            found = [digests[copy.host].get(copy.file["identity"]) for copy in group]
            for copy, its_digest in zip(group, found, strict=True):
                if not its_digest or its_digest != found[0]:
                    raise listed_files.copies_differ(group[0], copy.host)


def list_here(job: Job, patterns: list[str], paged: bool = False) -> inputs.Listing:
    """Lists files on this machine, as the job would have a host list them."""
    options = job.directory, job.input_format, job.modified_since
    with failures_as(UsageError):
        return inputs.list_files(patterns, *options, paged=paged)


def missing_folders(listing: inputs.Listing, others: Sequence[inputs.Listing]) -> Iterator[str]:
    """Of absolute patterns, for a host that has no input. It may have lost a mount."""
    for pattern, path in listing["missing"].items():
        # Where the missing path is the whole pattern, only other hosts can show it to be a folder.
        inside = pattern.lstrip("~") + "/"
        files = chain.from_iterable(PagedList(other["files"], other["pages"]) for other in others)
        if pattern.startswith(("/", "~")) and (
            os.path.basename(path) != os.path.basename(pattern)
            or any(inside in file["path"] for file in files)
        ):
            yield path
