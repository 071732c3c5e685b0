"""Runs maps on the hosts while a query is planned, and keeps their reports for the receipt."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence

from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.planning.splits import send_job_files, stage_input
from sshmr.job.plan import PlannedFile, Range, plan_sample
from sshmr.query.fetching import MOST_BYTES, Piece
from sshmr.scheduler.messages import Tally, Won
from sshmr.transport.link import LinkDown
from sshmr.transport.session import CallFailed
from sshmr.worker.runtime.calls import Request
from sshmr.worker.sql.model import Query
from sshmr.worker.sql.program import export_pieces

SAMPLED_POINTS, SAMPLED_BYTES = 16, 16 << 10  # in each map's input, and at each point


class _GivenUp(Exception):
    """The maps have too much to send, or one has met something that the job must account for."""


class EarlyMaps:
    def __init__(
        self,
        fleet: Fleet,
        slots: Mapping[str, int],
        files: Sequence[PlannedFile],
        maps: Mapping[str, list[list[Range]]],
    ) -> None:
        self.readings: dict[str, list[Won]] = {}  # by table
        self.fetched_bytes = 0
        self._fleet, self._hosts, self._files, self._maps = fleet, list(slots), files, maps
        self._slots = {host: asyncio.Semaphore(count) for host, count in slots.items()}
        self._loop, self._is_stopped = asyncio.get_running_loop(), False
        self._running: set[asyncio.Task[tuple[list[Piece], Won]]] = set()

    def run(
        self, query: Query, small: dict[str, bytes], most: int, is_sample: bool
    ) -> list[Piece] | None:
        """A `MapRunner`, for the planner's thread."""
        work = self._run(query, small, most, is_sample)
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def stop(self) -> None:
        self._is_stopped = True
        for task in self._running:
            task.cancel()

    async def _run(
        self, query: Query, small: dict[str, bytes], most: int, is_sample: bool
    ) -> list[Piece] | None:
        maps = [(table, ranges) for table in query["tables"] for ranges in self._maps[table]]
        rows: dict[str, int] = defaultdict(int)

        async def export(turn: int, ranges: list[Range]) -> tuple[list[Piece], Won]:
            hosts = self._files[ranges[0].file].hosts or self._hosts
            node, name = self._fleet.nodes[hosts[turn % len(hosts)]], f"early-{os.urandom(6).hex()}"
            async with self._slots[node.name]:
                await send_job_files(node, small)
                if is_sample:
                    ranges = plan_sample(self._files, ranges, SAMPLED_POINTS, SAMPLED_BYTES)
                splits = await stage_input(self._fleet, node, name, self._files, ranges)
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
        before = self.fetched_bytes
        tasks = [asyncio.ensure_future(export(n, ranges)) for n, (_, ranges) in enumerate(maps)]
        self._running = set(tasks)
        try:
            done = await asyncio.gather(*tasks)
        except (_GivenUp, CallFailed, LinkDown):
            return None
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for table in () if is_sample else query["tables"]:
            reading = [won for (name, _), (_, won) in zip(maps, done, strict=True) if name == table]
            if table not in self.readings or not any("stopped_early" in w.report for w in reading):
                self.readings[table] = reading
        return [piece for pieces, _ in done for piece in pieces]
