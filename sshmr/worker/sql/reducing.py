"""A reduce task: its partitions all at once or, where that exceeds the memory, in slices.

DuckDB spills groups, joins and sorts to disk, but not the states of lists and exact quantiles.
"""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Sequence

from sshmr.worker.sql.engine import EngineError
from sshmr.worker.sql.model import SqlStage, Statement
from sshmr.worker.sql.statements import Runner, Written, imported, parquet_files

SLICES = (1, 4, 16, 64)  # of each partition, tried in turn


def reduce(
    runner: Runner, stage: SqlStage, partitions: list[int], pieces: Sequence[Written]
) -> list[Written]:
    statements = [one for one in stage["statements"] if 0 in partitions or not one["single"]]
    spread = [one for one in statements if not one["single"]]
    try:
        try:
            return _run(runner, stage, statements, [pieces], 1)
        except EngineError as error:
            if not (error.is_out_of_memory and spread):
                raise
        single = [one for one in statements if one["single"]]
        written = _run(runner, stage, single, [pieces], 1)
        batches = [[piece for piece in pieces if piece.partition == p] for p in partitions]
        return written + _as_one_part(runner, _in_slices(runner, stage, spread, batches))
    except EngineError as error:
        raise error.as_failure() from None


def _in_slices(
    runner: Runner,
    stage: SqlStage,
    statements: list[Statement],
    batches: Sequence[Sequence[Written]],
) -> list[Written]:
    for slices in SLICES[1 if len(batches) == 1 else 0 : -1]:
        try:
            return _run(runner, stage, statements, batches, slices)
        except EngineError as error:
            if not error.is_out_of_memory:
                raise
    return _run(runner, stage, statements, batches, SLICES[-1])


def _run(
    runner: Runner,
    stage: SqlStage,
    statements: list[Statement],
    batches: Sequence[Sequence[Written]],
    slices: int,
) -> list[Written]:
    script, copied = "", {name for name, how in stage["imports"].items() if how.get("is_copied")}
    for batch in batches:
        files: dict[str | None, list[str]] = defaultdict(list)
        firsts = {piece.shuffle: piece.partition for piece in batch}
        for piece in batch:
            is_copy = piece.shuffle in copied and piece.partition != firsts[piece.shuffle]
            if not is_copy:
                files[piece.shuffle].append(os.path.relpath(piece.path, runner.folder))
        for index in range(slices):
            sources = {}
            for name, how in stage["imports"].items():
                sources[name] = rows = imported(how, files[name])
                if slices > 1 and how["keys"]:
                    sources[name] = (
                        f"FROM ({rows}) WHERE hash({how['keys']}, 1) % {slices} = {index}"
                    )
                elif index and name not in copied:
                    sources[name] = how["empty"]
            script += runner.copies(statements, sources)
    return runner.run(script)[0] if script else []


def _as_one_part(runner: Runner, written: list[Written]) -> list[Written]:
    """Unlike text, Parquet files cannot simply follow each other."""
    if not written or written[0].shuffle or "parquet" not in runner.query["copy_options"]:
        return written
    files = parquet_files([os.path.basename(part.path) for part in written])
    return runner.run(runner.copy(f"FROM {files}", None))[0]
