"""Looks into a table's files before the query is compiled, to learn their columns and types."""

from __future__ import annotations

import json
from contextlib import closing, suppress
from itertools import chain
from typing import Any, Iterable, Iterator, Sequence, TypedDict

from sshmr.worker.errors import BadInput
from sshmr.worker.host.storage import Stepping
from sshmr.worker.inputs import Split, limits
from sshmr.worker.logs.zone import Zone, local_zone
from sshmr.worker.runtime.context import Context
from sshmr.worker.sql import engine, parquet, records
from sshmr.worker.sql.download import clock_of, open_reader
from sshmr.worker.sql.inference import Profile, Spelling, add_json, add_texts, by_key, merged
from sshmr.worker.sql.model import RAW, Reading
from sshmr.worker.task.environment import task_folder

LEAST_BYTES = 16 << 10  # of each file
MOST_COLUMNS = 10_000


class SampleSpec(TypedDict):
    """What to find out about a table."""

    reading: Reading
    spelling: Spelling
    wanted: list[str] | None  # in lower case, the columns whose types matter; None: all
    budget: int | None  # bytes for all the files; None: every record
    cells: str  # for logs: the query over RAW that gives each column's `name` and `texts`
    tolerant: bool  # a file that cannot be read is left for its map to report


class Sample(TypedDict):
    """What one host found out."""

    columns: dict[str, Profile]
    whole: bool  # every record was seen
    uncut: list[int]  # the splits whose files must be read whole, such as a JSON array
    parquet: list[dict[str, str]]  # each split's columns, with their types
    rows: int  # of all Parquet files
    zone: Zone


def sample(
    spec: SampleSpec, splits: Sequence[Split], folder: str, memory: int, stepping: Stepping = iter
) -> Sample:
    """Reads the splits, or their starts."""
    zone = clock["zone"] if (clock := clock_of(splits)) else local_zone()
    found = Sample(columns={}, whole=True, uncut=[], parquet=[], rows=0, zone=zone)
    kind, wanted, profiles = spec["reading"]["kind"], spec["wanted"], found["columns"]
    blocks = iter(stepping(_sampled_blocks(spec, splits, found)))
    columns: Iterable[tuple[str, Sequence[Any]]] = ()
    if kind == "parquet":
        found["parquet"], found["rows"] = parquet.describe(splits, folder, memory, spec["tolerant"])
        # A column may take the name by which DuckDB numbers a file's rows.
        schemas = enumerate(found["parquet"])
        found["uncut"] = [n for n, one in schemas if "file_row_number" in map(str.lower, one)]
    elif kind == "csv":
        columns = chain.from_iterable(_csv_columns(names, block) for names, block in blocks)
    elif kind == "json":
        columns = chain.from_iterable(_json_columns(block) for _, block in blocks)
    else:
        columns = _log_columns(spec["cells"], (block for _, block in blocks), folder, memory)
    add = add_json if kind == "json" else add_texts
    for name, values in columns:
        if name in profiles or len(profiles) < MOST_COLUMNS:
            profile = profiles.setdefault(name, merged())
            if wanted is None or name.lower() in wanted:
                add(profile, values, spec["spelling"])
    return found


def sample_on_host(context: Context, name: str, spec: SampleSpec, splits: list[Split]) -> Sample:
    """Runs `sample` in a task folder of that name."""
    context.keeps_slot = True
    with task_folder(context, name):
        return sample(spec, splits, context.scratch, context.job["memory"], context.stepping)


def _sampled_blocks(
    spec: SampleSpec, splits: Sequence[Split], found: Sample
) -> Iterator[tuple[list[str], bytes]]:
    """Yields each split's share of the budget, and notes in `found` what that leaves out."""
    left, reading = spec["budget"], spec["reading"]
    for index, split in enumerate(splits):
        # What small files leave over goes to the later ones.
        share = None if left is None else max(LEAST_BYTES, left // (len(splits) - index))
        taken, blocks = 0, records.blocks(open_reader(split, reading["format"]), reading)
        with suppress(*([BadInput] if spec["tolerant"] else [])), closing(blocks):
            if reading["kind"] == "json" and records.starts_json_document(split):
                found["uncut"].append(index)
            for names, block in blocks:
                if share is not None and taken + len(block) > share:
                    block = block[: block.find(b"\n", share - taken) + 1]
                yield names, block
                taken += len(block)
                if share is not None and taken > share:
                    found["whole"] = False
                    break
        left = None if left is None else left - taken


def _csv_columns(names: Sequence[str], block: bytes) -> Iterator[tuple[str, list[str]]]:
    cells = block.decode().replace("\n", "\t").split("\t")[:-1]
    return ((name, cells[index :: len(names)]) for index, name in enumerate(names))


def _json_columns(block: bytes) -> Iterable[tuple[str, list[object]]]:
    """Returns each key's values. A line that is no object is left for its map to report."""
    pairs: list[tuple[str, object]] = []
    for line in block.decode().split("\n"):
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(line), dict):
                pairs += value.items()
    return by_key(pairs).items()


def _log_columns(
    query: str, blocks: Iterator[bytes], folder: str, memory: int
) -> Iterator[tuple[str, list[str]]]:
    """Has DuckDB take the lines apart as the maps will, some MiB at a time."""
    for first in blocks:
        batch = [first]
        while sum(map(len, batch)) < 8 * limits.MIB and (block := next(blocks, None)):
            batch.append(block)
        longest = max(map(len, batch))
        script = f"WITH {RAW} AS ({records.raw_sql(None, False, longest)}) {query};"
        stdin = [records.FIRST_LINE, *map(records.escape_line_block, batch)]
        for row in engine.run(script, folder, memory + 4 * longest, stdin):
            yield row["name"], row["texts"] or []
