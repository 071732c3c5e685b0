"""What the hosts do while a query is planned: they sample its tables, and run small maps."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory

from sshmr.coordinator.concurrency import all_of
from sshmr.coordinator.explain import on_hosts
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import as_error
from sshmr.coordinator.planning.splits import send_job_files, stage_input
from sshmr.errors import HostError, UnreadableInput, failures_as
from sshmr.job.plan import COORDINATOR, FileTable, PlannedFile, Range, plan_sample
from sshmr.query.fetching import MOST_BYTES, Piece
from sshmr.scheduler.messages import Tally, Won
from sshmr.transport.session import CallFailed, LinkDown, Request
from sshmr.worker.errors import BadInput
from sshmr.worker.inputs import Split
from sshmr.worker.sql.inference import by_key
from sshmr.worker.sql.model import Query
from sshmr.worker.sql.program import export_pieces
from sshmr.worker.sql.sample import Sample, SampleSpec, sample, sample_on_host

SAMPLED_POINTS, SAMPLED_BYTES = 16, 16 << 10  # in each map's input, and at each point


def by_holder(files: Sequence[PlannedFile]) -> list[list[Range]]:
    """Returns the files of each host, whole. Downloads go by their hosts' zones."""
    holders = (f.download["clock"] if f.download else "".join(f.hosts[:1]) for f in files)
    wholes = zip(holders, (Range(n, 0, f.first["size"]) for n, f in enumerate(files)), strict=True)
    return list(by_key(wholes).values())


async def take_samples(
    fleet: Fleet, spec: SampleSpec, files: Sequence[PlannedFile], groups: Sequence[Sequence[Range]]
) -> list[Sample]:
    """Returns one for each group of ranges, which must all have the same holder."""
    one_here = asyncio.Lock()

    async def take(ranges: Sequence[Range]) -> Sample:
        host = next(iter(files[ranges[0].file].hosts), COORDINATOR)
        splits = [files[r.file].split(host, r.start, r.end) for r in ranges]
        if host != COORDINATOR:
            return await _sample_there(fleet, host, spec, splits)
        async with one_here:
            return await asyncio.to_thread(_sample_here, spec, splits, fleet.job.memory)

    return await all_of(map(take, groups))


def _sample_here(spec: SampleSpec, splits: list[Split], memory: int) -> Sample:
    with failures_as(UnreadableInput), TemporaryDirectory(prefix="sshmr-sample-") as folder:
        return sample(spec, splits, folder, memory)


async def _sample_there(fleet: Fleet, host: str, spec: SampleSpec, splits: list[Split]) -> Sample:
    async def take() -> Sample:
        request = Request(sample_on_host, f"sample-{os.urandom(6).hex()}", spec, splits)
        async with fleet.slot(node := fleet.nodes[host]):
            return (await node.session.run(request, slot=True)).result

    try:
        return await fleet.with_retries(fleet.nodes[host], take)
    except (CallFailed, LinkDown) as failure:
        is_input = isinstance(failure, CallFailed) and failure.problem.kind == BadInput.kind
        error = as_error(failure)
        kind = UnreadableInput if is_input else HostError
        place = on_hosts([error.details.pop("host", host)])
        raise kind(error.message + place, **error.details) from None


class _GivenUp(Exception):
    """The maps have too much to send, or one has met something that the job must account for."""


@dataclass
class EarlyMaps:
    """Runs maps for the planner, and keeps their reports for the receipt."""

    fleet: Fleet
    slots: Mapping[str, int]
    files: FileTable
    maps: Mapping[str, list[list[Range]]]
    readings: dict[str, list[Won]] = field(default_factory=dict)  # by table
    fetched_bytes: int = 0
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _running: asyncio.Task[object] | None = None
    _is_stopped: bool = False

    def run(
        self, query: Query, small: dict[str, bytes], most: int, is_sample: bool
    ) -> list[Piece] | None:
        """A `MapRunner`, for the planner's thread."""
        work = self._run(query, small, most, is_sample)
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def stop(self) -> None:
        self._is_stopped = True
        if self._running:
            self._running.cancel()

    async def _run(
        self, query: Query, small: dict[str, bytes], most: int, is_sample: bool
    ) -> list[Piece] | None:
        maps = [(table, ranges) for table in query["tables"] for ranges in self.maps[table]]
        rows: dict[str, int] = defaultdict(int)

        async def export(turn: int, ranges: list[Range]) -> tuple[list[Piece], Won]:
            hosts = self.files[ranges[0].file].hosts or list(self.slots)
            node, name = self.fleet.nodes[hosts[turn % len(hosts)]], f"early-{os.urandom(6).hex()}"
            async with self.fleet.slot(node):
                await send_job_files(node, small)
                if is_sample:
                    ranges = plan_sample(self.files, ranges, SAMPLED_POINTS, SAMPLED_BYTES)
                splits = await stage_input(self.fleet, node, name, self.files, ranges)
                request = Request(export_pieces, name, query, splits, MOST_BYTES)
                pieces, report = (await node.session.run(request, slot=True)).result
            for shuffle, records, content in pieces or ():
                rows[shuffle] += 0 if is_sample else records
                self.fetched_bytes += len(content)
            is_large = self.fetched_bytes - before > MOST_BYTES or max([0, *rows.values()]) > most
            if pieces is None or is_large or report["read_notes"]["bad_records"]:
                raise _GivenUp
            return pieces, Won("", "", node.name, Tally(), Tally(), report)

        if self._is_stopped:
            raise asyncio.CancelledError
        before, self._running = self.fetched_bytes, asyncio.current_task()
        try:
            done = await all_of(export(n, ranges) for n, (_, ranges) in enumerate(maps))
        except (_GivenUp, CallFailed, LinkDown):
            return None
        for table in () if is_sample else query["tables"]:
            reading = [won for (name, _), (_, won) in zip(maps, done, strict=True) if name == table]
            if table not in self.readings or not any("stopped_early" in w.report for w in reading):
                self.readings[table] = reading
        return [piece for pieces, _ in done for piece in pieces]
