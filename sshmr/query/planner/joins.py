"""Plans a FROM clause with its WHERE: filters go below the joins, and each join finds a place."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sshmr.query import syntax
from sshmr.query.planner.functions import is_volatile
from sshmr.query.planner.names import Binding, Resolver, Scope
from sshmr.query.planner.relations import (
    Builder,
    Place,
    Relation,
    Rewrite,
    Shuffled,
    Term,
    Undistributable,
    needs_one_task,
)
from sshmr.query.syntax import Tree
from sshmr.worker.sql.quoting import name

# Each kind of join whose result is the union of its results for any parts of that side.
_BY_LEFT_ROW = ("INNER", "LEFT", "SEMI", "ANTI")
_BY_RIGHT_ROW = ("INNER", "RIGHT")
_FAMILIES = (
    re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|DOUBLE|FLOAT|DECIMAL\(\d+,\d+\)"),
    re.compile(r"DATE|TIMESTAMP|TIMESTAMP WITH TIME ZONE"),
)


@dataclass
class Join:
    kind: str
    left: JoinTree
    right: JoinTree
    conditions: list[Tree]
    merged: dict[str, Term]  # the USING columns of a full join
    asof: bool = False


@dataclass
class Lateral:
    """A table function of the row to its left, such as unnest."""

    left: JoinTree
    clause: Term
    names: list[str]


JoinTree = Relation | Join | Lateral


def _columns(tree: JoinTree) -> set[str]:
    if isinstance(tree, Relation):
        return set(tree.names)
    if isinstance(tree, Lateral):
        return _columns(tree.left).union(tree.names)
    return _columns(tree.left).union(_columns(tree.right), tree.merged)


class FromClause:
    def __init__(
        self,
        builder: Builder,
        plan: Callable[[Tree], Relation],
        plan_subquery: Callable[[Tree], Tree],
        clause: Tree,
    ) -> None:
        self._builder, self._plan, self._plan_subquery = builder, plan, plan_subquery
        self._taken: set[str] = set()  # in lower case
        self._tree, self.scope = self._bind(clause)

    def relation(self, conditions: list[Tree]) -> Relation:
        return self._build(self._tree, conditions)

    def _unique(self, table: str, column: str) -> str:
        choices = column, f"{table}.{column}", self._builder.fresh("column")
        unique = next(choice for choice in choices if choice.lower() not in self._taken)
        self._taken.add(unique.lower())
        return unique

    def _bindings(self, leaf: Tree, names: Sequence[str]) -> list[Binding]:
        default = leaf.get("table_name") or leaf.get("function", {}).get("function_name", "")
        table = (leaf.get("alias") or default).lower()
        return [Binding(table, column, self._unique(table, column)) for column in names]

    def _bind(self, node: Tree) -> tuple[JoinTree, Scope]:
        if node.get("sample"):
            raise Undistributable
        if syntax.is_table(node, "JOIN"):
            return self._bind_join(node)
        relation = self._leaf(node)
        names = relation.names
        if syntax.is_table(node, "SUBQUERY") or syntax.is_table(node, "BASE_TABLE"):
            names = [*node["column_name_alias"], *names[len(node["column_name_alias"]) :]]
        bindings = self._bindings(node, names)
        items = {b.unique: Term.of(old) for b, old in zip(bindings, relation.names, strict=True)}
        return self._builder.select(relation, items), Scope(bindings, bindings)

    def _leaf(self, node: Tree) -> Relation:
        if syntax.is_table(node, "SUBQUERY"):
            return self._plan(node["subquery"]["node"])
        relations = self._builder.referenced(node)
        if relations and syntax.is_table(node, "BASE_TABLE"):
            return relations[0]
        if relations or syntax.is_table(node, "EMPTY"):
            raise Undistributable
        return self._plan(syntax.select([syntax.star()], node))

    def _bind_join(self, node: Tree) -> tuple[JoinTree, Scope]:
        kind, how = node["join_type"], node["ref_type"]
        if node["alias"] or how not in ("REGULAR", "CROSS", "NATURAL", "ASOF"):
            raise Undistributable
        left, outer = self._bind(node["left"])
        is_function = syntax.is_table(node["right"], "TABLE_FUNCTION")
        if is_function and syntax.mentioned_names(node["right"]) and how == "CROSS":
            return self._bind_lateral(left, outer, node["right"])
        right, inner = self._bind(node["right"])
        both = Scope(outer.visible + inner.visible, outer.qualified + inner.qualified)
        resolver = Resolver(both, self._plan_subquery)
        conditions = [resolver.resolve(part) for part in syntax.conjuncts(node["condition"])]
        join = Join(kind, left, right, conditions, {}, asof=how == "ASOF")
        using = node["using_columns"]
        if how == "NATURAL":
            using = [binding.name for binding in outer.visible if inner.find(binding.name)]
        for column in using:
            first, second = outer.find(column), inner.find(column)
            if not first or not second or join.asof:
                raise Undistributable
            conditions.append(syntax.equality(*(syntax.column(b.unique) for b in (first, second))))
            unique = second.unique if kind == "RIGHT" else first.unique
            if kind == "FULL":
                unique = self._unique("either", column)
                sides = Term.of(first.unique), Term.of(second.unique)
                join.merged[unique] = Term.format("coalesce({}, {})", *sides)
            both.visible[both.visible.index(first)] = first._replace(unique=unique)
            both.visible.remove(second)
        return join, outer if kind in ("SEMI", "ANTI") else both

    def _bind_lateral(self, left: JoinTree, outer: Scope, node: Tree) -> tuple[JoinTree, Scope]:
        builder = self._builder
        call = Resolver(outer, self._plan_subquery).resolve(node["function"])
        term = builder.term(call)
        # An unfiltered copy of the left side tells DuckDB the types of the arguments.
        sample = self._build(left, [])
        table = syntax.select([syntax.star()], {**node, "function": call})
        written = builder.binder.render(table).removeprefix("SELECT * FROM ")
        found = builder.binder.describe(f"FROM {sample.name}, {written}")[len(sample.columns) :]
        bindings = self._bindings(node, [column.name for column in found])
        names = [binding.unique for binding in bindings]
        ordinal = " WITH ORDINALITY" if node["with_ordinality"] == "WITH_ORDINALITY" else ""
        alias = Term(f"{ordinal} AS {builder.fresh('row')}({', '.join(map(name, names))})")
        lateral = Lateral(left, Term.join("", [term, alias]), names)
        return lateral, Scope(outer.visible + bindings, outer.qualified + bindings)

    def _build(self, tree: JoinTree, conditions: list[Tree]) -> Relation:
        builder = self._builder
        if isinstance(tree, Relation):
            relation = tree
        elif isinstance(tree, Lateral):
            below, conditions = self._split(conditions, tree.left)
            left = builder.beside(self._build(tree.left, below), [tree.clause])
            items = {**left.terms(), **{column: Term.of(column) for column in tree.names}}
            clauses = Term.format("FROM {}, {}", Term(left.name), tree.clause)
            relation = builder.step([left], items, clauses, left.place)
        else:
            relation, conditions = self._build_join(tree, conditions)
        return filtered(builder, relation, conditions)

    def _build_join(self, tree: Join, above: list[Tree]) -> tuple[Relation, list[Tree]]:
        on: list[Tree] = tree.conditions
        to_left: list[Tree] = []
        to_right: list[Tree] = []
        if tree.kind == "INNER" and not tree.asof:
            movable, above = self._split(above, tree)
            to_left, on = self._split(on + movable, tree.left)
            to_right, on = self._split(on, tree.right)
        elif tree.kind in _BY_LEFT_ROW:
            to_left, above = self._split(above, tree.left)
            if not tree.asof:
                to_right, on = self._split(on, tree.right)
        elif tree.kind == "RIGHT" and not tree.asof:
            to_right, above = self._split(above, tree.right)
            to_left, on = self._split(on, tree.left)
        left, right = self._build(tree.left, to_left), self._build(tree.right, to_right)
        return join(self._builder, Join(tree.kind, left, right, on, tree.merged, tree.asof)), above

    def _split(self, conditions: list[Tree], side: JoinTree) -> tuple[list[Tree], list[Tree]]:
        """The conditions that can be tested on that side alone, and the others."""
        if Rewrite.FILTER not in self._builder.rewrites:
            return [], conditions
        others = self._taken.difference(column.lower() for column in _columns(side))

        def movable(condition: Tree) -> bool:
            return not is_volatile(condition) and others.isdisjoint(
                syntax.mentioned_names(condition)
            )

        return [c for c in conditions if movable(c)], [c for c in conditions if not movable(c)]


def filtered(builder: Builder, source: Relation, conditions: list[Tree]) -> Relation:
    """A condition `x IN (subquery)` over a large subquery becomes a join."""
    plain, memberships = [], []
    for condition in conditions:
        is_in = condition.get("subquery_type") == "ANY"
        tables = builder.referenced(condition["subquery"]) if is_in else []
        rows = tables[0] if tables and condition["comparison_type"] == "COMPARE_EQUAL" else None
        if rows and rows.place is not Place.ANYWHERE and len(rows.columns) == 1:
            memberships.append((condition["child"], rows))
        else:
            plain.append(builder.term(condition))
    source = builder.filter(source, plain)
    for value, rows in memberships:
        column = builder.fresh("member")
        origin = rows.source if isinstance(rows, Shuffled) else rows
        members = builder.select(origin, {column: Term.of(rows.names[0])})
        condition = syntax.equality(value, syntax.column(column))
        source = join(builder, Join("SEMI", source, members, [condition], {}))
    return source


def join(builder: Builder, tree: Join) -> Relation:
    left, right = tree.left, tree.right
    assert isinstance(left, Relation) and isinstance(right, Relation)
    conditions = [builder.term(condition) for condition in tree.conditions]
    keys: frozenset[str] = frozenset()
    if needs_one_task(conditions):
        left, right = builder.single(left), builder.whole(right)
        place = Place.SINGLE
    elif right.place is Place.ANYWHERE and tree.kind in _BY_LEFT_ROW:
        place, keys = left.place, left.keys
    elif left.place is Place.ANYWHERE and tree.kind in _BY_RIGHT_ROW and not tree.asof:
        place, keys = right.place, right.keys
    elif pairs := _hash_keys(builder, left, right, tree.conditions):
        by_left, by_right = zip(*pairs, strict=True)
        if tree.kind in _BY_LEFT_ROW and all(t in left.terms().values() for t in by_left):
            keys = Term.join("", by_left).uses
        left, right = builder.hashed(left, by_left), builder.hashed(right, by_right)
        place = Place.PARTITIONS
    else:
        left, right = builder.whole(left), builder.whole(right)
        place = left.place if left.place is right.place else Place.SINGLE
    items = left.terms()
    if tree.kind not in ("SEMI", "ANTI"):
        items.update({**right.terms(), **tree.merged})
    words = Term(f"{left.name} {'ASOF ' if tree.asof else ''}{tree.kind} JOIN {right.name}")
    clauses = Term.format("FROM {} ON {}", words, Term.join(" AND ", conditions or [Term("true")]))
    return builder.step([left, right], items, clauses, place, keys=keys)


def _hash_keys(
    builder: Builder, left: Relation, right: Relation, conditions: list[Tree]
) -> list[tuple[Term, Term]]:
    """The two sides of each equality between the relations, cast so that they hash alike."""
    if builder.partitions == 1 or not (left.is_spread or right.is_spread):
        return []
    pairs = []
    for condition in conditions:
        if condition["type"] not in ("COMPARE_EQUAL", "COMPARE_NOT_DISTINCT_FROM"):
            continue
        if is_volatile(condition) or builder.referenced(condition):
            continue
        first, second = builder.term(condition["left"]), builder.term(condition["right"])
        if not first.uses <= set(left.names):
            first, second = second, first
        if not (first.uses and first.uses <= set(left.names)):
            continue
        if not (second.uses and second.uses <= set(right.names)):
            continue
        types = [*builder.types_of(left, [first]), *builder.types_of(right, [second])]
        if types[0] == types[1]:
            pairs.append((first, second))
        elif any(all(map(family.fullmatch, types)) for family in _FAMILIES):
            common = builder.binder.value(f"typeof(coalesce(NULL::{types[0]}, NULL::{types[1]}))")
            cast = f"TRY_CAST({{}} AS {common})"
            pairs.append((Term.format(cast, first), Term.format(cast, second)))
    return pairs
