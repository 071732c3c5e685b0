"""Plans DISTINCT, ORDER BY and LIMIT, which work on the columns of a query's result."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sshmr.query import syntax
from sshmr.query.planner.relations import Builder, Relation, Rewrite, Term, Undistributable
from sshmr.query.syntax import Tree
from sshmr.worker.sql.quoting import name

_DIRECTIONS = {"ORDER_DEFAULT": "", "ASCENDING": "", "DESCENDING": " DESC"}
_NULLS = {"ORDER_DEFAULT": "", "NULLS FIRST": " NULLS FIRST", "NULLS LAST": " NULLS LAST"}


class Modifiers:
    def __init__(
        self,
        query: Tree,
        columns: Sequence[str],
        labels: Sequence[str],
        add_column: Callable[[Tree], str],
    ) -> None:
        """The query calls its `columns` by their `labels`. `add_column` names a further one."""
        self._columns, self._labels, self._add_column = columns, labels, add_column
        self._distinct: list[str] | None = None
        self._is_distinct_on = False
        self._order: list[Term] = []
        self._limit: Tree | None = None
        for modifier in query["modifiers"]:
            if self._limit:
                raise Undistributable
            if modifier["type"] == "DISTINCT_MODIFIER":
                targets = [c for key in modifier["distinct_on_targets"] for c in self._find(key)]
                self._distinct, self._is_distinct_on = targets or list(columns), bool(targets)
            elif modifier["type"] == "ORDER_MODIFIER" and not self._order:
                for order in modifier["orders"]:
                    how = (
                        _DIRECTIONS[order["type"]] + _NULLS[order["null_order"].replace("S_", "S ")]
                    )
                    keys = map(Term.of, self._find(order["expression"]))
                    self._order += (Term.format("{}" + how, key) for key in keys)
            elif modifier["type"] == "LIMIT_MODIFIER":
                self._limit = modifier
            else:
                raise Undistributable

    def _find(self, key: Tree) -> Sequence[str]:
        if syntax.is_a(key, "STAR") and key["columns"] and not key["expr"]:  # ORDER BY ALL
            if key["exclude_list"] or key["relation_name"] or key["replace_list"]:
                raise Undistributable
            return self._columns
        if (position := syntax.integer(key)) is not None:
            return [self._columns[position - 1]]
        label = (syntax.bare_column(key) or "").lower()
        pairs = zip(self._columns, self._labels, strict=True)
        found = [column for column, known in pairs if label and known.lower() == label]
        if len(found) > 1:
            raise Undistributable
        return found or [self._add_column(key)]

    def apply(self, builder: Builder, source: Relation) -> Relation:
        order = (
            Term.format("ORDER BY {}", Term.join(", ", self._order)) if self._order else Term("")
        )
        if self._distinct is not None:
            if self._is_distinct_on:
                source = distinct(builder, source, self._distinct, order.sql)
            elif source.names == self._distinct:
                source = distinct(builder, source)
            else:
                raise Undistributable  # it is sorted by a column that it does not select
        if self._limit:
            source = self._limited(builder, source, order, self._limit)
        elif self._order:
            source = builder.select(builder.whole(source), None, order)
        return builder.select(source, {column: Term.of(column) for column in self._columns})

    def _limited(self, builder: Builder, source: Relation, order: Term, limit: Tree) -> Relation:
        count = syntax.integer(limit["limit"])
        skipped = syntax.integer(limit["offset"]) if limit["offset"] else 0
        if count is None or skipped is None or limit["limit_type"] != "ROW_COUNT":
            if builder.referenced(limit):
                raise Undistributable
            query = {**syntax.select([syntax.star()]), "modifiers": [limit]}
            clause = builder.binder.render(query).removeprefix("SELECT * ")
        else:
            clause = f"LIMIT {count}" + (f" OFFSET {skipped}" if skipped else "")
            if source.is_spread and Rewrite.TOP in builder.rewrites:
                top = Term(f"LIMIT {count + skipped}")
                source = builder.select(source, None, Term.join(" ", [order, top]))
        return builder.select(builder.whole(source), None, Term.join(" ", [order, Term(clause)]))


def distinct(
    builder: Builder, source: Relation, on: Sequence[str] = (), order: str = ""
) -> Relation:
    keys = on or source.names

    def once(relation: Relation) -> Relation:
        which = f"ON ({', '.join(map(name, on))}) " if on else ""
        sql = f"SELECT DISTINCT {which}* FROM {relation.name} {order}".rstrip()
        result = builder.query(sql, [relation], relation.place)
        result.keys = relation.keys
        return result

    if Rewrite.COMBINE in builder.rewrites and not builder.is_grouped(source, keys):
        source = once(source)
        source.is_combined = not on
    return once(builder.grouped(source, keys))
