"""The part of DuckDB's dialect that the planner understands. Any other query is gathered whole.

    FROM a JOIN BY (TYPE single) b ON a.k = b.k    ->    the same, in one task

The lists say what is known, so syntax that a later DuckDB adds is safe without a change here.
"""

from __future__ import annotations

from sshmr.query import syntax
from sshmr.query.syntax import Tree

_KNOWN = {
    # COLLATE is missing: it changes which values are equal, but survives no shuffle.
    "class": """BETWEEN CASE CAST COLUMN_REF COMPARISON CONJUNCTION CONSTANT FUNCTION LAMBDA
        OPERATOR POSITIONAL_REFERENCE STAR SUBQUERY TYPE WINDOW""",
    "join_type": "INNER LEFT RIGHT FULL SEMI ANTI",
    "ref_type": "REGULAR CROSS NATURAL ASOF POSITIONAL",
    "setop_type": "UNION UNION_BY_NAME EXCEPT INTERSECT",
    "subquery_type": "SCALAR EXISTS NOT_EXISTS ANY",
    "aggregate_handling": "STANDARD_HANDLING FORCE_AGGREGATES",
}
_VALUES = {field: frozenset(values.split()) for field, values in _KNOWN.items()}
_UNKNOWN_FIELDS = ("at_clause", "ranking_expression")
# Others, such as histogram(t, a) and query_table('t'), can name a table in their arguments.
_TABLE_FUNCTIONS = ("unnest", "range", "generate_series", "repeat", "json_each", "json_tree")


def is_understood(query: Tree) -> bool:
    return all(map(_is_known, syntax.walk(query)))


def _is_known(node: Tree) -> bool:
    if syntax.is_table(node, "TABLE_FUNCTION"):
        return syntax.function_name(node["function"]) in _TABLE_FUNCTIONS
    return not any(map(node.get, _UNKNOWN_FIELDS)) and all(
        node[field] in _VALUES[field] for field in _VALUES.keys() & node.keys()
    )
