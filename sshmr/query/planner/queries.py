"""Plans a query of any kind, and gathers it wherever taking it apart fails.

WITH c AS (…) FROM c EXCEPT FROM d   ->   c planned once; both sides shuffled by all columns
"""

import math
from contextlib import suppress

from sshmr.errors import UsageError
from sshmr.query import syntax
from sshmr.query.binder import Column, Rejected
from sshmr.query.planner import relations
from sshmr.query.planner.builder import Builder
from sshmr.query.planner.gather import gather, unknown_syntax
from sshmr.query.planner.ordering import Modifiers, distinct, distinct_in_place
from sshmr.query.planner.relations import Place, Relation, Rewrite, Size, Term, Undistributable
from sshmr.query.planner.select import Select
from sshmr.query.syntax import Tree, is_volatile

_SINCE = "since the query has "
_UNUSUAL = "a form that the planner does not take apart"


def plan_statement(builder: Builder, query: Tree) -> Relation:
    relation, unknown = None, unknown_syntax(query)
    if Rewrite.DISTRIBUTE in builder.rewrites and not unknown:
        with suppress(Undistributable, Rejected):
            relation = _Planner(builder).plan(query, is_result=True)
    try:
        relation = relation or gather(builder, query, _SINCE + (unknown or _UNUSUAL))
    except Undistributable:
        raise UsageError("a table has a column whose type cannot be shuffled") from None
    return relation if relation.is_spread else builder.single(relation)


class _Planner:
    def __init__(self, builder: Builder) -> None:
        self._builder, builder.plan = builder, self.plan
        self._planned: dict[str, Relation] = {}  # by their SQL

    def plan(self, query: Tree, is_result: bool = False) -> Relation:
        """Raises Rejected for a subquery that refers to the query around it."""
        builder = self._builder
        sql = builder.binder.render(query)
        if sql in self._planned:
            return self._planned[sql]
        columns = builder.binder.describe(f"FROM ({sql})")
        relation, why = None, _SINCE + _UNUSUAL
        if builder.referenced(query):
            query = self._without_ctes(query)
            try:
                with suppress(Rejected):
                    relation = self._take_apart(query, columns, is_result)
            except Undistributable as error:
                why = _SINCE + str(error)
        if relation is None or relation.columns != columns:
            relation = gather(builder, query, why, plans_parts=True)
        if not is_volatile(query):
            self._planned[sql] = relation
        return relation

    def _take_apart(self, query: Tree, columns: list[Column], is_result: bool) -> Relation:
        names = [column.name for column in columns]
        if query["cte_map"]["map"]:
            raise Undistributable("a WITH that is recursive or random")
        if query["type"] == "SELECT_NODE":
            return Select(self._builder, query).relation(names, is_result=is_result)
        if query["type"] == "SET_OPERATION_NODE":
            modifiers = Modifiers(query, {name: name for name in names}, _refuse_column)
            return modifiers.apply(self._builder, self._set_operation(query, columns), is_result)
        raise Undistributable(_UNUSUAL)

    def _set_operation(self, query: Tree, columns: list[Column]) -> Relation:
        builder, kind = self._builder, query["setop_type"]
        by_name = kind == "UNION_BY_NAME"
        sides = [self._conformed(self.plan(child), columns, by_name) for child in query["children"]]
        is_union, is_mixed = kind.startswith("UNION"), len({side.place for side in sides}) > 1
        can_spread = builder.partitions > 1 and any(side.is_spread for side in sides)
        if not is_union and not query["setop_all"] and Rewrite.COMBINE in builder.rewrites:
            sides = [distinct_in_place(builder, side) for side in sides]
        if not is_union and can_spread:
            sides = [builder.hashed(side, list(side.terms().values())) for side in sides]
        elif is_mixed and can_spread:
            sides = list(map(builder.partitioned, sides))
        elif is_mixed or (not is_union and sides[0].is_spread):
            sides = [builder.single(side, "since the input is small") for side in sides]
        word = " UNION ALL " if is_union else f" {kind} {'ALL ' if query['setop_all'] else ''}"
        sql = word.join(f"SELECT * FROM {side.name}" for side in sides)
        result = builder.query(sql, sides, sides[0].place)
        if is_union:
            rows, unfiltered, guesses = zip(*(side.size for side in sides), strict=True)
            result.size = Size(sum(rows), sum(unfiltered), any(guesses))
        return distinct(builder, result) if is_union and not query["setop_all"] else result

    def _conformed(self, side: Relation, columns: list[Column], by_name: bool) -> Relation:
        own = {name.lower(): name for name in side.names}
        items = {}
        for index, (name, type_name) in enumerate(columns):
            if not relations.can_carry(type_name):
                raise Undistributable("a type that cannot be shuffled")
            source = own.get(name.lower()) if by_name else side.names[index]
            value = Term.of(source) if source else Term("NULL")
            if Column(source or "", type_name) not in side.columns:
                value = Term.format("CAST({} AS {})", value, Term(type_name))
            items[name] = value
        return self._builder.project(side, items)

    def _without_ctes(self, query: Tree) -> Tree:
        """Plans each CTE once. One that is recursive, or that must be evaluated once, stays."""
        builder = self._builder
        entries = query["cte_map"]["map"]
        mentions = [node.get("table_name", "").lower() for node in syntax.walk(query)]
        if is_volatile(entries) and any(mentions.count(e["key"].lower()) > 1 for e in entries):
            return query
        kept = []
        while entries := query["cte_map"]["map"]:
            cte = entries[0]["value"]
            query = {**query, "cte_map": {"map": entries[1:]}}
            relation = None
            if cte["query_node"]["type"] != "RECURSIVE_CTE_NODE":
                with suppress(Rejected):  # it uses one that stays
                    relation = self.plan(cte["query_node"])
            if relation is None:
                kept.append(entries[0])
                continue
            labels = [*cte["aliases"], *relation.names[len(cte["aliases"]) :]]
            renamed = dict(zip(labels, relation.terms().values(), strict=False))
            relation = builder.project(relation, renamed)
            if mentions.count(key := entries[0]["key"].lower()) > 1:
                relation = self._shared(relation, key, query)
            query = _substitute(query, key, relation.name)
        return {**query, "cte_map": {"map": kept}}

    def _shared(self, relation: Relation, name: str, query: Tree) -> Relation:
        """Has all readers of a CTE get the very same rows.

        After a shuffle, sums may round otherwise and a LIMIT pick other rows each time. So it is
        fetched for all its readers or for none, and is tried where it is likely to be small.
        """
        builder = self._builder
        if relation.place in (Place.MAPS, Place.ANYWHERE):
            return relation
        subqueries = [node for node in syntax.walk(query) if syntax.is_a(node, "SUBQUERY")]
        is_looked_up = any(n.get("table_name", "").lower() == name for n in syntax.walk(subqueries))
        is_tried = is_looked_up or relation.place is Place.SINGLE
        if small := is_tried and builder.fetch(relation, builder.most_rows(math.inf)):
            return small
        builder.fixed.add(relation)
        return relation


def _refuse_column(key: Tree) -> str:
    raise Undistributable("a set operation that is ordered by an expression")


def _substitute(query: Tree, name: str, replacement: str) -> Tree:
    """Points each reference to the CTE `name` at `replacement`, except where another hides it."""

    def replace(node: Tree, ctes: syntax.Names) -> Tree | None:
        path = node["qualified_name"]["path"] if syntax.is_table(node, "BASE_TABLE") else ()
        if [part.lower() for part in path] == [name] and name not in ctes:
            return syntax.table(replacement, node, alias=node["table_name"])
        return None

    return syntax.rewrite_in_scope(query, replace)
