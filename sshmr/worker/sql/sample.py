"""Looks into a table's files before the query is compiled, to learn their columns and types."""

from __future__ import annotations

import json
import time
from contextlib import closing, suppress
from typing import Any, Callable, Iterator, Sequence, TypedDict

from sshmr.worker.errors import BadInput
from sshmr.worker.inputs import Split, SplitReader, limits
from sshmr.worker.inputs.planned import opened
from sshmr.worker.logs import logfmt
from sshmr.worker.runtime.context import Context
from sshmr.worker.sql import engine, feed, parquet, records
from sshmr.worker.sql.inference import Profile, Profiler, Spelling, new_profile
from sshmr.worker.sql.model import RAW, Reading

LEAST_BYTES = 16 << 10  # of each file
MOST_COLUMNS = 10_000
ZONE_PROBES = range(1_300_000_000, 2_100_000_000, 6 * 24 * 3600)  # from 2011 to 2036


class SampleSpec(TypedDict):
    """What to find out about a table."""

    reading: Reading
    spelling: Spelling
    wanted: list[str] | None  # in lower case, the columns whose types matter; None: all
    budget: int | None  # bytes for all the files; None: every record
    cells: str  # for read_regex: the query that gives the groups' texts from RAW
    tolerant: bool  # a file that cannot be read is left for its map to report


class Sample(TypedDict):
    profile: Profile  # its fields are the columns
    whole: bool  # every record was seen
    uncut: list[int]  # the splits whose files must be read whole, such as a JSON array
    parquet: list[dict[str, str]]  # each split's columns, with their types
    zone: int  # a checksum of the host's offsets from UTC


def sample(
    spec: SampleSpec,
    splits: Sequence[Split],
    folder: str,
    memory: int,
    on_progress: Callable[[], None] = lambda: None,
) -> Sample:
    sampler = _Sampler(spec, folder, memory, on_progress)
    if spec["reading"]["kind"] == "parquet":
        schemas = parquet.describe(splits, folder, memory, spec["tolerant"])
        sampler.result["parquet"] = schemas
        sampler.result["uncut"] = [n for n, one in enumerate(schemas) if parquet.hides_rows(one)]
    else:
        sampler.take_all(splits)
    return sampler.result


def sample_on_host(context: Context, name: str, spec: SampleSpec, splits: list[Split]) -> Sample:
    from sshmr.worker.task.environment import task_folder

    def on_progress() -> None:
        context.steps += 1

    with task_folder(context, name, {}):
        return sample(spec, splits, context.scratch, context.job["memory"], on_progress)


class _Sampler:
    def __init__(
        self, spec: SampleSpec, folder: str, memory: int, on_progress: Callable[[], None]
    ) -> None:
        self._on_progress = on_progress
        self._spec, self._folder, self._memory = spec, folder, memory
        self._reading, self._profiler = spec["reading"], Profiler(spec["spelling"])
        zone = sum(time.localtime(probe).tm_gmtoff * probe for probe in ZONE_PROBES)
        self.result = Sample(profile=new_profile(), whole=True, uncut=[], parquet=[], zone=zone)
        self._fields = self.result["profile"]["fields"]
        self._lines: list[bytes] = []  # for read_regex

    def take_all(self, splits: Sequence[Split]) -> None:
        left = self._spec["budget"]
        for index, split in enumerate(splits):
            # What small files leave over goes to the later ones.
            share = None if left is None else max(LEAST_BYTES, left // (len(splits) - index))
            try:
                taken = self._take(index, split, share)
            except BadInput:
                if not self._spec["tolerant"]:
                    raise
            else:
                left = None if left is None else left - taken
        self._match_lines()

    def _take(self, index: int, split: Split, share: int | None) -> int:
        reader = SplitReader(split, self._reading["format"])
        blocks: Iterator[tuple[list[str], bytes]]
        if self._reading["kind"] == "csv":
            blocks = records.csv_blocks(reader, self._reading)
        else:
            blocks = (([], block) for block in records.text_blocks(reader, self._reading))
        if self._reading["kind"] == "json" and split["file"]["splittable"] and not split["start"]:
            with opened(split["file"]) as file:
                if records.is_json_document(file.at(0, limits.BLOCK_BYTES)):
                    self.result["uncut"].append(index)
        taken = 0
        with closing(blocks):  # type: ignore[type-var]
            for names, block in blocks:
                end = len(block)
                if share is not None and taken + end > share:
                    end = block.find(b"\n", share - taken) + 1
                self._observe(names, block[:end])
                self._on_progress()
                taken += end
                if end < len(block) or (share is not None and taken > share):
                    self.result["whole"] = False
                    break
        return taken

    def _field(self, name: str) -> Profile | None:
        """None for a column whose type does not matter."""
        wanted = self._spec["wanted"]
        if name not in self._fields and len(self._fields) >= MOST_COLUMNS:
            return None
        field = self._fields.setdefault(name, new_profile())
        return field if wanted is None or name.lower() in wanted else None

    def _observe(self, names: list[str], block: bytes) -> None:
        kind = self._reading["kind"]
        if kind == "csv":
            cells = block.decode().replace("\n", "\t").split("\t")[:-1]
            for index, name in enumerate(names):
                if field := self._field(name):
                    self._profiler.texts(field, cells[index :: len(names)])
        elif kind == "json":
            self._observe_json(block)
        elif kind == "logfmt":
            self._observe_logfmt(block)
        else:
            self._lines.append(block)
            if sum(map(len, self._lines)) > 8 * limits.MIB:
                self._match_lines()

    def _observe_json(self, block: bytes) -> None:
        values: list[Any] = []
        for line in block.decode().split("\n"):
            with suppress(ValueError, RecursionError):  # its map reports it
                values.append(json.loads(line))
        profile = self.result["profile"]
        objects = [value for value in values if isinstance(value, dict)]
        self._profiler.objects(profile, objects, self._spec["wanted"], MOST_COLUMNS)
        for kind, count in (("object", len(objects)), ("list", len(values) - len(objects))):
            if count and kind not in profile["kinds"]:
                profile["kinds"].append(kind)

    def _observe_logfmt(self, block: bytes) -> None:
        for key, values in logfmt.values_by_key(block).items():
            if field := self._field(key):
                self._profiler.texts(field, values)

    def _match_lines(self) -> None:
        """Only DuckDB knows what the query's pattern means."""
        if not self._lines:
            return
        longest = max(map(len, self._lines))
        script = f"WITH {RAW} AS ({feed.raw_sql(None, False, longest)}) {self._spec['cells']};"
        blocks = [feed.FIRST_LINE, *map(feed.escape_line_block, self._lines)]
        for row in engine.run(script, self._folder, self._memory + 4 * longest, blocks):
            for name, values in row.items():
                if field := self._field(name):
                    self._profiler.texts(field, values or ())
        self._lines = []
