"""Runs a compiled query's tasks one after another in this process, with real DuckDB.

It leaves out the scheduler and the transport, so that hundreds of plans can be tried quickly.
"""

import glob
import math
import os
import shutil
import tempfile
import time
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from unittest import mock

from sshmr.query import values
from sshmr.query.binder import Binder
from sshmr.query.compiler import Compiler
from sshmr.query.planner.relations import Rewrite
from sshmr.query.planner.stages import Partitions
from sshmr.query.results import ResultFormat
from sshmr.query.small_tables import query_to_export
from sshmr.worker.inputs import SplitReader, list_files
from sshmr.worker.sql.mapping import MapTask
from sshmr.worker.sql.reducing import reduce
from sshmr.worker.sql.sample import sample
from sshmr.worker.sql.statements import Runner

MEMORY = 256 << 20


@contextmanager
def in_zone(zone):
    with mock.patch.dict(os.environ, {"TZ": zone} if zone else {}):
        yield
    time.tzset()


class Chain:
    def __init__(
        self, text, folder, *, skip_bad=False, budget=None, cuts=1, tasks=2, host_zone=None
    ):
        """`cuts`: splits of each file that can be cut. `tasks`: maps for each table."""
        self._folder, self._tasks, self._zone = Path(folder), tasks, host_zone
        self.readers = []
        self._binder = Binder()
        try:
            self._compiler = compiler = Compiler(self._binder, text, skip_bad)
            self._splits, samples, paths = {}, {}, {}
            for table in compiler.tables:
                listing = list_files(table.sources.input, str(folder), table.input_format())
                files = listing["files"]
                paths[table.name] = [file["path"] for file in files]
                wholes = [{"file": file, "start": 0, "end": file["size"]} for file in files]
                spec = compiler.sample_spec(table, budget, False)
                with tempfile.TemporaryDirectory() as scratch, in_zone(host_zone):
                    found = sample(spec, wholes, scratch, MEMORY)
                samples[table.name], uncut = [found], found["uncut"]
                self._splits[table.name] = [
                    {
                        "file": file,
                        "start": file["size"] * n // count,
                        "end": file["size"] * (n + 1) // count,
                    }
                    for index, file in enumerate(files)
                    for count in [cuts if table.can_cut(file) and index not in uncut else 1]
                    for n in range(count)
                ]
            compiler.bind(samples, paths)
        except BaseException:
            self._binder.__exit__()
            raise
        self.columns = [column.name for column in compiler.columns]
        self.types = [column.type for column in compiler.columns]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._binder.__exit__()

    def compile(self, partitions=3, small=(), rewrites=Rewrite.ALL):
        output, now = ResultFormat("rows", False), datetime.now(timezone.utc)
        return self._compiler.compile(
            Partitions(partitions, partitions), small, output, now, rewrites
        )

    def rows(self, partitions=3, small=(), rewrites=Rewrite.ALL):
        query = self.compile(partitions, small, rewrites)
        with tempfile.TemporaryDirectory() as root, in_zone(self._zone):
            return values.typed_rows(list(values.parse_json(self._run(query, root))), self.types)

    def _run(self, query, root):
        def runner(query):
            folder = tempfile.mkdtemp(dir=root)
            for path in glob.glob(f"{root}/*.parquet"):
                shutil.copy(path, folder)
            return Runner(query, folder, MEMORY, lambda: None)

        def map_over(query, name, splits):
            task, input_format = MapTask(runner(query)), query["tables"][name]["reading"]["format"]
            readers = lambda: [SplitReader(split, input_format) for split in splits]  # noqa: E731
            written = task.run(name, readers, ["here"] * len(splits))
            self.readers += task.readers
            return written

        for name in query["broadcast"]:
            (piece,) = map_over(query_to_export(query, name), name, self._splits[name])
            shutil.copy(piece.path, f"{root}/{name}.parquet")
            query["broadcast"][name]["files"] = [f"{name}.parquet"]
        self.readers, written = [], []
        for name, splits in self._splits.items():
            size = math.ceil(len(splits) / self._tasks)
            for start in range(0, len(splits), size):
                written += map_over(query, name, splits[start : start + size])
        for stage in query["stages"][1:]:
            arrived, written = written, []
            assert all(piece.partition < stage["partitions"] for piece in arrived)
            # The first task has two partitions, as where the scheduler coalesces them.
            for partitions in [(0, 1), *zip(range(2, stage["partitions"]))]:
                pieces = [piece for piece in arrived if piece.partition in partitions]
                written += (piece for piece in pieces if piece.shuffle in stage["carried"])
                written += reduce(runner(query), stage, partitions, pieces)
        return [Path(part.path).read_bytes() for part in written]


def same_value(one, other):
    if isinstance(one, float) and isinstance(other, float):
        both_nan = math.isnan(one) and math.isnan(other)
        return both_nan or math.isclose(one, other, rel_tol=1e-9, abs_tol=1e-9)
    if isinstance(one, list | tuple) and type(one) is type(other):
        return len(one) == len(other) and all(map(same_value, one, other))
    return type(one) is type(other) and one == other


def assert_same_rows(rows, expected, ordered, context=""):
    def key(value):
        if isinstance(value, list | tuple):
            return [key(item) for item in value]
        if isinstance(value, datetime) and value.tzinfo:
            value = value.astimezone(timezone.utc)
        return f"{value + 0.0:.6g}" if isinstance(value, float) else repr(value)

    if not ordered:
        rows, expected = (sorted(some, key=lambda row: str(key(row))) for some in (rows, expected))
    for row, wanted in zip(rows, expected, strict=False):
        assert same_value(row, wanted), f"{row} is not {wanted}\n{context}"
    assert len(rows) == len(expected), context
