"""How a query refers to columns, as far as its text shows before any table is known."""

from __future__ import annotations

import re
from dataclasses import dataclass

from sshmr.query import syntax
from sshmr.query.syntax import Tree

_CHOICES_OF_STAR = ("columns", "expr", "exclude_list", "qualified_exclude_list", "replace_list")


@dataclass(frozen=True)
class Usage:
    """All names are in lower case."""

    names: set[str]  # that could stand for a column
    bare: set[str]  # whose meaning a column of that name would take over
    taken_apart: set[str]  # that are only used as JSON, as in err.code or err ->> 'code'
    has_unnamed: bool  # it may use columns without naming them, as * does
    picks_unnamed: bool  # it may use a new column while it leaves out a known one
    may_mean_path: bool  # by `filename`, which is no alias and could be of only one table
    has_iso_date: bool  # among its constants
    wants_instants: bool = False  # a time without a zone is to be put in its host's zone


def usage_of(query: Tree, table_count: int) -> Usage:
    nodes = list(syntax.walk(query))
    tables = [node for node in nodes if syntax.is_table(node, "BASE_TABLE")]
    stars = [node for node in nodes if syntax.is_a(node, "STAR")]
    bare = syntax.bare_names(syntax.rewrite(query, _without_safe_aliases))
    picks = any(star[field] for star in stars for field in _CHOICES_OF_STAR) or any(
        node.get("ref_type") == "NATURAL" or "show_type" in node for node in nodes
    )
    has_unnamed = any(t["alias"].lower() in bare or t["column_name_alias"] for t in tables) or any(
        node.get("type") in ("STAR", "POSITIONAL_REFERENCE", "PIVOT") for node in nodes
    )
    excluded = {column.lower() for star in stars for column in star["exclude_list"]}
    texts = (str(n["literal"].get("text")) for n in nodes if syntax.is_a(n, "CONSTANT"))
    return Usage(
        names=syntax.mentioned_names(query) | excluded,
        bare=bare,
        taken_apart=_taken_apart(nodes),
        has_unnamed=has_unnamed or picks,
        picks_unnamed=picks,
        may_mean_path=table_count == 1
        and all(node.get("alias", "").lower() != "filename" for node in nodes),
        has_iso_date=any(re.match(r"\d{4}-\d\d", text) for text in texts),
    )


def _without_safe_aliases(node: Tree) -> Tree | None:
    """Drops the aliases that a new column could not take over.

    In ORDER BY an alias wins. In GROUP BY the column would, but would leave the alias's own
    expression ungrouped, so that the query had no other answer.
    """
    if node.get("type") != "SELECT_NODE":
        return None
    aliases = {item["alias"]: syntax.mentioned_names(item) for item in node["select_list"]}
    orders = [order["expression"] for one in node["modifiers"] for order in one.get("orders", ())]
    groups = node["group_expressions"]
    grouped = syntax.mentioned_names(groups)
    kept = [order for order in orders if syntax.bare_column(order) not in aliases]
    kept += (one for one in groups if aliases.get(syntax.bare_column(one), set()) <= grouped)
    kept += (one for one in node["modifiers"] if "orders" not in one)
    rest = {**node, "modifiers": kept, "group_expressions": []}
    return syntax.rewrite_children(rest, _without_safe_aliases)


def _taken_apart(nodes: list[Tree]) -> set[str]:
    operands: set[int] = set()
    tested: set[int] = set()
    for node in nodes:
        if (syntax.function_name(node) or "").startswith(("->", "json_")):
            operands.update(map(id, syntax.arguments(node)[:1]))
        elif node.get("type") in ("LAMBDA", "ARRAY_EXTRACT", "STRUCT_EXTRACT"):
            operands.add(id(next(syntax.children(node))))
        elif node.get("type") in ("OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL"):
            tested.add(id(node["children"][0]))
    apart: set[str] = set()
    whole: set[str] = set()
    for node in nodes:
        if syntax.is_a(node, "COLUMN_REF"):
            *outer, last = (part.lower() for part in node["column_names"])
            apart.update(outer)
            if id(node) not in tested:
                (apart if id(node) in operands else whole).add(last)
    return apart - whole
