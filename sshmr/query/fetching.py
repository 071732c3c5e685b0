"""Computes small relations while a query is planned, so that the plan rests on real sizes.

The relation is compiled as a query of its own. The hosts run its maps, whose output comes here
and is finished by this machine's DuckDB. The result is a Parquet file in the job's plan, so a
resume uses the very same rows. Whatever goes wrong, the relation is simply left to the job, which
has retries and says why it fails.
"""

import hashlib
import math
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sshmr.query.planner.relations import Fetched, Place, Relation, Scan, Shuffled, Size, in_order
from sshmr.wording import counted
from sshmr.worker.errors import Failure
from sshmr.worker.sql import engine
from sshmr.worker.sql.model import Query
from sshmr.worker.sql.statements import Runner, Written, parquet_files, reduce

MOST_BYTES = 16 << 20  # of what the maps send, and of the result
FEW_ROWS = 20_000  # whose copies cost nothing
ROW_BYTES = 512  # of --memory for each row of a copy, which leaves room for several hash tables

Piece = tuple[str, int, bytes]  # its shuffle, its records, and a Parquet file
# Runs the query's maps, on all the input or on a sample, until they have sent too many rows.
MapRunner = Callable[[Query, dict[str, bytes], int, bool], "list[Piece] | None"]


class _Result(NamedTuple):
    rows: int
    file: str
    distinct: list[int]  # about how many values each column has


class Fetching:
    def __init__(self, run_maps: MapRunner, hosts: int, memory: int, folder: Path) -> None:
        self.files: dict[str, bytes] = {}
        self._results: dict[object, _Result | None] = {}
        self.barred: set[str] = set()  # tables that only the job may read
        self._run_maps, self._hosts, self._memory, self._folder = run_maps, hosts, memory, folder

    def files_for(self, query: Query) -> dict[str, bytes]:
        return {n: self.files[n] for small in query["broadcast"].values() for n in small["files"]}

    def most_rows(self, beside: float) -> int:
        return int(min(self._memory / ROW_BYTES, max(FEW_ROWS, beside / self._hosts)))

    def fetch(
        self, root: Relation, query: Query, name: str, most: int, is_sample: bool
    ) -> Fetched | None:
        relations = in_order(root)
        shipped = [r.source for r in relations if isinstance(r, Shuffled)]
        sizes = [source.size for source in shipped if source.place is Place.MAPS]
        is_direct = isinstance(root, Shuffled) and root.source.place is Place.MAPS
        limit = most if is_direct else max(most, self.most_rows(math.inf))
        is_hopeless = any(size.rows > limit and not size.is_guess for size in sizes)
        if (is_hopeless and not is_sample) or query["tables"].keys() & self.barred:
            return None
        key = _without_names(query, relations), is_sample
        for stage, count in ((0, limit), (-1, most)):
            for statement in query["stages"][stage]["statements"]:
                statement["query"] += f" LIMIT {count + 1}"
        if key not in self._results:
            found = None
            if (
                pieces := self._run_maps(query, self.files_for(query), limit, is_sample)
            ) is not None:
                with suppress(Failure), tempfile.TemporaryDirectory(dir=self._folder) as folder:
                    found = self._finish(query, pieces, folder)
            self._results[key] = found if found and (is_sample or found.rows <= most) else None
        if not (result := self._results[key]):
            return None
        rows, file, distinct = result
        tables = {r.name for r in relations if isinstance(r, Scan)} | fetched_tables(root)
        origin = "a sample of " * is_sample + ", ".join(sorted(tables))
        note = f"{counted(rows, 'row')} from {origin}"
        size = Size(rows, max(rows, root.size.unfiltered))
        counts = dict(zip(root.names, distinct, strict=True))
        sources = frozenset(() if is_sample else tables)
        return Fetched(name, root.columns, Place.ANYWHERE, size, file, counts, sources, note=note)

    def _finish(self, query: Query, pieces: list[Piece], folder: str) -> _Result | None:
        """Runs the stages after the maps."""
        for name, content in self.files_for(query).items():
            Path(folder, name).write_bytes(content)
        arrived = []
        for number, (shuffle, records, content) in enumerate(pieces):
            (path := Path(folder, f"in{number}.parquet")).write_bytes(content)
            arrived.append(Written(shuffle, 0, str(path), records))
        runner = Runner(query, folder, self._memory, lambda: None)
        for stage in query["stages"][1:]:
            arrived += reduce(runner, stage, [0], arrived)
        if (path := Path(arrived[-1].path)).stat().st_size > MOST_BYTES:
            return None
        content = path.read_bytes()
        self.files[file := f"{hashlib.sha256(content).hexdigest()[:32]}.parquet"] = content
        counts = f"SELECT approx_count_distinct(COLUMNS(*)) FROM {parquet_files([path.name])};"
        distinct = engine.run(counts, folder, self._memory)[0].values()
        return _Result(arrived[-1].records, file, list(map(int, distinct)))


def fetched_tables(root: Relation) -> set[str]:
    """Returns the tables on which the small tables of a plan depend."""
    return {name for one in in_order(root) if isinstance(one, Fetched) for name in one.tables}


def _without_names(query: Query, relations: list[Relation]) -> str:
    """Returns a text that is equal for queries which differ only in what they call their steps."""
    numbers = {r.name: f"#{n}" for n, r in enumerate(relations) if not isinstance(r, Scan)}
    statements = [one for stage in query["stages"] for one in stage["statements"]]
    text = " ".join(sql for one in statements for _, sql in [*one["steps"], ("", one["query"])])
    text = re.sub(r"""'[^']*'|"[^"]*"|\w+""", lambda word: numbers.get(word[0], word[0]), text)
    return text + str([small["files"] for small in query["broadcast"].values()])
