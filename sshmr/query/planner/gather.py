"""The plan that is always right: the query runs in one task, over all the rows that it needs.

FROM a POSITIONAL JOIN b WHERE a.x > 0   ->   the same, over the gathered a and b
"""

from collections.abc import Callable, Iterator
from contextlib import suppress

from sshmr.query import syntax
from sshmr.query.binder import Rejected
from sshmr.query.planner.builder import Builder
from sshmr.query.planner.functions import has_aggregate, is_volatile
from sshmr.query.planner.relations import (
    AS_WRITTEN,
    Place,
    Relation,
    Rewrite,
    Term,
    Undistributable,
)
from sshmr.query.syntax import Tree


def gather(
    builder: Builder, query: Tree, plan: Callable[[Tree], Relation] | None, why: str
) -> Relation:
    """With `plan`, each subquery that stands alone is planned, and only its result is gathered."""
    if plan and _works_row_by_row(builder, query):
        (source,) = builder.referenced(query)
        return builder.query(builder.binder.render(query), [source], source.place)
    mentioned = syntax.mentioned_names(query)

    def inside(owner: Tree) -> Tree:
        def replace(node: Tree) -> Tree | None:
            if syntax.is_query(node):
                if plan and builder.referenced(node):
                    with suppress(Rejected, Undistributable):  # it refers to the query around it
                        relation = builder.whole(plan(node), why)
                        return syntax.select([syntax.star()], syntax.table(relation.name))
                return inside(node)
            if syntax.is_table(node, "BASE_TABLE") and builder.referenced(node):
                relation = builder.whole(_needed(builder, owner, node, mentioned), why)
                return syntax.table(relation.name, node)
            return None

        return syntax.rewrite_children(owner, replace)

    gathered = inside(query)
    inputs = builder.referenced(gathered)
    anywhere = all(relation.place is Place.ANYWHERE for relation in inputs)
    place = Place.ANYWHERE if anywhere and not is_volatile(query) else Place.SINGLE
    result = builder.query(builder.binder.render(gathered), inputs, place)
    result.note = AS_WRITTEN if inputs else ""
    return result


def _works_row_by_row(builder: Builder, query: Tree) -> bool:
    if query["type"] != "SELECT_NODE" or not syntax.is_table(query["from_table"], "BASE_TABLE"):
        return False
    if query["modifiers"] or query.get("group_sets") or query.get("having") or has_aggregate(query):
        return False
    if query["aggregate_handling"] != "STANDARD_HANDLING" or query["cte_map"]["map"]:
        return False
    if any(n.get("class") in ("WINDOW", "SUBQUERY") or n.get("sample") for n in syntax.walk(query)):
        return False
    return any(relation.is_spread for relation in builder.referenced(query))


def _needed(builder: Builder, owner: Tree, table: Tree, mentioned: set[str]) -> Relation:
    """The rows and columns of `table` that the SELECT `owner` can see."""
    (relation,) = builder.referenced(table)
    if not relation.is_spread or table["column_name_alias"] or "from_table" not in owner:
        return relation
    is_filterable = any(table is other for other in _filterable(owner["from_table"]))
    if Rewrite.FILTER in builder.rewrites and is_filterable and not owner.get("sample"):
        relation = _filtered(builder, owner, table, mentioned)
    if _sees_all_columns(owner, table):
        return relation
    return builder.keep(relation, mentioned)


def _filtered(builder: Builder, owner: Tree, table: Tree, mentioned: set[str]) -> Relation:
    """The table after those of the SELECT's conditions that concern it alone."""
    (relation,) = builder.referenced(table)
    conditions = [
        builder.binder.render_expression(condition)
        for condition in syntax.conjuncts(owner.get("where_clause"))
        if _stands_alone(builder, table, condition)
    ]
    if not conditions:
        return relation
    written = builder.binder.render(syntax.select([syntax.star()], table))
    clauses = written.removeprefix("SELECT * ") + " WHERE " + " AND ".join(conditions)
    as_struct = table["alias"].lower() in syntax.bare_names(owner)
    uses = frozenset(name for name in relation.names if as_struct or name.lower() in mentioned)
    return builder.step([relation], relation.terms(), Term(clauses, uses), relation.place)


def _filterable(table: Tree) -> Iterator[Tree]:
    """The tables whose rows reach the WHERE clause as they are."""
    if table.get("sample"):
        return
    if not syntax.is_table(table, "JOIN"):
        yield table
    elif table["ref_type"] in ("REGULAR", "CROSS") and not table["alias"]:
        if table["join_type"] in ("INNER", "LEFT", "SEMI", "ANTI"):
            yield from _filterable(table["left"])
        if table["join_type"] == "INNER" and not table["using_columns"]:
            yield from _filterable(table["right"])


def _stands_alone(builder: Builder, table: Tree, condition: Tree) -> bool:
    classes = {node.get("class") for node in syntax.walk(condition)}
    if is_volatile(condition) or classes & {"SUBQUERY", "STAR", "POSITIONAL_REFERENCE"}:
        return False
    (relation,) = builder.referenced(table)
    own = {name.lower() for name in relation.names}
    alias = table["alias"].lower()
    references = (n["column_names"] for n in syntax.walk(condition) if syntax.is_a(n, "COLUMN_REF"))
    if not all(names[0].lower() in own or names[0].lower() == alias for names in references):
        return False
    try:
        builder.binder.describe(builder.binder.render(syntax.select([condition], table)))
    except Rejected:
        return False
    return True


def _sees_all_columns(owner: Tree, table: Tree) -> bool:
    for node in syntax.walk(owner, into_queries=False):
        if (
            node.get("class") in ("STAR", "POSITIONAL_REFERENCE")
            or node.get("ref_type") == "NATURAL"
        ):
            return True
        if syntax.is_table(node, "PIVOT") or (syntax.is_table(node, "JOIN") and node["alias"]):
            return True
    return table["alias"].lower() in syntax.bare_names(owner)
