"""Binds a FROM clause, and moves each condition of its WHERE as far down as it may go.

FROM a LEFT JOIN b ON … WHERE a.x > 0 AND (a.y = 1 AND b.y = 1 OR a.y = 2 AND b.y = 2)
->  FROM (FROM a WHERE x > 0 AND (y = 1 OR y = 2)) LEFT JOIN b ON … WHERE (… OR …)
"""

from collections.abc import Sequence
from typing import NamedTuple

from sshmr.query import syntax
from sshmr.query.binder import Column, Rejected
from sshmr.query.planner.builder import Builder
from sshmr.query.planner.joins.placement import BY_LEFT_ROW, JoinGraph, JoinKind, join, shrink
from sshmr.query.planner.names import Binding, Resolver, Scope, SubqueryPlanner
from sshmr.query.planner.relations import Lookup, Relation, Rewrite, Term, Undistributable, no_rows
from sshmr.query.syntax import Tree, is_volatile


class Join(NamedTuple):
    kind: JoinKind
    left: "JoinTree"
    right: "JoinTree"
    conditions: list[Tree]


class Lateral(NamedTuple):
    """A table function or a subquery of the row to its left, such as unnest."""

    left: "JoinTree"
    clause: Term
    columns: list[Column]


JoinTree = Relation | Join | Lateral


def _columns(tree: JoinTree) -> list[Column]:
    if isinstance(tree, Relation):
        return tree.columns
    right = tree.columns if isinstance(tree, Lateral) else _columns(tree.right)
    return _columns(tree.left) + right


def _inner_joins(tree: JoinTree) -> tuple[list[JoinTree], list[Tree]]:
    """Returns what the topmost inner joins join, and all their conditions."""
    if not isinstance(tree, Join) or tree.kind[:2] != ("INNER", False):
        return [tree], []
    (left, first), (right, second) = _inner_joins(tree.left), _inner_joins(tree.right)
    return left + right, first + second + tree.conditions


def _factored(condition: Tree) -> list[Tree]:
    """Takes out what every branch of an OR has, since that may be a join's key."""
    if condition["type"] != "CONJUNCTION_OR" or is_volatile(condition):
        return [condition]
    first, *others = (syntax.conjuncts(branch) for branch in condition["children"])
    shared = set.intersection(*(set(map(syntax.fingerprint, branch)) for branch in others))
    return [*(part for part in first if syntax.fingerprint(part) in shared), condition]


class FromClause:
    def __init__(
        self, builder: Builder, plan_subquery: SubqueryPlanner, clause: Tree, outer: set[str]
    ) -> None:
        """`outer` has the names of the query around it, which its columns must not hide."""
        self._builder, self._plan_subquery = builder, plan_subquery
        self._taken = set(outer)  # in lower case
        self.tree, self.scope = self._bind(clause)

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
            raise Undistributable("a sample")
        if syntax.is_table(node, "JOIN"):
            return self._bind_join(node)
        relation = self._leaf(node)
        aliases = node["column_name_alias"] if node["type"] in ("SUBQUERY", "BASE_TABLE") else []
        bindings = self._bindings(node, [*aliases, *relation.names[len(aliases) :]])
        items = {b.unique: Term.of(old) for b, old in zip(bindings, relation.names, strict=True)}
        return self._builder.project(relation, items), Scope(bindings, bindings)

    def _leaf(self, node: Tree) -> Relation:
        if syntax.is_table(node, "SUBQUERY"):
            return self._builder.plan(node["subquery"]["node"])
        relations = self._builder.referenced(node)
        if relations and syntax.is_table(node, "BASE_TABLE"):
            return relations[0]
        if relations or syntax.is_table(node, "EMPTY"):
            raise Undistributable("PIVOT, or a table function over a table")
        return self._builder.plan(syntax.select([syntax.star()], node))

    def _bind_join(self, node: Tree) -> tuple[JoinTree, Scope]:
        kind, how = node["join_type"], node["ref_type"]
        if node["alias"] or how not in ("REGULAR", "CROSS", "NATURAL", "ASOF"):
            raise Undistributable(f"a {how} join, or one with an alias")
        left, outer = self._bind(node["left"])
        try:
            right, inner = self._bind(node["right"])
        except Rejected:  # it refers to the left side
            is_always = how == "CROSS" or syntax.constant_text(node["condition"] or {}) == "true"
            is_single = not syntax.is_table(node["right"], "JOIN")
            if not (is_always and is_single and kind in ("INNER", "LEFT")):
                raise Undistributable("a lateral join with a condition") from None
            return self._bind_lateral(left, outer, node)
        both = Scope(outer.visible + inner.visible, outer.qualified + inner.qualified)
        resolver = Resolver(both, self._plan_subquery)
        conditions = [resolver.resolve(part) for part in syntax.conjuncts(node["condition"])]
        merged: dict[str, Term] = {}
        using = node["using_columns"]
        if how == "NATURAL":
            using = [binding.name for binding in outer.visible if inner.find(binding.name)]
        for column in using:
            first, second = outer.find(column), inner.find(column)
            assert first and second
            conditions.append(syntax.equality(*(syntax.column(b.unique) for b in (first, second))))
            if how == "ASOF" and column == using[-1]:
                conditions[-1]["type"] = "COMPARE_GREATERTHANOREQUALTO"
            unique = second.unique if kind == "RIGHT" else first.unique
            if kind == "FULL":
                unique = self._unique("either", column)
                sides = Term.of(first.unique), Term.of(second.unique)
                merged[unique] = Term.format("coalesce({}, {})", *sides)
            both.visible[both.visible.index(first)] = first._replace(unique=unique)
            both.visible.remove(second)
        join = Join(JoinKind(kind, how == "ASOF", merged), left, right, conditions)
        return join, outer if kind in ("SEMI", "ANTI") else both

    def _bind_lateral(self, left: JoinTree, outer: Scope, join: Tree) -> tuple[JoinTree, Scope]:
        builder, node = self._builder, join["right"]
        if syntax.is_table(node, "SUBQUERY"):
            query = self._plan_subquery(node["subquery"]["node"], "LATERAL", outer)
            planned = {**node, "subquery": {**node["subquery"], "node": query}}
        else:
            call = Resolver(outer, self._plan_subquery).resolve(node["function"])
            planned = {**node, "function": call}

        def written(table: Tree) -> Term:
            term = builder.term(syntax.select([syntax.star()], table))
            return term._replace(sql=term.sql.removeprefix("SELECT * FROM "))

        beside = _columns(left)
        found = builder.binder.describe(f"FROM ({no_rows(beside)}), {written(planned).sql}")
        own = found[len(beside) :]
        bindings = self._bindings(node, [column.name for column in own])
        columns = [Column(b.unique, c.type) for b, c in zip(bindings, own, strict=True)]
        names = [binding.unique for binding in bindings]
        table = written({**planned, "alias": builder.fresh("row"), "column_name_alias": names})
        clause = Term.format(f"{join['join_type']} JOIN {{}} ON true", table)
        both = Scope(outer.visible + bindings, outer.qualified + bindings)
        return Lateral(left, clause, columns), both

    def build(self, tree: JoinTree, conditions: list[Tree], needed: set[str]) -> Relation:
        """Returns the rows that meet the conditions, with at least the `needed` columns."""
        builder = self._builder
        sides, on = _inner_joins(tree)
        conditions = [part for condition in on + conditions for part in _factored(condition)]
        if isinstance(tree, Relation):
            relation = tree
        elif isinstance(tree, Lateral):
            below, conditions = self._split(conditions, tree.left)
            wanted = needed | syntax.mentioned_names(conditions) | tree.clause.uses
            left, placed = builder.beside(self.build(tree.left, below, wanted), tree.clause, True)
            items = {**left.terms(), **{column: Term.of(column) for column, _ in tree.columns}}
            clauses = Term.format("FROM {} {}", Term(left.name), tree.clause)
            relation = builder.step([left], items, clauses)
            relation.placed = placed
        elif len(sides) > 1:
            shuffling = [c for c in conditions if Lookup in map(type, builder.referenced(c))]
            late = [c for c in conditions if is_volatile(c) or c in shuffling]
            on, conditions, own = [c for c in conditions if c not in late], late, []
            for side in sides:
                below, on = self._split(on, side)
                own.append(below)
            wanted = needed | syntax.mentioned_names(on + late)
            tables = [self.build(s, c, wanted) for s, c in zip(sides, own, strict=True)]
            relation = JoinGraph(builder, tables, on).joined()
        else:
            relation, conditions = self._build_outer(tree, conditions, needed)
        return builder.keep(builder.filter(relation, conditions), needed)

    def _build_outer(
        self, tree: Join, above: list[Tree], needed: set[str]
    ) -> tuple[Relation, list[Tree]]:
        """Returns any join but a plain inner one, and the conditions that are left for after it."""
        builder, kind, on = self._builder, tree.kind, tree.conditions
        trees = [tree.left, tree.right]
        if kind[:2] == ("RIGHT", False):
            kind, trees = JoinKind("LEFT"), trees[::-1]
        own: list[list[Tree]] = [[], []]
        if kind.word in BY_LEFT_ROW:
            own[0], above = self._split(above, trees[0])
            if not kind.asof:
                own[1], on = self._split(on, trees[1])
        merged = Term.join("", kind.merged.values()).uses
        wanted = needed | syntax.mentioned_names(on + above) | merged
        left, right = (self.build(t, c, wanted) for t, c in zip(trees, own, strict=True))
        if kind.word in BY_LEFT_ROW:
            keys = [c for c in on if builder.pairs([c], right) and not builder.referenced(c)]
            _, right = shrink(builder, [left, right], lambda side, _: [] if side else keys, stays=0)
        return join(builder, kind, left, right, on), above

    def _split(self, conditions: list[Tree], side: JoinTree) -> tuple[list[Tree], list[Tree]]:
        """Returns what can be tested on that side alone, and the conditions that are left."""
        if Rewrite.FILTER not in self._builder.rewrites:
            return [], conditions
        others = self._taken.difference(column.lower() for column, _ in _columns(side))

        def movable(test: Tree) -> bool:
            return others.isdisjoint(syntax.mentioned_names(test)) and not is_volatile(test)

        below: list[Tree] = []
        for condition in conditions:
            if movable(condition):
                below.append(condition)
            elif condition["type"] == "CONJUNCTION_OR" and not self._builder.referenced(condition):
                parts = [list(filter(movable, syntax.conjuncts(b))) for b in condition["children"]]
                if all(parts):
                    below.append({**condition, "children": list(map(syntax.conjunction, parts))})
        return below, [condition for condition in conditions if not movable(condition)]
