"""Plans window functions: rows are shuffled by each PARTITION BY in turn."""

from __future__ import annotations

from sshmr.query import syntax
from sshmr.query.planner.functions import is_volatile
from sshmr.query.planner.relations import Builder, Relation, Rewrite, Term, Undistributable
from sshmr.query.syntax import Tree

_RANKS = ("row_number", "rank", "dense_rank")
_AT_MOST = ("COMPARE_LESSTHAN", "COMPARE_LESSTHANOREQUALTO", "COMPARE_EQUAL")


class Windows:
    """Collects a SELECT's window functions, and then computes them."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._calls: dict[str, tuple[str, Tree]] = {}  # with their names, by fingerprint

    def over_windows(self, expression: Tree) -> Tree:
        """The expression in terms of the columns that `compute` adds."""

        def replace(node: Tree) -> Tree | None:
            if syntax.is_query(node):
                return node
            if not syntax.is_a(node, "WINDOW"):
                return None
            if is_volatile(node["partitions"]):
                raise Undistributable
            named = self._builder.fresh("window"), node
            name, _ = self._calls.setdefault(syntax.fingerprint(node), named)
            return {**syntax.column(name), "alias": node.get("alias", "")}

        rewritten: Tree = syntax.rewrite(expression, replace)
        return rewritten

    def compute(self, source: Relation, qualify: list[Tree]) -> Relation:
        builder = self._builder
        calls = dict(self._calls.values())
        if not all(call["partitions"] for call in calls.values()):
            source = builder.whole(self._top_rows(source, calls, qualify))
        else:
            source = self._top_rows(source, calls, qualify)
        while calls:
            # The window with the fewest keys serves every other that has those keys too.
            keys = min((call["partitions"] for call in calls.values()), key=len)
            prints = set(map(syntax.fingerprint, keys))
            served = [
                name
                for name, call in calls.items()
                if not source.is_spread
                or prints <= set(map(syntax.fingerprint, call["partitions"]))
            ]
            if source.is_spread:
                columns = {
                    syntax.bare_column(key) or builder.fresh("key"): builder.term(key)
                    for key in keys
                }
                source = builder.grouped(builder.extend(source, columns), list(columns))
            source = builder.extend(
                source, {name: builder.term(calls.pop(name)) for name in served}
            )
        return source

    def _top_rows(self, source: Relation, calls: dict[str, Tree], qualify: list[Tree]) -> Relation:
        """A row that is not among its own task's first n is not among the first n of all."""
        builder = self._builder
        if Rewrite.TOP not in builder.rewrites or len(calls) != 1 or not source.is_spread:
            return source
        ((name, call),) = calls.items()
        if call["function_name"].lower() not in _RANKS or call["arg_orders"] or is_volatile(call):
            return source
        for condition in qualify:
            is_bound = (
                condition["type"] in _AT_MOST and syntax.bare_column(condition["left"]) == name
            )
            if is_bound and (most := syntax.integer(condition["right"])) is not None:
                clause = Term.format(f"QUALIFY {{}} <= {most}", builder.term(call))
                return builder.select(source, None, clause)
        return source
