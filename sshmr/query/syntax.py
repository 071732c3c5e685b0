"""DuckDB's syntax trees, as `json_serialize_sql` gives them, and ways to walk and build them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

# DuckDB defines these trees, and sshmr passes on every field that it does not know.
Tree = dict[str, Any]

_NO_MEANING = ("query_location", "query_location_length", "alias")


def children(tree: Any) -> Iterator[Tree]:
    for value in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(value, dict):
            yield value
        elif isinstance(value, list):
            yield from children(value)


def walk(tree: Any, into_queries: bool = True) -> Iterator[Tree]:
    """The tree's nodes, parents first. `tree` may be a list of trees."""
    pending = [tree] if isinstance(tree, dict) else list(children(tree))[::-1]
    while pending:
        yield (node := pending.pop())
        pending += [c for c in children(node) if into_queries or not is_query(c)][::-1]


def nesting(tree: Tree) -> int:
    """How many expressions lie inside one another, at most."""
    deepest, pending = 0, [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        deepest = max(deepest, depth)
        pending += [(child, depth + ("class" in child)) for child in children(node)]
    return deepest


def rewrite(tree: Any, replace: Callable[[Tree], Tree | None]) -> Any:
    """A copy in which `replace` has had its way. Where it returns None, the walk goes deeper."""
    if isinstance(tree, list):
        return [rewrite(item, replace) for item in tree]
    if not isinstance(tree, dict):
        return tree
    return replace(tree) or rewrite_children(tree, replace)


def rewrite_children(node: Tree, replace: Callable[[Tree], Tree | None]) -> Tree:
    return {key: rewrite(value, replace) for key, value in node.items()}


def fingerprint(tree: Any) -> str:
    """Equal for expressions that are written alike."""

    def strip(node: Tree) -> Tree | None:
        if "class" not in node:
            return None
        return rewrite_children({k: v for k, v in node.items() if k not in _NO_MEANING}, strip)

    return json.dumps(rewrite(tree, strip), sort_keys=True)


def is_query(node: Tree) -> bool:
    return "cte_map" in node


def is_a(node: Tree, expression_class: str) -> bool:
    return node.get("class") == expression_class


def is_table(node: Tree, kind: str) -> bool:
    return "class" not in node and node.get("type") == kind


def function_name(node: Tree) -> str | None:
    return node["function_name"].lower() if is_a(node, "FUNCTION") else None


def arguments(call: Tree) -> list[Tree]:
    return [argument["expression"] for argument in call["arguments"]]


def integer(node: Tree | None) -> int | None:
    """The value of a whole number that is written as such."""
    if node and is_a(node, "CONSTANT") and node["literal"]["kind"] == "INTEGER":
        return int(node["literal"]["text"])
    return None


def constant_text(node: Tree) -> str:
    """Returns a constant of a query or of a bound plan as text, or "" for any other node."""
    if node.get("type") != "VALUE_CONSTANT":
        return ""
    return str(node["literal"].get("text") if "literal" in node else node["value"].get("value"))


def bound_call(node: Tree) -> tuple[str, str]:
    """Returns the function and the bare type of a bound plan's node. Each may be empty."""
    result = node["value"]["type"] if constant_text(node) else node.get("return_type", {})
    return node["qname"]["path"][-1] if "qname" in node else "", result.get("id", "")


def bare_column(node: Tree) -> str | None:
    names = node["column_names"] if is_a(node, "COLUMN_REF") else []
    return names[0] if len(names) == 1 else None


def conjuncts(condition: Tree | None) -> list[Tree]:
    if condition is None:
        return []
    if condition["type"] == "CONJUNCTION_AND":
        return [part for child in condition["children"] for part in conjuncts(child)]
    return [condition]


def mentioned_names(tree: Any) -> set[str]:
    """In lower case, every name that could stand for a column."""
    names: list[str] = []
    for node in walk(tree):
        names += node.get("column_names", ())
        names += node.get("using_columns", ())
        if is_a(node, "FUNCTION"):
            names += node["qualified_name"]["path"][:-1]  # as in url.lower()
    return {name.lower() for name in names}


def bare_names(tree: Any) -> set[str]:
    """In lower case, the names that stand alone. A table's alias does so for its whole row."""
    names: list[str] = []
    for node in walk(tree):
        names.append(bare_column(node) or "")
        if is_a(node, "FUNCTION"):
            names += node["qualified_name"]["path"][-2:-1]
    return {name.lower() for name in names if name}


def leaves(table: Tree) -> Iterator[Tree]:
    """The tables of a FROM clause, from left to right."""
    if is_table(table, "JOIN"):
        yield from leaves(table["left"])
        yield from leaves(table["right"])
    else:
        yield table


def column(*names: str) -> Tree:
    return {"class": "COLUMN_REF", "type": "COLUMN_REF", "alias": "", "column_names": list(names)}


def call(function: str, *values: Tree) -> Tree:
    return {
        "class": "FUNCTION",
        "type": "FUNCTION",
        "function_name": function,
        "qualified_name": {"path": [function]},
        "arguments": [{"name": "", "expression": value} for value in values],
        "order_bys": {"type": "ORDER_MODIFIER", "orders": []},
    }


def equality(left: Tree, right: Tree) -> Tree:
    return {"class": "COMPARISON", "type": "COMPARE_EQUAL", "left": left, "right": right}


def star() -> Tree:
    return {"class": "STAR", "type": "STAR", "relation_name": "", "columns": False}


def table(name: str, like: Tree | None = None, alias: str = "") -> Tree:
    """A reference to `name`, with the aliases and the sample of the reference that it replaces."""
    like = like or {}
    return {
        "type": "BASE_TABLE",
        "table_name": name,
        "qualified_name": {"path": [name]},
        "alias": like.get("alias") or alias,
        "column_name_alias": like.get("column_name_alias", []),
        "sample": like.get("sample"),
    }


def select(items: list[Tree], source: Tree | None = None) -> Tree:
    return {
        "type": "SELECT_NODE",
        "modifiers": [],
        "cte_map": {"map": []},
        "select_list": items,
        "from_table": source or {"type": "EMPTY"},
        "aggregate_handling": "STANDARD_HANDLING",
    }
