"""How a query refers to columns, as far as its text shows before any table is known."""

from collections.abc import Iterator

from sshmr.query import syntax
from sshmr.query.syntax import Tree

_CHOICES_OF_STAR = ("columns", "expr", "exclude_list", "qualified_exclude_list", "replace_list")


class Usage:
    """What a query does with which names. All are in lower case."""

    def __init__(self, query: Tree, table_count: int) -> None:
        nodes = list(syntax.walk(query))
        tables = [node for node in nodes if syntax.is_table(node, "BASE_TABLE")]
        stars = [node for node in nodes if syntax.is_a(node, "STAR")]
        excluded = {column.lower() for star in stars for column in star["exclude_list"]}
        subscripts = [node["children"] for node in nodes if node.get("type") == "ARRAY_EXTRACT"]
        keys = {syntax.constant_text(key).lower() for _, key in subscripts}
        self.names = syntax.mentioned_names(query) | excluded | keys  # that could be columns
        safe = {id(use) for node in nodes if "select_list" in node for use in _safe_aliases(node)}
        exposed = syntax.rewrite(query, lambda node: syntax.star() if id(node) in safe else None)
        self.bare = syntax.bare_names(exposed)  # whose meaning such a column would take over
        dotted = [node["column_names"] for node in nodes if syntax.is_a(node, "COLUMN_REF")]
        self.taken_apart = {part.lower() for parts in dotted for part in parts[:-1]}  # as err.code
        self.taken_apart |= syntax.mentioned_names([whole for whole, _ in subscripts])
        handed = list(_handed_on(nodes))
        self.as_json = {name for name, form in handed if form is None}  # as in err ->> 'code'
        # Those that it hands to strptime: the format, or "" if it hands them as they are.
        self.parsed = {name: form for name, form in handed if form is not None}
        # It may use a new column while it leaves out a known one.
        self.picks_unnamed = any(star[key] for star in stars for key in _CHOICES_OF_STAR) or any(
            node.get("ref_type") == "NATURAL" or "show_type" in node for node in nodes
        )
        self.has_unnamed = (  # it may use columns without naming them, as * does
            self.picks_unnamed
            or any(t["alias"].lower() in self.bare or t["column_name_alias"] for t in tables)
            or any(node.get("type") in ("STAR", "POSITIONAL_REFERENCE", "PIVOT") for node in nodes)
        )
        aliases = {node.get("alias", "").lower() for node in nodes}
        self.may_mean_path = table_count == 1 and "filename" not in aliases  # by `filename`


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
