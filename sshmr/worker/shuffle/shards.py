"""The pieces that have arrived for this host's partitions, with one table per partition."""

from __future__ import annotations

import os
from collections import defaultdict
from contextlib import suppress
from typing import Iterable, Sequence, TypedDict

from sshmr.worker.errors import Damaged
from sshmr.worker.runtime.workspace import Workspace, make_folders
from sshmr.worker.shuffle.outputs import Piece, seal, tally, unseal
from sshmr.worker.shuffle.runs import Run


class Acknowledgement(TypedDict):
    """A receiver's word that it has checked and stored some pieces."""

    records: dict[int, int]  # by partition
    size: int


class ShardStore:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self._folder = make_folders(workspace.path("shards"), name)

    def path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def register(self, pieces: Iterable[Piece]) -> Acknowledgement:
        """Enters checked pieces in their partitions' tables."""
        by_partition: dict[int, list[Piece]] = defaultdict(list)
        for piece in pieces:
            by_partition[piece.partition].append(piece)
        receipt: Acknowledgement = {"records": {}, "size": 0}
        for partition, group in by_partition.items():
            # One write, behind a line end, so that a torn entry cannot spoil the next one.
            with open(self.path(f"{partition}.table"), "ab") as table:
                table.write(b"\n" + seal({"pieces": [(p.task, p.version, p.runs) for p in group]}))
            runs = [run for piece in group for run in piece.runs]
            receipt["records"][partition] = sum(run.records for run in runs)
            receipt["size"] += sum(run.size for run in runs)
        return receipt

    def _pieces(self, partition: int) -> dict[tuple[str, str], list[Run]]:
        """Returns the runs of each piece in the table, by its task and version."""
        pieces = {}
        with suppress(FileNotFoundError), open(self.path(f"{partition}.table"), "rb") as table:
            for entry in filter(None, map(unseal, table)):
                # Earlier releases also entered merged copies of pieces, which can be passed over.
                for task, version, runs in entry.get("pieces", ()):
                    pieces[task, version] = [Run(*run) for run in runs]
        return pieces

    def runs_to_reduce(
        self, partitions: Iterable[int], wanted: Sequence[Sequence[str]]
    ) -> tuple[list[Run], tuple[int, int, str]]:
        """Returns the runs of exactly the wanted pieces (invariant 6), and their tally."""
        names = {(task, version) for task, version in wanted}
        consumed: list[tuple[int, list[Run]]] = []
        for partition in partitions:
            pieces = self._pieces(partition)
            if missing := names - pieces.keys():
                raise Damaged("a partition lost pieces that had arrived", task=min(missing)[0])
            consumed += ((partition, pieces[name]) for name in sorted(names))
        return [run for _, runs in consumed for run in runs], tally(consumed)
