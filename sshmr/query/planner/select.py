"""Takes one SELECT apart, in the order in which SQL evaluates its clauses."""

from __future__ import annotations

from collections.abc import Callable

from sshmr.query import syntax
from sshmr.query.planner import functions
from sshmr.query.planner.aggregates import Grouping
from sshmr.query.planner.joins import FromClause, filtered
from sshmr.query.planner.names import Binding, Resolver
from sshmr.query.planner.ordering import Modifiers
from sshmr.query.planner.relations import Builder, Relation, Undistributable
from sshmr.query.planner.windows import Windows
from sshmr.query.syntax import Tree


class Select:
    def __init__(self, builder: Builder, plan: Callable[[Tree], Relation], query: Tree) -> None:
        if query.get("sample"):
            raise Undistributable
        self._builder, self._plan, self._query = builder, plan, query
        self._from = FromClause(builder, plan, self._plan_subquery, query["from_table"])
        self._resolver = Resolver(self._from.scope, self._plan_subquery)
        self._labels, self._items = zip(
            *self._resolver.select_list(query["select_list"]), strict=True
        )
        written = {item["alias"].lower() for item in query["select_list"] if item.get("alias")}
        pairs = zip(map(str.lower, self._labels), self._items, strict=True)
        self._aliases = {label: item for label, item in pairs if label in written}
        self._keys, self._sets = self._group_keys()

    def _plan_subquery(self, query: Tree) -> Tree:
        relation = self._builder.whole(self._plan(query))
        return syntax.select([syntax.star()], syntax.table(relation.name))

    def relation(self, names: list[str]) -> Relation:
        """`names` are those of the result's columns."""
        builder, query = self._builder, self._query
        if len(names) != len(self._items):
            raise Undistributable
        outputs = dict(zip(names, self._items, strict=True))

        def add_column(key: Tree) -> str:
            resolved = self._resolver.resolve(key, self._aliases, self._in_doubt)
            known = {syntax.fingerprint(item): name for name, item in outputs.items()}
            name = known.get(syntax.fingerprint(resolved)) or builder.fresh("order")
            outputs[name] = resolved
            return name

        modifiers = Modifiers(query, names, self._labels, add_column)
        where = self._conditions("where_clause", None)
        having = self._conditions("having", self._in_having)
        qualify = self._conditions("qualify", self._in_doubt)
        source = self._from.relation(where)
        if self._sets or having or functions.has_aggregate([*outputs.values(), *qualify]):
            grouping = Grouping(builder, self._keys, self._sets)
            outputs = {name: grouping.over_groups(item) for name, item in outputs.items()}
            having, qualify = (list(map(grouping.over_groups, part)) for part in (having, qualify))
            source = filtered(builder, grouping.compute(source), having)
        windows = Windows(builder)
        outputs = {name: windows.over_windows(item) for name, item in outputs.items()}
        qualify = list(map(windows.over_windows, qualify))
        source = filtered(builder, windows.compute(source, qualify), qualify)
        items = {name: builder.term(item) for name, item in outputs.items()}
        unnested = [name for name, item in outputs.items() if functions.has_unnest(item)]
        return modifiers.apply(builder, builder.select(source, items, pinned=unnested))

    def _conditions(
        self, clause: str, prefers_alias: Callable[[Binding], bool] | None
    ) -> list[Tree]:
        parts = syntax.conjuncts(self._query.get(clause))
        return [self._resolver.resolve(part, self._aliases, prefers_alias) for part in parts]

    def _in_having(self, column: Binding) -> bool:
        if column.unique.lower() in syntax.mentioned_names(self._keys):
            raise Undistributable
        return True

    def _in_doubt(self, column: Binding) -> bool:
        raise Undistributable

    def _group_keys(self) -> tuple[list[Tree], list[list[int]]]:
        query = self._query
        if query["aggregate_handling"] == "FORCE_AGGREGATES":  # GROUP BY ALL
            keys = [item for item in self._items if self._is_implied_key(item)]
            if not keys and not functions.has_aggregate(list(self._items)):
                raise Undistributable
            return keys, [list(range(len(keys)))]
        keys = []
        for key in query.get("group_expressions", ()):
            position = syntax.integer(key)
            keys.append(
                self._items[position - 1]
                if position
                else self._resolver.resolve(key, self._aliases)
            )
        return keys, query.get("group_sets", [])

    def _is_implied_key(self, item: Tree) -> bool:
        nodes = list(syntax.walk(item, into_queries=False))
        if any(syntax.is_a(node, "WINDOW") or functions.is_aggregate(node) for node in nodes):
            return False
        columns = {binding.unique.lower() for binding in self._from.scope.qualified}
        columns.update(binding.unique.lower() for binding in self._from.scope.visible)
        if not columns.isdisjoint(syntax.mentioned_names(item)):
            return True
        if functions.is_volatile(item):
            raise Undistributable
        return False
