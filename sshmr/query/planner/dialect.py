"""The part of DuckDB's dialect that the planner understands. Any other query is gathered whole.

    FROM a JOIN BY (TYPE single) b ON a.k = b.k    ->    the same, in one task

The lists say what is known, so syntax that a later DuckDB adds is safe without a change here.
"""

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


def unknown_syntax(query: Tree) -> str | None:
    """Returns the name of the first thing in the query that the planner does not understand."""
    for node in syntax.walk(query):
        unknown = [field for field in _UNKNOWN_FIELDS if node.get(field)]
        unknown += (node[f] for f in _VALUES.keys() & node.keys() if node[f] not in _VALUES[f])
        if syntax.is_table(node, "TABLE_FUNCTION"):
            unknown += {syntax.function_name(node["function"]) or ""} - {*_TABLE_FUNCTIONS}
        if unknown:
            return unknown[0].replace("_", " ")
    return None
