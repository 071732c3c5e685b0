"""Plans window functions: rows are shuffled by each PARTITION BY in turn.

rank() OVER (PARTITION BY k …)   ->   the same, after a shuffle by k
x / sum(x) OVER ()               ->   x / (SELECT sum(x) FROM the same rows)
"""

from sshmr.query import syntax
from sshmr.query.planner.aggregates import Grouping
from sshmr.query.planner.builder import Builder
from sshmr.query.planner.relations import Place, Relation, Rewrite, Term
from sshmr.query.planner.subqueries import looked_up
from sshmr.query.syntax import SELF_COMBINING, Tree, is_volatile

_RANKS = ("row_number", "rank", "dense_rank")
_AT_MOST = ("COMPARE_LESSTHAN", "COMPARE_LESSTHANOREQUALTO", "COMPARE_EQUAL")
_DEFAULT_FRAME = ("UNBOUNDED_PRECEDING", "CURRENT_ROW_RANGE", "NO_OTHER")


class Windows:
    """Collects a SELECT's window functions, and then computes them."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._calls: dict[str, tuple[str, Tree]] = {}  # with their names, by fingerprint

    def over_windows(self, node: Tree) -> Tree:
        """Returns the expression in terms of the columns that `compute` adds."""
        if syntax.is_query(node):
            return node
        if not syntax.is_a(node, "WINDOW"):
            return syntax.rewrite_children(node, self.over_windows)
        named = self._builder.fresh("window"), node
        name, _ = self._calls.setdefault(syntax.fingerprint(node), named)
        return {**syntax.column(name), "alias": node.get("alias", "")}

    def compute(self, source: Relation, qualify: list[Tree]) -> Relation:
        builder = self._builder
        calls = dict(self._calls.values())
        source = self._top_rows(source, calls, qualify)
        totals = [
            name
            for name, call in calls.items()
            if call["function_name"].lower() in {*SELF_COMBINING, "count", "count_star", "avg"}
            and (call["start"], call["end"], call["exclude_clause"]) == _DEFAULT_FRAME
            and not (call["partitions"] or call["orders"] or call["arg_orders"])
        ]
        if totals and source.place is Place.MAPS and Rewrite.SUBQUERY in builder.rewrites:
            source = self._with_totals(source, {name: calls.pop(name) for name in totals})
        if not all(call["partitions"] for call in calls.values()):
            source = builder.whole(source, "for a window without PARTITION BY")
        prints = {n: set(map(syntax.fingerprint, call["partitions"])) for n, call in calls.items()}
        while calls:
            # The window with the fewest keys serves every other that has those keys too.
            fewest = min(calls, key=lambda name: len(prints[name]))
            keys, served = calls[fewest]["partitions"], list(calls)
            if source.is_spread:
                served = [name for name in calls if prints[name] >= prints[fewest]]
                names = [syntax.bare_column(key) or builder.fresh("key") for key in keys]
                columns = dict(zip(names, map(builder.term, keys), strict=True))
                source = builder.grouped(builder.extend(source, columns), list(columns), "")
            values = {name: builder.term(calls.pop(name)) for name in served}
            source = builder.select(source, {**source.terms(), **values})
        return source

    def _with_totals(self, source: Relation, calls: dict[str, Tree]) -> Relation:
        builder = self._builder
        grouping, columns = Grouping(builder, [], []), {}
        for name, window in calls.items():
            call = syntax.call(window["function_name"], *syntax.arguments(window))
            call.update(distinct=window["distinct"], filter=window["filter_expr"])
            columns[name] = builder.term(grouping.over_groups(call)).sql
        rows = looked_up(builder, grouping.compute(source))
        values = {name: rows.subquery(column) for name, column in columns.items()}
        return builder.extend(source, values)

    def _top_rows(self, source: Relation, calls: dict[str, Tree], qualify: list[Tree]) -> Relation:
        """A row that is not among its own task's first n is not among the first n of all."""
        builder = self._builder
        if Rewrite.TOP not in builder.rewrites or len(calls) != 1 or not source.is_spread:
            return source
        ((name, call),) = calls.items()
        if call["function_name"].lower() not in _RANKS or call["arg_orders"] or is_volatile(call):
            return source
        for condition in qualify:
            bounded = syntax.bare_column(condition["left"]) if condition["type"] in _AT_MOST else ""
            if bounded == name and (most := syntax.integer(condition["right"])) is not None:
                clause = Term.format(f"QUALIFY {{}} <= {most}", builder.term(call))
                return builder.select(source, None, clause)
        return source
