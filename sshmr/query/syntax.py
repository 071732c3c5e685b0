"""DuckDB's syntax trees, as `json_serialize_sql` gives them, and ways to walk and build them."""

import json
from collections.abc import Callable, Iterator
from itertools import chain, filterfalse
from typing import Any

# DuckDB defines these trees, and sshmr passes on every field that it does not know.
Tree = dict[str, Any]
Names = frozenset[str]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NESTED = (dict, list)
_NO_MEANING = ("query_location", "query_location_length", "alias")


def children(tree: Any) -> list[Tree]:
    found = []
    for value in tree.values() if type(tree) is dict else tree:
        if type(value) is dict:
            found.append(value)
        elif type(value) is list and value:
            found += children(value)
    return found


def walk(tree: Any, into_queries: bool = True) -> Iterator[Tree]:
    """Yields the tree's nodes, parents first. `tree` may be a list of trees."""
    pending = [tree] if isinstance(tree, dict) else children(tree)[::-1]
    while pending:
        yield (node := pending.pop())
        below = reversed(children(node))
        pending.extend(below if into_queries else filterfalse(is_query, below))


def classes(tree: Any, into_queries: bool = True) -> set[str]:
    """Returns the classes of the expressions in the tree."""
    return {node["class"] for node in walk(tree, into_queries) if "class" in node}


def nesting(tree: Tree) -> int:
    """Returns how many expressions lie inside one another, at most."""
    return ("class" in tree) + max(map(nesting, children(tree)), default=0)


def rewrite(tree: Any, replace: Callable[[Tree], Tree | None]) -> Any:
    """Returns a copy with each node passed through `replace`, which gives None to go deeper."""
    if type(tree) is dict:
        return replace(tree) or rewrite_children(tree, replace)
    return [rewrite(item, replace) for item in tree] if type(tree) is list else tree


def rewrite_children(node: Tree, replace: Callable[[Tree], Tree | None]) -> Tree:
    return {k: rewrite(v, replace) if type(v) in _NESTED else v for k, v in node.items()}


def rewrite_in_scope(
    node: Tree, replace: Callable[[Tree, Names], Tree | None], ctes: Names = frozenset()
) -> Tree:
    """As `rewrite`, but `replace` also gets the CTEs that the node can see, in lower case."""
    if not is_query(node):
        new = replace(node, ctes)
        return new or rewrite_children(node, lambda child: rewrite_in_scope(child, replace, ctes))
    entries = []
    for entry in node["cte_map"]["map"]:  # each sees the earlier ones
        entries.append(rewrite_in_scope(entry, replace, ctes))
        ctes |= {entry["key"].lower()}
    if "cte_name" in node:  # a recursive one sees itself
        ctes |= {node["cte_name"].lower()}
    rest = {key: value for key, value in node.items() if key != "cte_map"}
    return {**node, **rewrite_in_scope(rest, replace, ctes), "cte_map": {"map": entries}}


def with_aliases(tree: Tree, render: Callable[[Tree], str], changes: Callable[[Tree], bool]) -> Any:
    """Gives its text as an alias to each selected item with a node that a later rewrite `changes`.

    DuckDB names such a column after its text, which is to stay the user's own.
    """
    named = rewrite_children(tree, lambda node: with_aliases(node, render, changes))
    for old, new in zip(tree.get("select_list", ()), named.get("select_list", ()), strict=True):
        if any(map(changes, walk(old))) and "STAR" not in classes(old, into_queries=False):
            new["alias"] = old["alias"] or render(old)
    return named


def fingerprint(tree: Any) -> str:
    """Returns a text that is equal for expressions that are written alike."""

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
    """Returns the value of a whole number that is written as such."""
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
    if condition and condition["type"] == "CONJUNCTION_AND":
        return [part for child in condition["children"] for part in conjuncts(child)]
    return [condition] if condition else []


def conjunction(parts: list[Tree]) -> Tree:
    whole = {"class": "CONJUNCTION", "type": "CONJUNCTION_AND", "children": parts}
    return whole if len(parts) > 1 else parts[0]


def mentioned_names(tree: Any) -> set[str]:
    """Returns, in lower case, every name that could stand for a column."""
    names: list[str] = []
    for node in walk(tree):
        names += node.get("column_names", ())
        names += node.get("using_columns", ())
        if is_a(node, "FUNCTION"):
            names += node["qualified_name"]["path"][:-1]  # as in url.lower()
    return {name.lower() for name in names}


def bare_names(tree: Any) -> set[str]:
    """In lower case, the names that stand alone. A table's alias does so for its whole row."""
    nodes = list(walk(tree))
    receivers = (node["qualified_name"]["path"][-2:-1] for node in nodes if is_a(node, "FUNCTION"))
    return {name.lower() for name in chain(map(bare_column, nodes), *receivers) if name}


def leaves(table: Tree) -> list[Tree]:
    """Returns the tables of a FROM clause, from left to right."""
    return leaves(table["left"]) + leaves(table["right"]) if is_table(table, "JOIN") else [table]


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


# What the planner must know of DuckDB's functions. Asking DuckDB would double the planning time,
# so a test compares these lists with its catalogue.

# The same function combines the partial results.
SELF_COMBINING = _names("sum min max bool_and bool_or bit_and bit_or bit_xor any_value")
# Their partial states are a few numbers, which DuckDB can export and combine.
WITH_STATE = _names(
    """avg mean favg fsum kahan_sum sumkahan product stddev stddev_pop stddev_samp var_pop var_samp
    variance sem skewness kurtosis kurtosis_pop corr covar_pop covar_samp regr_avgx regr_avgy
    regr_count regr_intercept regr_r2 regr_slope regr_sxx regr_sxy regr_syy
    approx_count_distinct"""
)
BY_EXTREME = {
    **dict.fromkeys(_names("arg_max argmax max_by"), "max"),
    **dict.fromkeys(_names("arg_min argmin min_by"), "min"),
}
# Their result depends only on how often each value occurs.
BY_VALUE = _names(
    """approx_quantile entropy histogram mad median mode quantile quantile_cont quantile_disc
    reservoir_quantile"""
)
_OTHER_AGGREGATES = _names(
    """approx_top_k arbitrary arg_max_null arg_max_nulls_last arg_min_null
    arg_min_nulls_last array_agg bitstring_agg combine_aggr count count_if count_star countif
    decimal_average first group_concat histogram_exact last list listagg lttb string_agg
    sum_no_overflow variant_group_object percentile_cont percentile_disc
    geomean geometric_mean wavg weighted_avg json_group_array json_group_object
    json_group_structure variant_group_array"""
)
AGGREGATES = SELF_COMBINING.union(WITH_STATE, BY_EXTREME, BY_VALUE, _OTHER_AGGREGATES)
UNNESTING = _names("unnest unlist generate_subscripts regexp_split_to_table")
VOLATILE = _names(
    """current_connection_id current_query current_query_id current_transaction_id currval error
    gen_random_uuid nextval random setseed setval sleep_ms stats uuid uuidv4 uuidv7 vector_type
    write_log pg_sleep"""
)
# Written without brackets, so they parse as columns.
KEYWORDS = _names(
    """current_catalog current_date current_role current_schema current_time current_timestamp
    current_user localtime localtimestamp session_user user"""
)


def is_aggregate(node: Tree) -> bool:
    return function_name(node) in AGGREGATES or node.get("type") == "GROUPING_FUNCTION"


def has_aggregate(tree: Any) -> bool:
    return any(map(is_aggregate, walk(tree, into_queries=False)))


def has_unnest(tree: Any) -> bool:
    return any(function_name(node) in UNNESTING for node in walk(tree, into_queries=False))


def is_volatile(tree: Any) -> bool:
    """Whether evaluating it twice could give two results."""
    return any(function_name(node) in VOLATILE or node.get("sample") for node in walk(tree))
