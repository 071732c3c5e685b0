"""The plan that is always right: the query runs in one task, over all the rows that it needs.

FROM a POSITIONAL JOIN b WHERE a.x > 0   ->   the same, over the gathered a and b
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from sshmr.query import syntax
from sshmr.query.binder import Rejected
from sshmr.query.planner import relations
from sshmr.query.planner.builder import Builder
from sshmr.query.planner.relations import Place, Relation, Rewrite, Term, Undistributable
from sshmr.query.syntax import Tree, has_aggregate, is_volatile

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
_UNKNOWN_FIELDS = ("at_clause", "ranking_expression")
# Others, such as histogram(t, a) and query_table('t'), can name a table in their arguments.
_TABLE_FUNCTIONS = ("unnest", "range", "generate_series", "repeat", "json_each", "json_tree")


def unknown_syntax(query: Tree) -> str | None:
    """Returns the name of the first thing in the query that the planner does not understand.

    The lists say what is known, so syntax that a later DuckDB adds is safe without a change here.
    """
    for node in syntax.walk(query):
        unknown = [field for field in _UNKNOWN_FIELDS if node.get(field)]
        unknown += (node[f] for f in _KNOWN if f in node and node[f] not in _KNOWN[f].split())
        if syntax.is_table(node, "TABLE_FUNCTION"):
            unknown += {syntax.function_name(node["function"]) or ""} - {*_TABLE_FUNCTIONS}
        if unknown:
            return unknown[0].replace("_", " ")
    return None


def gather(builder: Builder, query: Tree, why: str, plans_parts: bool = False) -> Relation:
    """With `plans_parts`, each subquery that stands alone is planned, and its result gathered."""
    if plans_parts and _works_row_by_row(builder, query):
        (source,) = builder.referenced(query)
        return builder.query(builder.binder.render(query), [source], source.place)
    mentioned = syntax.mentioned_names(query)

    def replace(owner: Tree, node: Tree) -> Tree | None:
        if syntax.is_query(node):
            if plans_parts and builder.referenced(node):
                with suppress(Rejected, Undistributable):  # it refers to the query around it
                    relation = builder.whole(builder.plan(node), why)
                    return syntax.select([syntax.star()], syntax.table(relation.name))
            return syntax.rewrite_children(node, partial(replace, node))
        if syntax.is_table(node, "BASE_TABLE") and builder.referenced(node):
            relation = builder.whole(_needed(builder, owner, node, mentioned), why)
            return syntax.table(relation.name, node)
        return None

    gathered = syntax.rewrite_children(query, partial(replace, query))
    inputs = builder.referenced(gathered)
    anywhere = all(relation.place is Place.ANYWHERE for relation in inputs)
    place = Place.ANYWHERE if anywhere and not is_volatile(query) else Place.SINGLE
    result = builder.query(builder.binder.render(gathered), inputs, place)
    result.note = relations.AS_WRITTEN if inputs else ""
    return result


def _works_row_by_row(builder: Builder, query: Tree) -> bool:
    if query["type"] != "SELECT_NODE" or not syntax.is_table(query["from_table"], "BASE_TABLE"):
        return False
    has_groups = query.get("group_sets") or query["aggregate_handling"] != "STANDARD_HANDLING"
    has_clauses = has_groups or query.get("having") or query["modifiers"] or query["cte_map"]["map"]
    has_sample = any(node.get("sample") for node in syntax.walk(query))
    sees_others = has_aggregate(query) or syntax.classes(query) & {"WINDOW", "SUBQUERY"}
    is_spread = any(relation.is_spread for relation in builder.referenced(query))
    return is_spread and not (has_clauses or has_sample or sees_others)


def _needed(builder: Builder, owner: Tree, table: Tree, mentioned: set[str]) -> Relation:
    """Returns the rows and columns of `table` that the SELECT `owner` can see."""
    (relation,) = builder.referenced(table)
    if not relation.is_spread or table["column_name_alias"] or "from_table" not in owner:
        return relation
    is_filterable = any(table is other for other in _filterable(owner["from_table"]))
    may_filter = Rewrite.FILTER in builder.rewrites and is_filterable and not owner.get("sample")
    conditions = syntax.conjuncts(owner.get("where_clause")) if may_filter else []
    is_struct = table["alias"].lower() in syntax.bare_names(owner)
    if own := [one for one in conditions if _stands_alone(builder, relation, table, one)]:
        query = {**syntax.select([syntax.star()], table), "where_clause": syntax.conjunction(own)}
        clauses = builder.binder.render(query).removeprefix("SELECT * ")
        uses = frozenset(name for name in relation.names if is_struct or name.lower() in mentioned)
        relation = builder.step([relation], relation.terms(), Term(clauses, uses))
    sees_all_columns = is_struct or any(
        node.get("class") in ("STAR", "POSITIONAL_REFERENCE")
        or syntax.is_table(node, "PIVOT")
        or (syntax.is_table(node, "JOIN") and (node["alias"] or node["ref_type"] == "NATURAL"))
        for node in syntax.walk(owner, into_queries=False)
    )
    return relation if sees_all_columns else builder.keep(relation, mentioned)


def _filterable(table: Tree) -> Iterator[Tree]:
    """Yields the tables whose rows reach the WHERE clause as they are."""
    if table.get("sample"):
        return
    if not syntax.is_table(table, "JOIN"):
        yield table
    elif table["ref_type"] in ("REGULAR", "CROSS") and not table["alias"]:
        if table["join_type"] in ("INNER", "LEFT", "SEMI", "ANTI"):
            yield from _filterable(table["left"])
        if table["join_type"] == "INNER" and not table["using_columns"]:
            yield from _filterable(table["right"])


def _stands_alone(builder: Builder, relation: Relation, table: Tree, test: Tree) -> bool:
    """Whether the condition concerns nothing but this table."""
    if is_volatile(test) or syntax.classes(test) & {"SUBQUERY", "STAR", "POSITIONAL_REFERENCE"}:
        return False
    own = {name.lower() for name in (*relation.names, table["alias"])}
    references = (n["column_names"] for n in syntax.walk(test) if syntax.is_a(n, "COLUMN_REF"))
    if not all(names[0].lower() in own for names in references):
        return False
    with suppress(Rejected):
        builder.binder.describe(builder.binder.render(syntax.select([test], table)))
        return True
    return False
