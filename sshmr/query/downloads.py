"""Sends DuckDB to a host that lacks it, or downloads its records, whichever moves fewer bytes.

Nobody knows how many queries will follow. So a host's downloads are added up from query to query,
and it is sent DuckDB once they would pass its size. That never costs over twice the best choice.
"""

import hashlib
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import HOST_FAULTS, Node, on_each
from sshmr.job.plan import HERE, UNPACKED_RATIO, Omission, PlannedFile
from sshmr.store import hosts
from sshmr.transport.session import Request, Stream
from sshmr.worker.host.equipment import inspect_host
from sshmr.worker.inputs.model import Download, needed_bytes
from sshmr.worker.sql.model import Reading
from sshmr.worker.sql.program import send_records

ENGINE_BYTES = 27 << 20

Table = tuple[Reading, list[PlannedFile]]


class Downloads:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._folder = fleet, fleet.record.folder / "input"
        self.moved: dict[str, int] = {}  # from each host that goes without DuckDB
        self.omitted: list[Omission] = []

    async def place(self, nodes: Sequence[Node], tables: Sequence[Table]) -> list[Node]:
        """Returns the nodes that compute, and notes in the tables' files which of those can."""
        costs = _costs((file for _, files in tables for file in files), [n.name for n in nodes])
        lacking = [node for node in nodes if not node.gets_packages]
        # A host that fails here is tried for its records, which also says what is wrong.
        await on_each(lacking, lambda node: self._send_engine_if_due(node, costs[node.name]))
        self.moved = {node.name: 0 for node in lacking if not node.gets_packages}
        able = [node for node in nodes if node.name not in self.moved]
        wanted: dict[str, list[tuple[Table, int]]] = defaultdict(list)
        for table in tables if self.moved else ():
            for number, file in enumerate(files := table[1]):
                if holders := tuple(host for host in file.hosts if host not in self.moved):
                    files[number] = replace(file, mapped_on=holders)
                elif file.hosts:
                    wanted[file.hosts[0]].append((table, number))
        if able and not wanted:
            return able
        fleet, here = self._fleet, self._fleet.nodes[HERE]

        async def work(node: Node) -> None:
            await (fleet.set_up(here) if node is here else self._download(node, wanted[node.name]))

        _, errors = await on_each([here, *map(fleet.nodes.__getitem__, wanted)], work)
        if errors and (HERE in errors or not fleet.job.allow_partial):
            raise fleet.lacking(errors)
        for host, error in errors.items():
            self.omitted.append(Omission(host, None, error.message))
            del self.moved[host]
            for _, files in tables:
                files[:] = (file for file in files if file.hosts[:1] != (host,))
        return [*able, here]

    async def _send_engine_if_due(self, node: Node, cost: float) -> None:
        job, is_due = self._fleet.job, hosts.downloaded_bytes(node.host) + cost > ENGINE_BYTES
        if not (is_due or job.incremental or job.keep_remote):  # these keep results on the hosts
            return
        found = await self._fleet.ask(node, Request(inspect_host))
        if found["no_sql"] or found["noexec"]:
            return
        node.gets_packages, node.prepared_disk = True, None
        try:
            await self._fleet.set_up(node)
        except HOST_FAULTS:  # as where this machine cannot reach an index
            node.gets_packages = False
            await self._fleet.set_up(node)
        else:
            hosts.note_downloaded_bytes(node.host, 0)

    async def _download(self, node: Node, wanted: list[tuple[Table, int]]) -> None:
        """Reads these files of the tables on their host, into the job's record."""
        fleet, host = self._fleet, node.name
        asked = [(reading, files[number].views[host]) for (reading, files), number in wanted]

        async def attempt() -> tuple[str, bytes]:
            with fleet.record.writing():
                self._folder.mkdir(exist_ok=True)
                folder = tempfile.mkdtemp(dir=self._folder)

            async def store(message: tuple[int, bytes]) -> None:
                with fleet.record.writing(), open(f"{folder}/{message[0]}", "ab") as copy:
                    self.moved[host] += copy.write(message[1])

            request, stream = Request(send_records, asked), Stream(tuple[int, bytes], store)
            reply = await node.session.run(request, slot=True, stream=stream)
            return folder, json.dumps(reply.result).encode()

        folder, clock = await fleet.with_retries(node, attempt)
        with fleet.record.writing():
            (path := self._folder / hashlib.sha256(clock).hexdigest()[:32]).write_bytes(clock)
        for index, ((_, files), number) in enumerate(wanted):
            download = Download(host=host, copy=f"{folder}/{index}", clock=str(path))
            files[number] = replace(files[number], mapped_on=(HERE,), download=download)
        paid = self.moved[host]
        if (fleet.job.since, fleet.job.until) == (None, None):
            # Text that packs very well still costs this machine the time to compute it.
            paid = max(paid, int(_costs((files[n] for (_, files), n in wanted), [])[HERE]))
        hosts.note_downloaded_bytes(node.host, hosts.downloaded_bytes(node.host) + paid)


def _costs(files: Iterable[PlannedFile], names: Sequence[str]) -> dict[str, float]:
    """Returns about how many bytes each host's share of the files has, once they are packed."""
    costs: dict[str, float] = defaultdict(float)
    for file in files:
        size = needed_bytes(file.first) / (1 if file.is_packed else UNPACKED_RATIO)
        for host in (holders := file.hosts or names):
            costs[host] += size / len(holders)
    return costs
