"""How a query refers to columns, as far as its text shows before any table is known."""

from collections.abc import Iterator
from typing import NamedTuple

from sshmr.query import syntax
from sshmr.query.syntax import Tree

_CHOICES_OF_STAR = ("columns", "expr", "exclude_list", "qualified_exclude_list", "replace_list")


class Usage(NamedTuple):
    """What a query does with which names. All are in lower case."""

    names: set[str]  # that could stand for a column
    bare: set[str]  # whose meaning a column of that name would take over
    taken_apart: set[str]  # as err is in err.code
    as_json: set[str]  # that it hands to JSON's functions, as in err ->> 'code'
    parsed: dict[str, str]  # that it hands to strptime: the format, or "" if it hands them as is
    has_unnamed: bool  # it may use columns without naming them, as * does
    picks_unnamed: bool  # it may use a new column while it leaves out a known one
    may_mean_path: bool  # by `filename`, which is no alias and could be of only one table


def usage_of(query: Tree, table_count: int) -> Usage:
    nodes = list(syntax.walk(query))
    tables = [node for node in nodes if syntax.is_table(node, "BASE_TABLE")]
    stars = [node for node in nodes if syntax.is_a(node, "STAR")]
    safe = {id(alias) for node in nodes if "select_list" in node for alias in _safe_aliases(node)}
    exposed = syntax.rewrite(query, lambda node: syntax.star() if id(node) in safe else None)
    bare = syntax.bare_names(exposed)
    picks = any(star[field] for star in stars for field in _CHOICES_OF_STAR) or any(
        node.get("ref_type") == "NATURAL" or "show_type" in node for node in nodes
    )
    has_unnamed = any(t["alias"].lower() in bare or t["column_name_alias"] for t in tables) or any(
        node.get("type") in ("STAR", "POSITIONAL_REFERENCE", "PIVOT") for node in nodes
    )
    excluded = {column.lower() for star in stars for column in star["exclude_list"]}
    subscripts = [node["children"] for node in nodes if node.get("type") == "ARRAY_EXTRACT"]
    dotted = [node["column_names"] for node in nodes if syntax.is_a(node, "COLUMN_REF")]
    keys = {syntax.constant_text(key).lower() for _, key in subscripts}
    handed = list(_handed_on(nodes))
    return Usage(
        names=syntax.mentioned_names(query) | excluded | keys,
        bare=bare,
        taken_apart={part.lower() for parts in dotted for part in parts[:-1]}
        | syntax.mentioned_names([whole for whole, _ in subscripts]),
        as_json={name for name, written in handed if written is None},
        parsed={name: written for name, written in handed if written is not None},
        has_unnamed=has_unnamed or picks,
        picks_unnamed=picks,
        may_mean_path=table_count == 1
        and all(node.get("alias", "").lower() != "filename" for node in nodes),
    )


def _safe_aliases(select: Tree) -> Iterator[Tree]:
    """Yields the uses of aliases that a new column could not take over.

    In ORDER BY an alias wins. In GROUP BY the column would, but would leave the alias's own
    expression ungrouped, so that the query had no other answer.
    """
    aliases = {item["alias"]: syntax.mentioned_names(item) for item in select["select_list"]}
    groups = select["group_expressions"]
    orders = (order["expression"] for one in select["modifiers"] for order in one.get("orders", ()))
    yield from (order for order in orders if syntax.bare_column(order) in aliases)
    grouped = syntax.mentioned_names(groups)
    yield from (one for one in groups if aliases.get(syntax.bare_column(one), set()) - grouped)


def _handed_on(nodes: list[Tree]) -> Iterator[tuple[str, str | None]]:
    """Yields the names that reach JSON's functions, with None, or strptime, with its format."""
    aliased = [node for node in nodes if "class" in node and node["alias"]]
    for node in nodes:
        function, written = syntax.function_name(node) or "", None
        if function.endswith("strptime") and len(node["arguments"]) == 2:
            text, formats = syntax.arguments(node)
            operands = [text]
            written = "" if syntax.is_a(text, "COLUMN_REF") else syntax.constant_text(formats)
        elif function == "->>" or "json" in function:
            operands = syntax.arguments(node)
        elif syntax.is_a(node, "LAMBDA"):  # as -> is parsed
            operands = [node["lhs"]]
        elif node.get("type_expr", {}).get("type_name", "").upper() == "JSON":
            operands = [node["child"]]
        else:
            continue
        names = syntax.mentioned_names(operands)
        names |= syntax.mentioned_names([one for one in aliased if one["alias"].lower() in names])
        yield from ((name, written) for name in names)
