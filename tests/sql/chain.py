"""Runs a compiled query's tasks one after another in this process, with real DuckDB.

It leaves out the scheduler and the transport, so that hundreds of plans can be tried quickly.
"""

import math
import os
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from unittest import mock

from sshmr.query import values
from sshmr.query.binder import Binder
from sshmr.query.compiler import Compiler
from sshmr.query.definitions import Definitions
from sshmr.query.fetching import Fetching
from sshmr.query.planner.relations import Rewrite
from sshmr.query.results import ResultFormat
from sshmr.worker.errors import Failure
from sshmr.worker.inputs import SplitReader, list_files
from sshmr.worker.sql.program import MapTask
from sshmr.worker.sql.sample import sample
from sshmr.worker.sql.statements import Runner, reduce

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
            self._compiler = compiler = Compiler(self._binder, text, skip_bad, Definitions())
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
            self._rows = {name: found["rows"] or 1000 for name, (found,) in samples.items()}
        except BaseException:
            self._binder.__exit__()
            raise
        self.columns = [column.name for column in compiler.columns]
        self.types = [column.type for column in compiler.columns]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._binder.__exit__()

    def compile(self, partitions=3, most=0, rewrites=Rewrite.ALL):
        """The planner takes the tables for large, and fetches what has at `most` so many rows."""
        self._compiler.rewrites, self.readers = rewrites, []
        with tempfile.TemporaryDirectory() as root, in_zone(self._zone):

            def run_maps(query, small, limit, is_sample):
                try:
                    written = self._map(query, small, root, query["tables"])
                except Failure:
                    return None
                rows = Counter()
                for piece in written:
                    rows[piece.shuffle] += 0 if is_sample else piece.records
                pieces = [(p.shuffle, p.records, Path(p.path).read_bytes()) for p in written]
                return pieces if max([0, *rows.values()]) <= limit else None

            fetching = Fetching(run_maps, 1, MEMORY, root)
            fetching.most_rows = lambda beside: most
            self._small, output = fetching.files, ResultFormat("rows", False)
            return self._compiler.compile(self._rows, partitions, output, fetching)[0]

    def rows(self, **plan):
        query, self.readers = self.compile(**plan), []
        for table in self._compiler.tables:
            if table.name not in query["tables"]:
                query["tables"][table.name] = table.compile([])
        with tempfile.TemporaryDirectory() as root, in_zone(self._zone):
            return values.typed_rows(list(values.parse_json(self._run(query, root))), self.types)

    def _runner(self, query, small, root):
        folder = tempfile.mkdtemp(dir=root)
        for name, content in small.items():
            Path(folder, name).write_bytes(content)
        return Runner(query, folder, MEMORY, lambda: None)

    def _map(self, query, small, root, tables):
        written = []
        for name in tables:
            splits, input_format = self._splits[name], query["tables"][name]["reading"]["format"]
            size = math.ceil(len(splits) / self._tasks)
            for own in (splits[start : start + size] for start in range(0, len(splits), size)):
                task = MapTask(self._runner(query, small, root))
                readers = partial(open_readers, own, input_format)
                written += task.run([name] * len(own), readers, ["here"] * len(own))
                self.readers += task.readers
        return written

    def _run(self, query, root):
        written = self._map(query, self._small, root, self._splits)
        for stage in query["stages"][1:]:
            arrived, written = written, []
            assert all(piece.partition < stage["partitions"] for piece in arrived)
            # The first task has two partitions, as where the scheduler coalesces them.
            for partitions in [(0, 1), *zip(range(2, stage["partitions"]))]:
                pieces = [piece for piece in arrived if piece.partition in partitions]
                written += (piece for piece in pieces if piece.shuffle in stage["carried"])
                written += reduce(self._runner(query, self._small, root), stage, partitions, pieces)
        return [Path(part.path).read_bytes() for part in written]


def open_readers(splits, input_format):
    return [SplitReader(split, input_format) for split in splits]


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
