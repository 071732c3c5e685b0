"""Parquet files, which DuckDB reads for itself, since it needs only some of their columns.

It knows each by a link with a plain name. A split owns the same share of the file's rows as it
has of its bytes.
"""

from __future__ import annotations

import os
from contextlib import suppress
from itertools import groupby
from typing import Callable, Sequence

from sshmr.worker.errors import BadInput, Failure
from sshmr.worker.inputs import Split, SplitReader
from sshmr.worker.inputs.planned import opened
from sshmr.worker.sql import engine
from sshmr.worker.sql.model import TableScan
from sshmr.worker.sql.statements import Runner

_MAGIC = b"PAR1"
_ROW = "TRY_CAST(file_row_number AS BIGINT) + 1 AS _row"


class Links:
    """Notices if a link led DuckDB to another file than the planned one, even for a moment.

    A rename changes a file's ctime, so one that was rotated away and back shows too.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._targets: list[tuple[str, os.stat_result, Split]] = []

    def add(self, number: int, split: Split, copy: str | None = None) -> str:
        """Makes a link, and returns its name as SQL."""
        name, path = f"{number}.parquet", split["download"]["copy"] if "download" in split else copy
        if path is None:
            with opened(split["file"]) as file:
                path, status = file.path, file.status()
                end = max(0, file.size - 4)
                if file.at(0, 4) != _MAGIC or file.at(end, 5) != _MAGIC:
                    raise unreadable(split, "it does not start and end as such a file does")
            self._targets.append((path, status, split))
        if os.path.lexists(link := os.path.join(self._folder, name)):
            os.unlink(link)
        os.symlink(os.path.abspath(path), link)
        return f"'{name}'"

    def check(self) -> None:
        """Another attempt follows a file that was only renamed, and refuses a changed one."""
        for path, before, split in self._targets:
            with suppress(OSError):
                now = os.stat(path)
                if (now.st_ino, now.st_ctime_ns) == (before.st_ino, before.st_ctime_ns):
                    continue
            raise Failure(
                "the file was renamed or changed while it was read",
                input=split["file"]["path"],
                next="run the query again",
            )


def unreadable(split: Split, reason: str) -> BadInput:
    return BadInput(
        f"the file cannot be read as Parquet: {reason}",
        input=split["file"]["path"],
        next="check the pattern and the file, or skip it with --allow-partial",
    )


def describe(
    splits: Sequence[Split], folder: str, memory: int, tolerant: bool
) -> tuple[list[dict[str, str]], int]:
    """Returns each file's columns with their types, and all their rows. An empty file has none."""
    watched = Links(folder)
    try:
        links = {n: watched.add(n, split) for n, split in enumerate(splits) if split["end"]}
        script = "".join(
            f"SELECT {number} AS file, column_name, column_type FROM (DESCRIBE FROM {link});\n"
            for number, link in links.items()
        )
        files = f"parquet_file_metadata([{', '.join(links.values())}])"
        script += f"SELECT sum(num_rows) AS count FROM {files};" if links else "SELECT 0 AS count;"
        try:
            *rows, total = engine.run(script, folder, memory)
        finally:
            watched.check()
    except (engine.EngineError, BadInput) as error:
        if len(splits) > 1:  # find the file at fault
            each = [describe([split], folder, memory, tolerant) for split in splits]
            return [schemas[0] for schemas, _ in each], sum(count for _, count in each)
        if tolerant:
            return [{}], 0
        if isinstance(error, BadInput):
            raise
        raise unreadable(splits[0], error.message) from None
    schemas: list[dict[str, str]] = [{} for _ in splits]
    for row in rows:
        schemas[row["file"]][row["column_name"]] = row["column_type"]
    return schemas, int(total["count"])


class Files:
    """A map task's splits. `setup` prints how many rows each of those given by `rows_of` has."""

    def __init__(
        self,
        readers: Sequence[SplitReader],
        tables: Sequence[str],
        folder: str,
        on_reading: Callable[[int], None],
    ) -> None:
        self._readers, self.links, self.setup = readers, Links(folder), ""
        self._on_reading = on_reading
        self._links: dict[str, dict[int, str]] = {table: {} for table in tables}
        for number, (reader, table) in enumerate(zip(readers, tables), 1):
            on_reading(number - 1)
            if reader.split["file"]["size"]:
                self._links[table][number] = self.links.add(number, reader.split, reader.copy)

    def rows_of(self, name: str, table: TableScan) -> str:
        links, nulls = self._links[name], table["cells"]
        selects = [f"SELECT {', '.join(nulls)}, 0 AS _split, 0::BIGINT AS _row WHERE false"]
        splits = {number: self._readers[number - 1].split for number in links}
        whole = {n for n, one in splits.items() if one["end"] - one["start"] == one["file"]["size"]}
        for is_whole, group in groupby(links, whole.__contains__):
            if is_whole:
                selects.append(self._whole({number: links[number] for number in group}))
            else:
                selects += (self._share(n, links[n], splits[n]) for n in group)
        return " UNION ALL BY NAME ".join(selects)

    def _whole(self, links: dict[int, str]) -> str:
        files = f"[{', '.join(links.values())}]"
        number = "parse_filename({}, true)::INTEGER".format
        counts = f"{number('file_name')} AS split, num_rows AS records"
        self.setup += f"SELECT {counts} FROM parquet_file_metadata({files});\n"
        source = f"read_parquet({files}, union_by_name = true, filename = '_link')"
        return f"SELECT *, {number('_link')} AS _split, {_ROW} FROM {source}"

    def _share(self, number: int, link: str, split: Split) -> str:
        first, end = f"getvariable('start{number}')", f"getvariable('end{number}')"
        for edge, offset in (("start", split["start"]), ("end", split["end"])):
            rows = f"(num_rows::HUGEINT * {offset} // {split['file']['size']})::BIGINT"
            share = f"SELECT {rows} FROM parquet_file_metadata({link})"
            self.setup += f"SET VARIABLE {edge}{number} = ({share});\n"
        self.setup += f"SELECT {number} AS split, {end} - {first} AS records;\n"
        owned = f"file_row_number >= {first} AND file_row_number < {end}"
        return f"SELECT *, {number} AS _split, {_ROW} FROM {link} WHERE {owned}"

    def check_each(self, runner: Runner) -> None:
        """After a failure, looks for a damaged file, since DuckDB's error often names none."""
        for number, link in (item for links in self._links.values() for item in links.items()):
            self._on_reading(number - 1)
            try:
                runner.run(f"SELECT max(hash(_all_columns)) FROM {link} AS _all_columns;")
            except engine.EngineError as error:
                if not error.is_out_of_memory:
                    raise unreadable(self._readers[number - 1].split, error.message) from None

    def locate(self, split: int, row: int) -> tuple[SplitReader, str]:
        return self._readers[split - 1], f"row {row:,}"

    def finish(self, printed: list[engine.Row]) -> bool:
        """Fills in what each split gave. No records are left unread."""
        self.links.check()
        counts = {row["split"]: row["records"] for row in printed if "split" in row}
        for number, reader in enumerate(self._readers, 1):
            reader.bytes_read = reader.split["end"] - reader.split["start"]
            reader.records = counts.get(number, 0)
        return False
