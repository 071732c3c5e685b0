"""Plans a subquery so that the query around it can stay where its rows are.

    WHERE x > (SELECT avg(x) FROM t)                     ->  WHERE x > (FROM small)
    WHERE x > (SELECT avg(x) FROM t u WHERE u.k = t.k)   ->  WHERE x > (
                                                               SELECT finish(partial) FROM rows
                                                               WHERE rows.k = t.k)

The part that does not depend on the outer row is planned as usual, down to its partial aggregates.
Its rows are fetched if they are few, and otherwise shuffled by the equalities (`Builder.beside`).
What remains is still a subquery, so DuckDB itself deals with NULLs and with empty groups.
"""

from sshmr.query import syntax
from sshmr.query.planner import relations
from sshmr.query.planner.builder import Builder
from sshmr.query.planner.ordering import distinct_in_place
from sshmr.query.planner.relations import Pairs, Place, Relation, Rewrite, Term, Undistributable
from sshmr.query.syntax import Tree

_ROWS_THAT_DECIDE = {"EXISTS": 1, "SCALAR": 2}


def looked_up(builder: Builder, rows: Relation, pairs: Pairs | None = None) -> Relation:
    """Returns the relation that a subquery over `rows` is to name."""
    largest = max(r.size.rows for r in builder.relations.values() if type(r) is relations.Scan)
    return builder.fetch(rows, builder.most_rows(largest)) or builder.lookup(rows, pairs)


def standing_alone(builder: Builder, rows: Relation, kind: str) -> Tree:
    """Returns the subquery for rows that do not depend on the outer ones."""
    if rows.is_spread and Rewrite.TOP in builder.rewrites and kind in _ROWS_THAT_DECIDE:
        rows = builder.select(rows, None, Term(f"LIMIT {_ROWS_THAT_DECIDE[kind]}"))
        rows.size = rows.size.limited(_ROWS_THAT_DECIDE[kind])
    elif rows.is_spread and Rewrite.COMBINE in builder.rewrites and kind == "ANY":
        rows = distinct_in_place(builder, rows)
    name = looked_up(builder, rows).name if rows.place is not Place.ANYWHERE else rows.name
    return {**syntax.select([syntax.star()], syntax.table(name)), "rows_of": name}


class Correlation:
    """The conditions of a subquery that mention the query around it."""

    def __init__(self, builder: Builder, conditions: list[Tree], is_set: bool) -> None:
        """Where that query takes the rows as a set, duplicates need not travel."""
        self._builder, self.conditions, self.is_set = builder, conditions, is_set
        self.names = syntax.mentioned_names(conditions)
        self._start: Relation | None = None

    def apply(self, rows: Relation) -> Relation:
        """Returns the rows that belong to one outer row. Steps over them never shuffle."""
        builder = self._builder
        where = Term.join(" AND ", map(builder.term, self.conditions))
        if where.lookups:
            raise Undistributable("a subquery within the conditions of a correlated one")
        found = looked_up(builder, rows, builder.pairs(self.conditions, rows))
        clauses = Term(f"FROM {found.name} WHERE {where.sql or 'true'}")
        self._start = builder.step([found], rows.terms(), clauses, binds=False)
        self._start.place = Place.ANYWHERE
        return self._start

    def nested(self, step: Relation) -> str:
        """Returns the steps from `apply` to this one as one query."""
        if not isinstance(step, relations.Cte) or step.place is not Place.ANYWHERE:
            raise Undistributable("a subquery within a correlated one")
        clauses = step.clauses.sql
        if step is not self._start:
            (source,) = step.inputs
            clauses = clauses.replace(f"FROM {source.name}", f"FROM ({self.nested(source)})", 1)
        return clauses if step.items is None else relations.select_sql(step.items, Term(clauses))
