"""The pieces that have arrived for this host's partitions, with one table per partition."""

from __future__ import annotations

import os
from collections import defaultdict
from contextlib import suppress
from typing import Iterable, Iterator, Sequence, Tuple, TypedDict

from sshmr.worker.errors import Damaged
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.runtime.workspace import Workspace, make_folders
from sshmr.worker.shuffle.outputs import Piece, seal, tally, unseal
from sshmr.worker.shuffle.runs import Run

PieceName = Tuple[str, str]  # the task and its version
EARLY_MERGE_SHARE = 0.25  # of a slot's memory, since it runs beside the slots' own tasks


class Acknowledgement(TypedDict):
    """A receiver's word that it has checked and stored some pieces. Counts are by partition."""

    records: dict[int, int]
    runs: dict[int, int]
    size: int


class ShardStore:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self._folder = make_folders(workspace.path("shards"), name)

    def path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def register(self, pieces: Iterable[Piece]) -> Acknowledgement:
        by_partition: dict[int, list[Piece]] = defaultdict(list)
        for piece in pieces:
            by_partition[piece.partition].append(piece)
        arrived = {}
        for partition, group in by_partition.items():
            self.append(partition, {"pieces": [(p.task, p.version, p.runs) for p in group]})
            arrived[partition] = [run for piece in group for run in piece.runs]
        return {
            "records": {p: sum(run.records for run in runs) for p, runs in arrived.items()},
            "runs": {p: len(runs) for p, runs in arrived.items()},
            "size": sum(run.size for runs in arrived.values() for run in runs),
        }

    def append(self, partition: int, entry: Json) -> None:
        # One write, behind a line end, so that a torn entry cannot spoil the next one.
        with open(self.path(f"{partition}.table"), "ab") as table:
            table.write(b"\n" + seal(entry))

    def _entries(self, partition: int) -> Iterator[Json]:
        with suppress(FileNotFoundError), open(self.path(f"{partition}.table"), "rb") as table:
            yield from filter(None, map(unseal, table))

    def contents(
        self, partition: int
    ) -> tuple[dict[PieceName, list[Run]], list[tuple[set[PieceName], Run]]]:
        """The pieces, and the runs that were merged early with the pieces that each holds."""
        pieces, merged = {}, []
        for entry in self._entries(partition):
            for task, version, runs in entry.get("pieces", ()):
                pieces[task, version] = [Run(*run) for run in runs]
            if "merged" in entry:
                merged.append(({(t, v) for t, v in entry["merged"]}, Run(*entry["run"])))
        return pieces, merged

    def runs_to_reduce(
        self, partitions: Iterable[int], wanted: Sequence[Sequence[str]]
    ) -> tuple[list[Run], tuple[int, int, str]]:
        """Invariant 6: exactly the pieces listed, whatever else has arrived. Also their tally."""
        runs: list[Run] = []
        consumed: list[tuple[int, list[Run]]] = []
        for partition in partitions:
            pieces, merged = self.contents(partition)
            names = {(task, version) for task, version in wanted}
            if missing := names - pieces.keys():
                raise Damaged("a partition lost pieces that had arrived", task=min(missing)[0])
            consumed += ((partition, pieces[name]) for name in names)
            for covered, run in merged:
                # Invariant 8: a merged run is no use once any of its pieces is superseded.
                if covered <= names:
                    names -= covered
                    runs.append(run)
            runs += (run for name in sorted(names) for run in pieces[name])
        return runs, tally(consumed)


def merge_early(context: Context, shard: str, partition: int, name: str) -> int:
    """Merges the smallest pieces while maps still run, to spare the reduce a second pass.

    Returns how many runs became one.
    """
    from sshmr.worker.shuffle.merging import merge_to_file, widest_merge

    context.report_progress()
    store = ShardStore(context.workspace, shard)
    pieces, merged = store.contents(partition)
    loose = sorted(
        set(pieces).difference(*(covered for covered, _ in merged)),
        key=lambda piece: sum(run.size for run in pieces[piece]),
    )
    budget = context.job["memory"] * EARLY_MERGE_SHARE
    room = widest_merge([run for piece in loose for run in pieces[piece]], budget)
    chosen: list[PieceName] = []
    runs: list[Run] = []
    for piece in loose:
        if len(runs) + len(pieces[piece]) > room:
            break
        chosen.append(piece)
        runs += pieces[piece]
    if len(runs) > 1:
        run = merge_to_file(context, runs, store.path(name))
        store.append(partition, {"merged": chosen, "run": run})
    return len(runs)
