"""The program of a query: list the files, settle the schemas, compile, and cut up the work."""

import asyncio
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

from msgspec.structs import replace

from sshmr.coordinator.explain import folded
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Node
from sshmr.coordinator.planned import Consumer, PlannedJob
from sshmr.coordinator.planning.search import FileSearch
from sshmr.errors import SshmrError, UsageError
from sshmr.job import plan
from sshmr.job.plan import COORDINATOR, FileTable, Plan, PlannedFile, Range
from sshmr.query import sampling
from sshmr.query.compiler import Compiler, Places
from sshmr.query.downloads import Downloads
from sshmr.query.fetching import MOST_BYTES, Fetching, fetched_tables
from sshmr.query.planner.ordering import IN_RANGES
from sshmr.query.planner.relations import in_order
from sshmr.query.results import ResultFormat, is_formula
from sshmr.query.tables.base import InputTable
from sshmr.scheduler.messages import ShuffleSpec
from sshmr.store.history import Notes
from sshmr.worker.sql.model import Query
from sshmr.worker.sql.quoting import as_text
from sshmr.worker.sql.sample import Sample

CELL_BYTES = 8
SAMPLE_BYTES = 1 << 20  # of each table, on each host
SEARCHED_BYTES = 32 << 20  # for each slot, that are sampled before a query is refused
LEAST_TASK_BYTES = 8 << 20
LARGEST_TASK_BYTES = 256 << 20
PARTITION_BYTES = 32 << 20  # of input; filters and partial aggregates leave much less
MOST_CACHED_PARTITIONS = 64  # under --incremental, where a map keeps a piece for each


@dataclass
class Input:
    """A table with its files. Ranges count the files from the table's first."""

    table: InputTable
    search: FileSearch
    files: list[PlannedFile] = field(default_factory=list)
    maps: list[list[Range]] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    pruned: int = 0

    @property
    def rows(self) -> float:
        """About how many it has."""
        if counted := sum(sample["rows"] for sample in self.samples):
            return counted * len(self.files) / (len(self.files) + self.pruned)
        return self.weight / max(4 * CELL_BYTES, CELL_BYTES * len(self.table.columns))

    @property
    def used_bytes(self) -> int:
        """About how many the columns have that the query names."""
        table = self.table
        used = table.usage.names.intersection(name.lower() for name, _ in table.columns)
        if table.kind == "parquet" and used:
            return min(self.weight, int(2 * CELL_BYTES * self.rows * len(used)))
        return self.weight

    @property
    def weight(self) -> int:
        return sum(map(plan.weight, self.files))

    @property
    def is_sampled_whole(self) -> bool:
        is_pending = self.table.needs_sample and self.maps and not self.samples
        return not is_pending and all(sample["whole"] for sample in self.samples)

    def places(self) -> Places:
        hosts = (None if self.has_no_host(file) else next(iter(file.views)) for file in self.files)
        return list(zip((as_text(file.first["path"]) for file in self.files), hosts, strict=True))

    def has_no_host(self, file: PlannedFile) -> bool:
        sources = self.table.sources
        return not (file.hosts and len(file.views) == 1 and (sources.input or sources.source))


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
        for node in fleet.nodes.values():
            # The key of --incremental covers the packages, so even this machine is given them.
            node.gets_packages = node.host.is_local and self.job.incremental

    def _search_for(self, table: InputTable) -> FileSearch:
        options: dict[str, Any] = {"since": None, "until": None, **table.input_format()}
        options |= {"format": options.pop("name"), **table.sources._asdict()}
        options = {k: v for k, v in options.items() if hasattr(self.job, k)}  # a listing's share
        return FileSearch(self.fleet, replace(self.job, **options))

    async def list_host(self, node: Node) -> None:
        for one in () if self._is_repeat else self.inputs:
            await one.search.list_host(node)

    async def make_plan(self, nodes: Sequence[Node], absent: Mapping[str, SshmrError]) -> Plan:
        for one in self.inputs:
            if lost := {h: absent[h] for file in one.files for h in file.views if h in absent}:
                raise folded(lost)
            found = one.files if self._is_repeat else await one.search.files(nodes, absent)
            one.files = [PlannedFile(file.views, one.table.input_format()) for file in found]
        tables = [(one.table.reading_for_any_query, one.files) for one in self.inputs]
        nodes = await (downloads := Downloads(self.fleet)).place(nodes, tables)
        self._slots = {node.name: node.slots for node in nodes}
        for one in self.inputs:
            await self._look_into(one)
            # What a command prints cannot be had again, if the sample should prove too small.
            is_asked = one.table.options.sample_size == -1 or one.table.sources.can_be_read_once
            if (self._is_repeat or is_asked) and not one.is_sampled_whole:
                await self._sample_more(one)
        guessed = [one.table.columns for one in self.inputs]
        await self._bind()
        if self.earlier_error and guessed == [one.table.columns for one in self.inputs]:
            raise self.earlier_error
        pruned = await self._prune()
        files = FileTable(chain.from_iterable(one.files for one in self.inputs))
        maps: dict[str, list[list[Range]]] = {}
        compiler, first = self._compiler, 0
        compiler.table_starts = []
        for one in self.inputs:
            compiler.table_starts.append((first, one.table.name))
            maps[one.table.name] = [[r._replace(file=r.file + first) for r in t] for t in one.maps]
            first += len(one.files)
        hostless = (one.has_no_host(file) for one in self.inputs for file in one.files)
        edges = [n for n, (a, b) in enumerate(pairwise([False, *hostless, False])) if a != b]
        compiler.hostless = list(zip(edges[::2], edges[1::2], strict=True))
        searches = [one.search for one in self.inputs]
        if logs := [log for search in searches for log in search.notes.source_logs]:
            self.record.save("notes", Notes(source_logs=logs))
        job, names = self.job, [column.name for column in compiler.columns]
        output = ResultFormat(job.output_format, bool(job.output), job.keep_remote)
        early = sampling.EarlyMaps(self.fleet, self._slots, files, maps)
        try:
            made = await asyncio.to_thread(self._compile, output, early)
        finally:
            early.stop()
        for one in self.inputs:
            if one.table.needs_zone:
                await one.search.check_one_zone()
        assert made.settings
        is_one_stream = made.has_one_part or not output.is_folder
        made.settings["header"] = "" if is_one_stream else output.header(names)
        return replace(
            made,
            unmatched={p: hosts for search in searches for p, hosts in search.unmatched.items()},
            omitted=list(dict.fromkeys(o for one in searches for o in one.omitted))
            + downloads.omitted,
            downloads=downloads.moved,
            older_files=sum(search.older_files for search in searches),
            pruned_files=pruned,
            sticky=job.incremental,
            heading=output.header(names) if is_one_stream else "",
            header_formulas=sum(map(is_formula, names)) if output.format == "csv" else 0,
        )

    async def _look_into(self, one: Input) -> None:
        """Takes a first sample where the table needs one, and cuts its files into maps."""
        table, uncut = one.table, set()
        table.bases = one.search.bases
        if table.needs_sample and not self._is_repeat:
            await self._sample(one, is_whole=False)
            pairs = zip(sampling.by_holder(one.files), one.samples, strict=True)
            uncut = {group[n].file for group, sample in pairs for n in sample["uncut"]}
        for number, file in enumerate(one.files):
            # A range of an uploaded Parquet file would arrive without the footer.
            is_whole = number in uncut or (table.kind == "parquet" and COORDINATOR in file.views)
            is_whole |= bool(file.download) and table.kind != "parquet"
            cut = table.can_cut(file.first) and not is_whole
            cut &= file.first["splittable"] or not self._is_repeat  # as the first sample found
            for view in file.views.values():
                view["splittable"] = cut
        one.maps = self._cut(one.files)

    def _cut(self, files: Sequence[PlannedFile]) -> list[list[Range]]:
        if self.job.incremental:
            return plan.plan_repeatable_maps(files, whole=False)
        return plan.plan_maps(files, self._slots, count=count_maps)

    async def _sample(self, one: Input, is_whole: bool) -> None:
        """Samples every record, or the files' starts."""
        groups = one.maps if is_whole else sampling.by_holder(one.files)
        budget = None if is_whole else SAMPLE_BYTES
        spec = self._compiler.sample_spec(one.table, budget, tolerant=self.job.allow_partial)
        one.samples = await sampling.take_samples(self.fleet, spec, one.files, groups)

    async def _sample_more(self, one: Input) -> None:
        """Samples every record, or first the files' starts if they can be read again."""
        is_last_chance = self._is_repeat or one.table.sources.can_be_read_once
        await self._sample(one, is_whole=bool(one.samples) or is_last_chance)

    async def _bind(self) -> None:
        paths = {one.table.name: [f.first["path"] for f in one.files] for one in self.inputs}
        while True:
            refusal, samples = None, {one.table.name: one.samples for one in self.inputs}
            try:
                await asyncio.to_thread(self._compiler.bind, samples, paths)
            except UsageError as error:  # a later key or value may yet make the query right
                refusal = error
            limit = SEARCHED_BYTES * sum(self._slots.values()) if refusal else 0
            partial = (one for one in self.inputs if not one.is_sampled_whole)
            lacking = [one for one in partial if one.table.is_undecided or one.weight <= limit]
            if not lacking:
                break
            for one in lacking:
                await self._sample_more(one)
        if refusal:
            raise refusal
        for one in self.inputs:
            # Otherwise the maps' SQL would change as the files outgrow the sample.
            one.table.is_certain &= not self.job.incremental

    async def _prune(self) -> int:
        """Drops the files whose paths fail the conditions, and returns how many."""
        places = {one.table.name: one.places() for one in self.inputs if one.table.per_file}
        needed = await asyncio.to_thread(self._compiler.needed_files, places) if places else {}
        for one in self.inputs:
            if one.table.name in needed:
                # One stays in any case, so that even an empty result has a part.
                kept = [one.files[number] for number in sorted(needed[one.table.name]) or [0]]
                one.pruned += len(one.files) - len(kept)
                one.files, one.maps = kept, self._cut(kept)
        return sum(one.pruned for one in self.inputs)

    def _compile(self, output: ResultFormat, early: sampling.EarlyMaps) -> Plan:
        job, slots, compiler = self.job, self._slots, self._compiler
        files, maps = early.files, early.maps
        is_local = len(slots) == 1 and all(file.hosts for file in files)
        may_be_whole = is_local and not (self._is_repeat or job.incremental or job.allow_partial)
        if query := may_be_whole and compiler.compile_whole(output):
            query["threads"] = cpus = sum(slots.values())
            ranges = [Range(number, 0, file.first["size"]) for number, file in enumerate(files)]
            return Plan(slots, files, [ranges], [], settings=self._complete(query, maps), cpus=cpus)
        partitions = partitions_for(sum(one.used_bytes for one in self.inputs), slots, job.memory)
        fetching = Fetching(early.run, len(slots), job.memory, self.record.folder)
        if job.incremental:  # or the cache would be lost as the input grows, or be passed over
            partitions = min(sum(slots.values()), MOST_CACHED_PARTITIONS)
            fetching.barred = {one.table.name for one in self.inputs if one.weight > MOST_BYTES}
        rows = {one.table.name: one.rows for one in self.inputs}
        while True:
            query, root = compiler.compile(rows, partitions, output, fetching)
            # A copy could hold rows of a file that the job then goes without.
            if not (job.allow_partial and (both := fetched_tables(root) & {*query["tables"]})):
                break
            fetching.barred |= both
        read = {name: won for name, won in early.readings.items() if name not in query["tables"]}
        mapped = [name for name in maps if name not in read]
        counts = [stage["partitions"] for stage in query["stages"][1:]]
        return Plan(
            slots,
            files,
            [ranges for name in mapped for ranges in maps[name]],
            [ShuffleSpec(count, reducer="opaque", adaptive=True) for count in counts],
            settings=self._complete(query, mapped),
            job_files=fetching.files_for(query),
            read_early=list(chain.from_iterable(read.values())),
            fetched_bytes=early.fetched_bytes,
            has_one_part=output.is_folder and any(one.note == IN_RANGES for one in in_order(root)),
        )

    def _complete(self, query: Query, mapped: Container[str]) -> Query:
        """Adds those `mapped` tables that only the receipt needs."""
        for table in self._compiler.tables:
            if table.name in mapped and table.name not in query["tables"]:
                query["tables"][table.name] = table.compile([])
        return query


def count_maps(total: int, slots: int) -> int:
    """Returns how many fill the slots evenly. They are large, as DuckDB is slow to start."""
    waves = math.ceil(total / slots / LARGEST_TASK_BYTES)
    return max(1, min(slots * waves, total // LEAST_TASK_BYTES))


def partitions_for(total: int, slots: Mapping[str, int], memory: int) -> int:
    """Returns how many the shuffles get: one, where more would cost more than they save."""
    busy = min(total // min(PARTITION_BYTES, memory // 8), sum(slots.values()))
    # Rows that may not fit in memory need a shuffle by key, by which a reduce can slice them.
    least = 2 if total > memory // 32 else 1
    return min(max(busy, least, total // memory), plan.MAX_DEFAULT_PARTITIONS)
