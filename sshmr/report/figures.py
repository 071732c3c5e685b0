"""A job's totals, in the manifest's own shape. An unfinished job's come from its journal."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sshmr.coordinator.output.manifest import counters_of, key_figures, winners_of
from sshmr.inventory import fold_hosts
from sshmr.job.plan import Plan
from sshmr.report.activity import Activity
from sshmr.scheduler.ledger import Exchange, Ledger
from sshmr.store.manifest import (
    Amount,
    Manifest,
    ShuffleTotals,
)

MATRIX_SIDE = 40
PARTITION_BARS = 256


def figures_so_far(plan: Plan | None, ledger: Ledger | None) -> Manifest:
    if not (plan and ledger):
        return {"hosts": [], "files": 0, "inputs": [], "shuffles": [], "counters": {}}
    inputs = [
        Amount(
            host=fold_hosts(f.hosts),
            path=f.first["path"],
            bytes=0,
            records=0,
            planned=f.first["size"],
        )
        for f in plan.files
    ]
    for won in winners_of(ledger.maps):
        for number, size, records in won.report["read"]:
            inputs[number]["bytes"] += size
            inputs[number]["records"] += records
    return {
        "hosts": [{"name": name, "slots": slots} for name, slots in plan.slots.items()],
        "files": len(plan.files),
        "inputs": inputs,
        "shuffles": list(map(_shuffle_so_far, ledger.exchanges[: len(plan.shuffles)])),
        "counters": counters_of(ledger),
        "unmatched": plan.unmatched,
    }


def _shuffle_so_far(exchange: Exchange) -> ShuffleTotals:
    senders = winners_of(exchange.producers.values())
    return {
        "sent": {"records": exchange.records, "bytes": sum(won.produced.size for won in senders)},
        "partitions": [task.records for task in exchange.consumers],
        **key_figures(senders),
    }


class Cell(NamedTuple):
    bytes: int
    shade: float  # from 0 to 1
    route: str  # which carried most of it


class Matrix:
    """Bytes from host to host. Where hosts are many, neighbours share a row and a column."""

    def __init__(self, activity: Activity, hosts: Sequence[str]) -> None:
        step = max(1, math.ceil(len(hosts) / MATRIX_SIDE))
        self.names = [fold_hosts(hosts[at : at + step]) for at in range(0, len(hosts), step)]
        place = {host: index // step for index, host in enumerate(hosts)}
        moved: list[list[Counter[str]]] = [[Counter() for _ in self.names] for _ in self.names]
        self.routes: Counter[str] = Counter()
        self.obstacles: dict[str, tuple[set[str], set[str]]] = {}
        for span in activity.spans:
            if span.kind == "copy" and span.outcome == "done":
                moved[place[span.source]][place[span.host]][span.route] += span.bytes
                self.routes[span.route] += span.bytes
                if span.note:
                    sources, targets = self.obstacles.setdefault(span.note, (set(), set()))
                    sources.add(span.source)
                    targets.add(span.host)
        self.largest = max((cell.total() for row in moved for cell in row), default=0)
        self.rows = [[self._cell(cell) for cell in row] for row in moved]

    def _cell(self, routes: Counter[str]) -> Cell:
        route = routes.most_common(1)[0][0] if routes else ""
        return Cell(routes.total(), round(routes.total() / max(1, self.largest), 2), route)


def partition_bars(records: Sequence[int]) -> Iterable[tuple[int, int]]:
    """Partitions' numbers and sizes. Of too many, each bar shows the largest of its neighbours."""
    step = max(1, math.ceil(len(records) / PARTITION_BARS))
    numbered = list(enumerate(records))
    starts = range(0, len(records), step)
    return [max(numbered[at : at + step], key=lambda pair: pair[1]) for at in starts]
