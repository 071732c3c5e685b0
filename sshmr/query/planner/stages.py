"""Lays a plan out along the scheduler's chain: the maps, and then one stage after each shuffle.

A step runs in the first stage that has all of its inputs. Rows that a later stage needs are
carried through the shuffles between, unopened.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sshmr.query.binder import Column
from sshmr.query.planner import carrier
from sshmr.query.planner.relations import (
    Cte,
    Place,
    Relation,
    Scan,
    Shuffled,
    Term,
    select_sql,
)
from sshmr.worker.sql.model import PARTITION, Import, SmallTable, SqlStage, Statement


def _inputs(relation: Relation) -> list[Relation]:
    """Once for each time that it is read."""
    if isinstance(relation, Shuffled):
        return [relation.source]
    if not isinstance(relation, Cte):
        return []
    terms = [relation.clauses, *(relation.items or {}).values()]
    return [*relation.inputs, *Term.join("", terms).subqueries]


def _in_order(root: Relation, stop_at_shuffles: bool = False) -> list[Relation]:
    """`root` and all that it depends on, each after its inputs."""
    ordered: dict[Relation, None] = {}

    def visit(relation: Relation) -> None:
        if relation not in ordered:
            if not (stop_at_shuffles and isinstance(relation, Shuffled)):
                for source in _inputs(relation):
                    visit(source)
            ordered[relation] = None

    visit(root)
    return list(ordered)


class Partitions(NamedTuple):
    """How many a plan gets, by what it shuffles."""

    for_rows: int
    for_groups: int  # where every shuffle by key follows a partial aggregate


class StageBuilder:
    def __init__(self, root: Relation, partitions: Partitions, prune: bool) -> None:
        self._root, self._relations = root, _in_order(root)
        hashed = (r for r in self._relations if isinstance(r, Shuffled) and r.by)
        only_groups = all(shuffled.source.is_combined for shuffled in hashed)
        self._partitions = partitions.for_groups if only_groups else partitions.for_rows
        self._needed: dict[Relation, set[str]] = defaultdict(set)
        self._needed[root].update(root.names)
        for relation in reversed(self._relations):
            if not prune:
                self._needed[relation].update(relation.names)
            self._pass_needs_down(relation)
        self.stage_of: dict[Relation, int] = {}
        for relation in self._relations:
            latest = max((self.stage_of[source] for source in _inputs(relation)), default=0)
            if isinstance(relation, Shuffled):
                latest += 1
            self.stage_of[relation] = max(latest, int(relation.place is Place.SINGLE))

    def columns(self, relation: Relation) -> list[Column]:
        """Those that the query uses."""
        return [column for column in relation.columns if column.name in self._needed[relation]]

    def _pass_needs_down(self, relation: Relation) -> None:
        needed = self._needed[relation]
        if isinstance(relation, Shuffled):
            needed |= Term.join("", relation.by).uses
            self._needed[relation.source] |= needed
        elif isinstance(relation, Cte):
            needed |= relation.pinned
            terms = [relation.clauses, *self._items(relation).values()]
            uses = Term.join("", terms).uses
            for source in _inputs(relation):
                is_pruned = relation.items is not None and source in relation.inputs
                self._needed[source].update(n for n in source.names if n in uses or not is_pruned)

    def _items(self, step: Cte) -> dict[str, Term]:
        return {
            name: term for name, term in (step.items or {}).items() if name in self._needed[step]
        }

    def stages(self, result: Callable[[Sequence[Column]], str]) -> list[SqlStage]:
        """`result` gives the select list that writes the parts."""
        root = self._root
        stages = [
            SqlStage(partitions=1, imports={}, statements=[], carried=[])
            for _ in range(self.stage_of[root] + 1)
        ]
        writers: list[tuple[Relation, Shuffled | None]] = [
            (relation.source, relation)
            for relation in self._relations
            if isinstance(relation, Shuffled)
        ]
        for source, shuffled in [*writers, (root, None)]:
            number = self.stage_of[source]
            items = self._packing(shuffled) if shuffled else result(root.columns)
            stages[number]["statements"].append(self._statement(source, items, shuffled))
            for read in _in_order(source, stop_at_shuffles=True):
                if isinstance(read, Shuffled):
                    stages[number]["imports"][read.name] = self.as_import(read)
                    for passed in range(self.stage_of[read], number + 1):
                        if read.by:
                            stages[passed]["partitions"] = self._partitions
                        if passed < number and read.name not in stages[passed]["carried"]:
                            stages[passed]["carried"].append(read.name)
        return stages

    def as_import(self, relation: Relation) -> Import:
        columns = self.columns(relation)
        keys = Term.join(", ", relation.by).sql if isinstance(relation, Shuffled) else ""
        return Import(items=carrier.unpacking(columns), keys=keys, empty=carrier.no_rows(columns))

    def as_small_table(self, scan: Relation) -> SmallTable:
        packing = carrier.packing(self.columns(scan))
        return SmallTable(**self.as_import(scan), packing=packing, files=[])

    def _packing(self, shuffled: Shuffled) -> str:
        items = carrier.packing(self.columns(shuffled))
        if not shuffled.by:
            return items
        # Hashing twice keeps a partition's rows from sharing the bits that its hash tables use.
        keys = Term.join(", ", shuffled.by).sql
        return f"{items}, hash(hash({keys})) % {self._partitions} AS {PARTITION}"

    def _statement(self, source: Relation, items: str, shuffled: Shuffled | None) -> Statement:
        relations = _in_order(source, stop_at_shuffles=True)
        reads = Counter([source])
        for relation in reversed(relations):
            if isinstance(relation, Cte):
                for read in _inputs(relation):
                    reads[read] += reads[relation]
        return Statement(
            steps=[(r.name, self._sql(r)) for r in relations if isinstance(r, Cte)],
            query=f"SELECT {items} FROM {source.name}",
            scans={r.name: reads[r] for r in relations if isinstance(r, Scan)},
            shuffle=shuffled.name if shuffled else None,
            keys=[term.sql for term in shuffled.by] if shuffled else [],
            columns=[column.name for column in self.columns(shuffled or source)],
            single=source.place is Place.SINGLE,
        )

    def _sql(self, step: Cte) -> str:
        return (
            step.clauses.sql if step.items is None else select_sql(self._items(step), step.clauses)
        )
