"""Lays a plan out along the scheduler's chain: the maps, and then one stage after each shuffle.

A step runs in the first stage that has all of its inputs. Rows that a later stage needs are
carried through the shuffles between, unopened.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from sshmr.query.binder import Column
from sshmr.query.planner import relations
from sshmr.query.planner.relations import Cte, Fetched, Place, Relation, Scan, Shuffled, Term
from sshmr.worker.sql.model import PARTITION, Import, SmallTable, SqlStage, Statement
from sshmr.worker.sql.quoting import name


class StageBuilder:
    def __init__(self, root: Relation, partitions: int, prune: bool) -> None:
        self._root, self._relations, self._partitions = root, relations.in_order(root), partitions
        self._needed: dict[Relation, set[str]] = defaultdict(set)
        for relation in reversed(self._relations):
            if relation is root or not prune or isinstance(relation, Fetched):
                self._needed[relation].update(relation.names)
            self._pass_needs_down(relation)
        self.stage_of: dict[Relation, int] = {}
        for relation in self._relations:
            latest = max((self.stage_of[source] for source in relation.reads), default=0)
            latest += isinstance(relation, Shuffled)
            self.stage_of[relation] = max(latest, int(relation.place is Place.SINGLE))
        self.small_tables = {
            one.name: SmallTable(**self.as_import(one), files=[one.file], note=one.note)
            for one in self._relations
            if isinstance(one, Fetched)
        }

    def columns(self, relation: Relation) -> list[Column]:
        """Returns those of its columns that the query uses."""
        return [column for column in relation.columns if column.name in self._needed[relation]]

    def _pass_needs_down(self, relation: Relation) -> None:
        needed = self._needed[relation]
        if isinstance(relation, Shuffled):
            needed |= Term.join("", relation.by).uses
            self._needed[relation.source] |= needed | (relation.partition or Term("")).uses
        elif isinstance(relation, Cte):
            needed |= relation.pinned
            uses = Term.join("", [relation.clauses, *self._items(relation).values()]).uses
            for source in relation.reads:
                is_pruned = relation.items is not None and source in relation.inputs
                self._needed[source].update(n for n in source.names if n in uses or not is_pruned)

    def _items(self, step: Cte) -> dict[str, Term]:
        return {c: term for c, term in (step.items or {}).items() if c in self._needed[step]}

    def stages(self, result: Callable[[Sequence[Column]], str]) -> list[SqlStage]:
        """`result` gives the select list that writes the parts."""
        root = self._root
        stages = [
            SqlStage(partitions=1, imports={}, statements=[], carried=[])
            for _ in range(self.stage_of[root] + 1)
        ]
        for shuffled in [*(one for one in self._relations if isinstance(one, Shuffled)), None]:
            source = shuffled.source if shuffled else root
            number = self.stage_of[source]
            items = self._packing(shuffled) if shuffled else result(root.columns)
            stages[number]["statements"].append(self._statement(source, items, shuffled))
            for read in relations.in_order(source, across_shuffles=False):
                if isinstance(read, Shuffled):
                    stages[number]["imports"][read.name] = self.as_import(read)
                    for passed in range(self.stage_of[read], number + 1):
                        if read.is_spread:
                            stages[passed]["partitions"] = self._partitions
                        if passed < number and read.name not in stages[passed]["carried"]:
                            stages[passed]["carried"].append(read.name)
        return stages

    def as_import(self, relation: Relation) -> Import:
        columns = self.columns(relation)
        keys = Term.join(", ", relation.by).sql if isinstance(relation, Shuffled) else ""
        items = (f"c{n}::{type_} AS {name(column)}" for n, (column, type_) in enumerate(columns))
        return Import(
            items=", ".join(items) or "true",
            keys=keys,
            empty=relations.no_rows(columns),
            is_copied=isinstance(relation, Shuffled) and relation.to_all,
        )

    def _packing(self, shuffled: Shuffled) -> str:
        items = relations.packing(self.columns(shuffled))
        if shuffled.partition:
            return f"{items}, {shuffled.partition.sql} AS {PARTITION}"
        # Hashing twice keeps a partition's rows from sharing the bits that its hash tables use.
        keys = Term.join(", ", shuffled.by).sql
        return f"{items}, hash(hash({keys})) % {self._partitions} AS {PARTITION}" if keys else items

    def _statement(self, source: Relation, items: str, shuffled: Shuffled | None) -> Statement:
        parts = relations.in_order(source, across_shuffles=False)
        keys = [*shuffled.by, shuffled.partition] if shuffled else []
        reads = Counter([source])
        for relation in reversed(parts):
            if isinstance(relation, Cte):
                for read in relation.reads:
                    reads[read] += reads[relation]
        return Statement(
            steps=[(r.name, self._sql(r)) for r in parts if isinstance(r, Cte)],
            query=f"SELECT {items} FROM {source.name}",
            scans={r.name: reads[r] for r in parts if isinstance(r, Scan)},
            shuffle=shuffled.name if shuffled else None,
            keys=[term.sql for term in keys if term],
            copies=self._partitions if shuffled and shuffled.to_all else 1,
            is_ordered=not any(relation.note == relations.AS_WRITTEN for relation in parts),
            notes={r.name: r.note for r in (*parts, shuffled) if r and r.note},
            columns=[column.name for column in self.columns(shuffled or source)],
            single=source.place is Place.SINGLE,
        )

    def _sql(self, step: Cte) -> str:
        if step.items is None:
            return step.clauses.sql
        placed = ", ".join(f"{label} AS (FROM {rows.name})" for label, rows in step.placed.items())
        sql = relations.select_sql(self._items(step), step.clauses)
        return f"WITH {placed} {sql}" if placed else sql
