"""The program of a query: list the files, settle the schemas, compile, and cut up the work."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from itertools import chain, groupby
from typing import Any

from msgspec.structs import replace

from sshmr.coordinator.explain import folded
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Node
from sshmr.coordinator.planned import Consumer, PlannedJob
from sshmr.coordinator.planning.search import FileSearch
from sshmr.errors import SshmrError, UsageError
from sshmr.job.plan import (
    COORDINATOR,
    FileTable,
    Plan,
    PlannedFile,
    Range,
    plan_maps,
    plan_repeatable_maps,
    weight,
)
from sshmr.query import cutting, sampling, small_tables
from sshmr.query.compiler import Compiler
from sshmr.query.planner.stages import Partitions
from sshmr.query.results import ResultFormat
from sshmr.query.tables.base import InputTable
from sshmr.scheduler.messages import ShuffleSpec
from sshmr.store.notes import Notes
from sshmr.worker.inputs import InputFile
from sshmr.worker.sql.model import Query
from sshmr.worker.sql.sample import Sample

SAMPLE_BYTES = 1 << 20  # of each table, on each host
SEARCHED_BYTES = 32 << 20  # for each slot, that are sampled before a query is refused


@dataclass
class Input:
    """A table with its files. Ranges count the files from the table's first."""

    table: InputTable
    search: FileSearch
    files: list[PlannedFile] = field(default_factory=list)
    maps: list[list[Range]] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)

    @property
    def weight(self) -> int:
        return sum(map(weight, self.files))

    @property
    def is_sampled_whole(self) -> bool:
        is_pending = self.table.needs_sample and self.maps and not self.samples
        return not is_pending and all(sample["whole"] for sample in self.samples)

    def has_no_host(self, file: PlannedFile) -> bool:
        sources = self.table.sources
        is_own = len(file.hosts) == 1 and bool(sources.input or sources.source)
        return not is_own


class QueryJob(PlannedJob):
    def __init__(
        self, fleet: Fleet, consume: Consumer, compiler: Compiler, earlier: Sequence[Input] = ()
    ) -> None:
        """`earlier` has the inputs of a job whose sample proved too small.

        This one then infers the types from every record. It reads the files that were planned for
        that job, since a new listing would miss any that has been rotated away meanwhile.
        """
        super().__init__(fleet, consume)
        self._compiler, self._is_repeat = compiler, bool(earlier)
        self.earlier_error: SshmrError | None = None  # it stands if no type changes
        self.inputs = [*earlier] or [Input(t, self._search_for(t)) for t in compiler.tables]

    def _search_for(self, table: InputTable) -> FileSearch:
        options: dict[str, Any] = {**table.input_format(), **table.sources._asdict()}
        options["format"] = options.pop("name")
        options = {k: v for k, v in options.items() if hasattr(self.job, k)}  # a listing's share
        return FileSearch(self.fleet, replace(self.job, **options))

    async def list_host(self, node: Node) -> None:
        for one in () if self._is_repeat else self.inputs:
            await one.search.list_host(node)

    async def make_plan(self, nodes: Sequence[Node], absent: Mapping[str, SshmrError]) -> Plan:
        self._slots = {node.name: self.fleet.slots(node) for node in nodes}
        for one in self.inputs:
            if not self._is_repeat:
                await self._look_into(one, await one.search.files(nodes, absent))
            elif lost := {h: absent[h] for file in one.files for h in file.views if h in absent}:
                raise folded(lost)
            # What a command prints cannot be had again, if the sample should prove too small.
            is_asked = one.table.options.sample_size == -1 or one.table.sources.can_be_read_once
            if (self._is_repeat or is_asked) and not one.is_sampled_whole:
                await self._sample_more(one)
        guessed = [one.table.columns for one in self.inputs]
        await self._bind()
        if self.earlier_error and guessed == [one.table.columns for one in self.inputs]:
            raise self.earlier_error
        files = FileTable(chain.from_iterable(one.files for one in self.inputs))
        maps: dict[str, list[list[Range]]] = {}
        starts, first = [], 0
        for one in self.inputs:
            starts.append((first, one.table.name))
            maps[one.table.name] = [[r._replace(file=r.file + first) for r in t] for t in one.maps]
            first += len(one.files)
        query, job_files = await self._compile(files, maps, starts)
        output = ResultFormat(self.job.output_format, is_folder=bool(self.job.output))
        names = [column.name for column in self._compiler.columns]
        searches = [one.search for one in self.inputs]
        if logs := [log for search in searches for log in search.notes.source_logs]:
            self.record.save("notes", Notes(source_logs=logs))
        return Plan(
            self._slots,
            files,
            list(chain.from_iterable(maps.values())),
            [
                ShuffleSpec(stage["partitions"], reducer="opaque", adaptive=True)
                for stage in query["stages"][1:]
            ],
            unmatched={p: hosts for search in searches for p, hosts in search.unmatched.items()},
            omitted=list(dict.fromkeys(o for search in searches for o in search.omitted)),
            older_files=sum(search.older_files for search in searches),
            sticky=self.job.incremental,
            settings=query,
            job_files=job_files,
            heading="" if output.is_folder else output.header(names),
            header_formulas=output.count_formulas(names),
        )

    async def _look_into(self, one: Input, found: Sequence[PlannedFile]) -> None:
        table, uncut = one.table, set()
        one.files, table.bases = list(found), one.search.bases
        if table.needs_sample:
            groups = sampling.by_holder(one.files)
            one.samples = await self._sample(one, groups, SAMPLE_BYTES)
            pairs = zip(groups, one.samples, strict=True)
            uncut = {group[n].file for group, sample in pairs for n in sample["uncut"]}
        for number, file in enumerate(one.files):
            # A range of an uploaded Parquet file would arrive without the footer.
            is_whole = number in uncut or (table.kind == "parquet" and COORDINATOR in file.views)
            cut = table.can_cut(file.first) and not is_whole
            views: dict[str, InputFile] = {
                h: {**v, "splittable": cut} for h, v in file.views.items()
            }
            one.files[number] = PlannedFile(views, table.input_format())
        if self.job.incremental:
            one.maps = plan_repeatable_maps(one.files, whole=False)
        else:
            one.maps = plan_maps(one.files, self._slots, count=cutting.count_maps)

    async def _sample(
        self, one: Input, groups: Sequence[Sequence[Range]], budget: int | None
    ) -> list[Sample]:
        spec = self._compiler.sample_spec(one.table, budget, tolerant=self.job.allow_partial)
        return await sampling.take_samples(self.fleet, spec, one.files, groups)

    async def _sample_more(self, one: Input) -> None:
        """Samples every record, or first the files' starts if they can be read again."""
        if one.samples or self._is_repeat or one.table.sources.can_be_read_once:
            one.samples = await self._sample(one, one.maps, None)
        else:
            one.samples = await self._sample(one, sampling.by_holder(one.files), SAMPLE_BYTES)

    async def _bind(self) -> None:
        def bind() -> None:
            samples = {one.table.name: one.samples for one in self.inputs}
            paths = {one.table.name: [f.first["path"] for f in one.files] for one in self.inputs}
            self._compiler.bind(samples, paths)

        while True:
            refusal = None
            try:
                await asyncio.to_thread(bind)
            except UsageError as error:  # a later key or value may yet make the query right
                refusal = error
            limit = SEARCHED_BYTES * sum(self._slots.values()) if refusal else 0
            lacking = [
                one
                for one in self.inputs
                if not one.is_sampled_whole and (one.table.is_undecided or one.weight <= limit)
            ]
            if not lacking:
                break
            for one in lacking:
                await self._sample_more(one)
        if refusal:
            raise refusal
        for one in self.inputs:
            # Otherwise the maps' SQL would change as the files outgrow the sample.
            one.table.is_certain &= not self.job.incremental

    async def _compile(
        self,
        files: Sequence[PlannedFile],
        maps: Mapping[str, list[list[Range]]],
        starts: list[tuple[int, str]],
    ) -> tuple[Query, dict[str, bytes]]:
        job, now = self.job, datetime.now(timezone.utc)
        weights = {one.table.name: one.weight for one in self.inputs}
        partitions = cutting.partitions_for(sum(weights.values()), self._slots, job.memory)
        if job.incremental:  # or the cache would be lost as the input grows
            count = min(sum(self._slots.values()), cutting.MOST_PARTITIONS_OF_GROUPS)
            partitions = Partitions(count, count)
        output = ResultFormat(job.output_format, is_folder=bool(job.output))

        async def compile_with(small: Sequence[str]) -> Query:
            query = await asyncio.to_thread(self._compiler.compile, partitions, small, output, now)
            return {**query, "table_starts": starts, "hostless": self._hostless()}

        # Each task would draw other random values for its copy.
        small = [] if self._compiler.is_volatile else small_tables.choose(weights, len(self._slots))
        if job.allow_partial:  # a copy could hold rows of a file that the job then goes without
            sent = {one.table.name for one in self.inputs if not any(f.hosts for f in one.files)}
            small = [name for name in small if name in sent]
        query = await compile_with(small)
        if worthwhile := [name for name in small if _is_joined_in_place(query, name)]:
            query = query if worthwhile == small else await compile_with(worthwhile)
            host = next(iter(self._slots))
            readings = (
                small_tables.read(self.fleet, query, n, files, maps[n], host) for n in worthwhile
            )
            job_files: dict[str, bytes] = {}
            for name, pieces in zip(worthwhile, await asyncio.gather(*readings), strict=True):
                if pieces is None:
                    return await compile_with([]), {}
                named = [
                    (f"{hashlib.sha256(piece).hexdigest()[:32]}.parquet", piece) for piece in pieces
                ]
                query["broadcast"][name]["files"] = [file_name for file_name, _ in named]
                job_files.update(named)
            return query, job_files
        return await compile_with([]) if small else query, {}

    def _hostless(self) -> list[tuple[int, int]]:
        flags = (one.has_no_host(file) for one in self.inputs for file in one.files)
        stretches, start = [], 0
        for has_none, run in groupby(flags):
            end = start + sum(1 for _ in run)
            if has_none:
                stretches.append((start, end))
            start = end
        return stretches


def _is_joined_in_place(query: Query, table: str) -> bool:
    """A table that only one task needs may as well come with the shuffle."""
    statements = (statement for stage in query["stages"] for statement in stage["statements"])
    return any(table in one["scans"] and not one["single"] for one in statements)
