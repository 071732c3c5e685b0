"""Plans DISTINCT, ORDER BY and LIMIT, which work on the columns of a query's result.

… ORDER BY x LIMIT 5   ->   each task's first 5, and then the first 5 of those
… ORDER BY x           ->   a shuffle into ranges of x, whose sorted parts follow each other
"""

import math
import re
from collections.abc import Callable, Sequence
from itertools import takewhile

from sshmr.query import syntax
from sshmr.query.planner.builder import Builder
from sshmr.query.planner.relations import Place, Relation, Rewrite, Term, Undistributable
from sshmr.query.syntax import Tree
from sshmr.worker.sql.quoting import name

# The types that create_sort_key surely orders as ORDER BY does.
_SORTABLE = re.compile(
    r"\w*INT(EGER)?|DOUBLE|FLOAT|DECIMAL\(.*\)|VARCHAR|BOOLEAN|DATE|TIMESTAMP[\w ]*"
)
IN_RANGES = "split by range"
SAMPLED_ROWS = 300  # of each task


class Modifiers:
    def __init__(self, query: Tree, labels: dict[str, str], add_column: Callable[[Tree], str]):
        """`labels` has what the query calls each column. `add_column` names a further one."""
        self._columns, self._labels, self._add_column = list(labels), labels, add_column
        self._distinct_on: list[str] | None = None  # empty for a plain DISTINCT
        self._order: list[tuple[str, str]] = []  # each column, with its direction
        self._limit: Tree | None = None
        for modifier in query["modifiers"]:
            if modifier["type"] == "DISTINCT_MODIFIER":
                targets = modifier["distinct_on_targets"]
                self._distinct_on = [column for key in targets for column in self._find(key)]
            elif modifier["type"] == "ORDER_MODIFIER":
                for order in modifier["orders"]:
                    how = "DESC" if order["type"] == "DESCENDING" else "ASC"
                    how += " NULLS FIRST" if "FIRST" in order["null_order"] else " NULLS LAST"
                    self._order += ((key, how) for key in self._find(order["expression"]))
            else:
                self._limit = modifier

    def _find(self, key: Tree) -> Sequence[str]:
        if syntax.is_a(key, "STAR") and key["columns"] and not key["expr"]:  # ORDER BY ALL
            if key["exclude_list"] or key["relation_name"] or key["replace_list"]:
                raise Undistributable("ORDER BY COLUMNS")
            return self._columns
        if (position := syntax.integer(key)) is not None:
            return [self._columns[position - 1]]
        label = (syntax.bare_column(key) or "").lower()
        found = [name for name, known in self._labels.items() if label and known.lower() == label]
        if len(found) > 1:
            raise Undistributable(f"several columns {label}")
        return found or [self._add_column(key)]

    def apply(self, builder: Builder, source: Relation, is_result: bool) -> Relation:
        keys = [Term.format("{} {}", Term.of(key), Term(how)) for key, how in self._order]
        order = Term.format("ORDER BY {}", Term.join(", ", keys)) if keys else Term("")
        if self._distinct_on == [] and source.names != self._columns:
            raise Undistributable("DISTINCT, with an order by another column")
        if (on := self._distinct_on) is not None:
            source = distinct(builder, source, on, order.sql if on else "")
        if self._limit:
            source = self._limited(builder, source, order, self._limit)
        elif self._order:
            is_wanted = is_result and Rewrite.RANGES in builder.rewrites
            source = builder.select(self._in_ranges(builder, source, is_wanted), None, order)
        return builder.project(source, {column: Term.of(column) for column in self._columns})

    def _in_ranges(self, builder: Builder, source: Relation, is_wanted: bool) -> Relation:
        """Shuffles the rows so that each partition's come before the next one's."""
        types, count = dict(source.columns), builder.partitions
        order = list(takewhile(lambda key: _SORTABLE.fullmatch(types[key[0]]), self._order))
        if not (is_wanted and order and source.is_spread):
            return builder.whole(source, "to be sorted in one piece")
        is_late = source.place is Place.PARTITIONS  # so its sample costs a stage
        few, many = map(builder.most_rows, (0, math.inf))
        if count == 1 or source.size.rows < (many if is_late else few):
            return builder.whole(source, "to be sorted, since few are expected")
        keys = (Term.format(f"{{}}, '{how}'", Term.of(key)) for key, how in order)
        key = Term.format("create_sort_key({})", Term.join(", ", keys))
        some = Term(f"USING SAMPLE reservoir({SAMPLED_ROWS} ROWS) REPEATABLE (1)")
        rows = builder.select(source, {"key": key}, some)
        if not (found := builder.lookup(rows) if is_late else builder.fetch(rows, many, True)):
            return builder.whole(source, "to be sorted, since no sample could be taken")
        bounds = found.subquery(f"quantile_disc(key, {[n / count for n in range(1, count)]})")
        source = builder.extend(source, {"_sort_key": key, "_bounds": bounds})
        number = Term(_bisection(0, count), frozenset(["_sort_key", "_bounds"]))
        return builder.shuffled(source, partition=number, note=IN_RANGES)

    def _limited(self, builder: Builder, source: Relation, order: Term, limit: Tree) -> Relation:
        count = syntax.integer(limit["limit"])
        skipped = syntax.integer(limit["offset"]) if limit["offset"] else 0
        if count is None or skipped is None or limit["limit_type"] != "ROW_COUNT":
            if builder.referenced(limit):
                raise Undistributable("a subquery in LIMIT")
            query = {**syntax.select([syntax.star()]), "modifiers": [limit]}
            clause = builder.binder.render(query).removeprefix("SELECT * ")
        else:
            clause = f"LIMIT {count}" + (f" OFFSET {skipped}" if skipped else "")
            if source.is_spread and Rewrite.TOP in builder.rewrites:
                top = Term(f"LIMIT {count + skipped}")
                source = builder.select(source, None, Term.join(" ", [order, top]))
                source.size = source.size.limited(count + skipped)
        source = builder.whole(source, "for its LIMIT")
        return builder.select(source, None, Term.join(" ", [order, Term(clause)]))


def _bisection(low: int, high: int) -> str:
    """Returns the SQL that finds the row's range among these."""
    if (middle := (low + high) // 2) == low:
        return str(low)
    before, after = _bisection(low, middle), _bisection(middle, high)
    return f"if(_sort_key < _bounds[{middle}], {before}, {after})"


def distinct_in_place(
    builder: Builder, source: Relation, on: Sequence[str] = (), order: str = ""
) -> Relation:
    """Removes the duplicates within each task."""
    which = f"ON ({', '.join(map(name, on))}) " if on else ""
    sql = f"SELECT DISTINCT {which}* FROM {source.name} {order}".rstrip()
    result = builder.query(sql, [source], source.place)
    result.keys, result.size = source.keys, source.size.grouped()
    return result


def distinct(
    builder: Builder, source: Relation, on: Sequence[str] = (), order: str = ""
) -> Relation:
    keys, size = on or source.names, source.size.grouped()
    if Rewrite.COMBINE in builder.rewrites and not builder.is_grouped(source, keys):
        source = distinct_in_place(builder, source, on, order)
    result = distinct_in_place(builder, builder.grouped(source, keys, ""), on, order)
    result.size = size
    return result
