"""Takes one SELECT apart, in the order in which SQL evaluates its clauses.

SELECT k, sum(x) FROM t WHERE x > 0 GROUP BY k ORDER BY 2
->  a step for each of FROM with WHERE, GROUP BY, the select list and ORDER BY
"""

from contextlib import suppress
from dataclasses import replace

from sshmr.query import syntax
from sshmr.query.binder import Rejected
from sshmr.query.planner.aggregates import Grouping
from sshmr.query.planner.builder import Builder
from sshmr.query.planner.joins.clause import FromClause
from sshmr.query.planner.names import Binding, Preference, Resolver, Scope
from sshmr.query.planner.ordering import Modifiers, distinct_in_place
from sshmr.query.planner.relations import Cte, Relation, Rewrite, Undistributable
from sshmr.query.planner.subqueries import Correlation, standing_alone
from sshmr.query.planner.windows import Windows
from sshmr.query.syntax import Tree


class Select:
    def __init__(self, builder: Builder, query: Tree, outer: Scope | None = None) -> None:
        """A correlated subquery has the `outer` query's columns too."""
        if query.get("sample"):
            raise Undistributable("a sample")
        self._builder, self._query = builder, query
        self._outer = outer.uniques if outer else set()
        self._from = FromClause(builder, self._plan_subquery, query["from_table"], self._outer)
        resolver = Resolver(self._from.scope, self._plan_subquery, outer)
        columns = list(resolver.select_list(query["select_list"]))
        self._labels, self._items = zip(*columns, strict=True)
        written = {item["alias"].lower() for item in query["select_list"] if item.get("alias")}
        aliases = {label.lower(): item for label, item in columns if label.lower() in written}
        self._resolver = replace(resolver, aliases=aliases)
        self._keys, self._sets = self._group_keys()
        self._where = self._conditions("where_clause")

    def _plan_subquery(self, query: Tree, kind: str, scope: Scope) -> Tree:
        builder = self._builder
        if kind != "LATERAL":
            with suppress(Rejected):  # it refers to this query
                return standing_alone(builder, builder.plan(query), kind)
        is_plain = query["type"] == "SELECT_NODE" and not query["cte_map"]["map"]
        if not is_plain or Rewrite.SUBQUERY not in builder.rewrites:
            raise Undistributable("a correlated subquery that is more than one SELECT")
        if kind == "EXISTS" and all(syntax.is_a(item, "STAR") for item in query["select_list"]):
            query = {**query, "select_list": builder.binder.parse("SELECT 1")[0]["select_list"]}
        return Select(builder, query, scope).correlated(kind)

    def correlated(self, kind: str) -> Tree:
        builder = self._builder
        linking = [c for c in self._where if self._outer & syntax.mentioned_names(c)]
        names = [label or builder.fresh("value") for label in self._labels]
        correlation = Correlation(builder, linking, is_set=kind in ("EXISTS", "ANY"))
        return builder.binder.parse(correlation.nested(self.relation(names, correlation)))[0]

    def relation(
        self, names: list[str], correlation: Correlation | None = None, is_result: bool = False
    ) -> Relation:
        """`names` are those of its columns. The result's order is the only one that users see."""
        builder, query = self._builder, self._query
        if len(set(names)) != len(self._items):
            raise Undistributable("an item that gives several columns")
        outputs = dict(zip(names, self._items, strict=True))

        def add_column(key: Tree) -> str:
            resolved = replace(self._resolver, prefers_alias=self._in_doubt).resolve(key)
            known = {syntax.fingerprint(item): name for name, item in outputs.items()}
            name = known.get(syntax.fingerprint(resolved)) or builder.fresh("order")
            outputs[name] = resolved
            return name

        modifiers = Modifiers(query, dict(zip(names, self._labels, strict=True)), add_column)
        having = self._conditions("having", self._in_having)
        qualify = self._conditions("qualify", self._in_doubt)
        above = [*outputs.values(), *self._keys, *having, *qualify]
        if self._outer & (needed := syntax.mentioned_names(above)):
            raise Undistributable("a subquery that uses the outer row outside its WHERE")
        needed |= correlation.names if correlation else set()
        own = [c for c in self._where if not (correlation and c in correlation.conditions)]
        source = self._from.build(self._from.tree, own, needed)
        if self._sets or having or syntax.has_aggregate([*outputs.values(), *qualify]):
            grouping = Grouping(builder, self._keys, self._sets)
            outputs = {name: grouping.over_groups(item) for name, item in outputs.items()}
            having, qualify = (list(map(grouping.over_groups, part)) for part in (having, qualify))
            source = builder.filter(grouping.compute(source, correlation), having)
        elif correlation:
            counts_rows = query["modifiers"] or "WINDOW" in syntax.classes(above)
            if correlation.is_set and not counts_rows and Rewrite.COMBINE in builder.rewrites:
                source = distinct_in_place(builder, source)
            source = correlation.apply(source)
        windows = Windows(builder)
        outputs = {name: windows.over_windows(item) for name, item in outputs.items()}
        qualify = list(map(windows.over_windows, qualify))
        source = builder.filter(windows.compute(source, qualify), qualify)
        result = builder.project(source, {n: builder.term(item) for n, item in outputs.items()})
        if unnested := [name for name, item in outputs.items() if syntax.has_unnest(item)]:
            assert isinstance(result, Cte)
            result.pinned = frozenset(unnested)
        return modifiers.apply(builder, result, is_result)

    def _conditions(self, clause: str, prefers_alias: Preference | None = None) -> list[Tree]:
        resolver = replace(self._resolver, prefers_alias=prefers_alias)
        return list(map(resolver.resolve, syntax.conjuncts(self._query.get(clause))))

    def _in_having(self, column: Binding) -> bool:
        is_key = column.unique.lower() in syntax.mentioned_names(self._keys)
        return not is_key or self._in_doubt(column)

    def _in_doubt(self, column: Binding) -> bool:
        raise Undistributable(f"both a column and an alias {column.name}")

    def _group_keys(self) -> tuple[list[Tree], list[list[int]]]:
        query, resolve = self._query, self._resolver.resolve
        if query["aggregate_handling"] == "FORCE_AGGREGATES":  # GROUP BY ALL
            keys = [item for item in self._items if self._is_implied_key(item)]
            if not keys and not syntax.has_aggregate(list(self._items)):
                raise Undistributable("GROUP BY ALL over constants")
            return keys, [list(range(len(keys)))]
        written = query.get("group_expressions", ())
        keys = [self._items[n - 1] if (n := syntax.integer(k)) else resolve(k) for k in written]
        return keys, query.get("group_sets", [])

    def _is_implied_key(self, item: Tree) -> bool:
        if syntax.has_aggregate(item) or "WINDOW" in syntax.classes(item, into_queries=False):
            return False
        if syntax.is_volatile(item) or self._builder.referenced(item):
            raise Undistributable("GROUP BY ALL over a random value or a subquery")
        return not self._from.scope.uniques.isdisjoint(syntax.mentioned_names(item))
