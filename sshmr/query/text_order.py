"""Refuses to order text that stands for numbers or times: as text, 9 is greater than 100.

DuckDB's binder follows such a column through aliases, ordinals, subqueries and functions. The
query is bound once more, and never run, with a collation on the column as a marker:

    SELECT max(nullif(ms, 'N/A')) FROM (SELECT NULL::VARCHAR COLLATE nfc AS ms)

The bound plan then shows the marker in the type of every value that comes from the column.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sshmr.errors import UsageError
from sshmr.query import syntax
from sshmr.query.binder import Binder
from sshmr.query.syntax import Tree
from sshmr.query.tables.base import InputTable
from sshmr.worker.sql.quoting import literal, name

_MARKER = "nfc"
_BY_SIZE = (
    *(f"COMPARE_{side}THAN{equal}" for side in ("LESS", "GREATER") for equal in ("", "OREQUALTO")),
    "COMPARE_BETWEEN",
    "COMPARE_NOT_BETWEEN",
)
_ORDERS_ARGUMENT = {
    **dict.fromkeys(("min", "max", "median", "quantile", "quantile_disc"), slice(1)),
    **dict.fromkeys(("list_sort", "list_reverse_sort", "list_grade_up", "grade_up"), slice(1)),
    **dict.fromkeys(("array_sort", "array_reverse_sort", "array_grade_up"), slice(1)),
    **dict.fromkeys(("least", "greatest", "create_sort_key"), slice(None)),
}
_ORDERS_SECOND = ("arg_min", "arg_max", "argmin", "argmax", "min_by", "max_by")
_AGGREGATES_LIST = ("list_aggr", "array_aggr", "aggregate")


class _Suspect(NamedTuple):
    table: InputTable
    path: tuple[str, ...]


def refuse_misleading_order(binder: Binder, query: Tree, tables: Sequence[InputTable]) -> None:
    suspects = [_Suspect(table, path) for table in tables for path in table.unordered]
    if not suspects:
        return
    mentioned = syntax.mentioned_names(query)
    suspects.sort(key=lambda suspect: suspect.path[-1].lower() not in mentioned)
    query = syntax.rewrite(query, _unmark_casts)
    types = [binder.describe(f"SELECT {_value(s.path)} FROM {s.table.name}") for s in suspects]
    # JSON takes no collation, and needs none: its own type shows.
    as_json = [s for s, (column,) in zip(suspects, types, strict=True) if column.type == "JSON"]
    as_text = [suspect for suspect in suspects if suspect not in as_json]
    ordered = _ordered_types(binder, query, as_text)
    if as_json and '"JSON"' in ordered:
        raise _refusal(as_json[0])
    if _MARKER in ordered:
        for suspect in as_text:
            if _MARKER in _ordered_types(binder, query, [suspect]):
                raise _refusal(suspect)


def orders_unproven(binder: Binder, query: Tree, table: InputTable) -> bool:
    """Whether the query orders text that values past the sample could make misleading."""
    suspects = [_Suspect(table, path) for path in table.unproven]
    query = syntax.rewrite(query, _unmark_casts)
    return bool(suspects) and _MARKER in _ordered_types(binder, query, suspects)


def _refusal(suspect: _Suspect) -> UsageError:
    column = ".".join(filter(None, suspect.path))
    return UsageError(
        f"{column} would be compared as text, because {suspect.table.unordered[suspect.path]}",
        next=f"if that is meant, write {column}::VARCHAR",
    )


def _unmark_casts(node: Tree) -> Tree | None:
    """Removes the marker wherever the query asks for text, by a cast or a collation."""
    is_cast = syntax.is_a(node, "CAST") and node["type_expr"].get("type_name", "").upper() in (
        "VARCHAR",
        "TEXT",
        "STRING",
    )
    if not (is_cast or syntax.is_a(node, "COLLATE")):
        return None
    inner = syntax.rewrite_children(node, _unmark_casts)
    text = {**(inner if is_cast else inner["child"]), "alias": ""}
    return {**syntax.call("decode", syntax.call("encode", text)), "alias": node["alias"]}


def _value(path: Sequence[str]) -> str:
    return name(path[0]) + "".join(f"[{literal(field) if field else 1}]" for field in path[1:])


def _marked(path: Sequence[str], depth: int = 1) -> str:
    """The column, with the marker on the text at the end of the path."""
    value = _value(path[:depth])
    if depth == len(path):
        return f"{value} COLLATE {_MARKER}"
    inner = _marked(path, depth + 1)
    return (
        f"struct_update({value}, {name(path[depth])} := {inner})" if path[depth] else f"[{inner}]"
    )


def _ordered_types(binder: Binder, query: Tree, marked: Sequence[_Suspect]) -> str:
    """The types of all that the query orders, as JSON. A query that cannot be bound orders all."""
    sources = {suspect.table.name: f"main.{suspect.table.name}" for suspect in marked}
    for table, path in marked:
        replaced = f"{_marked(path)} AS {name(path[0])}"
        sources[table.name] = f"(SELECT * REPLACE ({replaced}) FROM {sources[table.name]})"
    sql = f"FROM ({binder.render(query)})"
    if sources:
        views = (f"{table} AS NOT MATERIALIZED (FROM {rows})" for table, rows in sources.items())
        sql = f"WITH {', '.join(views)} {sql}"
    plan = binder.value(f"json_serialize_plan({literal(sql)}, optimize := false)")
    if plan["error"]:
        return f'{_MARKER} "JSON"'
    operands = (operand for node in syntax.walk(plan) for operand in _ordered_operands(node))
    return json.dumps([_marks(operand) for operand in operands])


def _marks(operand: Tree) -> list[str]:
    """Its collations and type aliases. Where DuckDB has applied the collation, a call shows it."""
    marks = [_function(operand)]
    for node in syntax.walk(operand.get("return_type", {})):
        marks += (node[field] for field in ("collation", "alias") if node.get(field))
    return marks


def _function(node: Tree) -> str:
    return str(node["qname"]["path"][-1]) if "qname" in node else ""


def _ordered_operands(node: Tree) -> Iterator[Tree]:
    """The expressions whose order this node of a bound plan depends on."""
    function, arguments = _function(node), node.get("children", [])
    if "null_order" in node and "expression" in node:
        yield node["expression"]
    elif node.get("comparison") in _BY_SIZE:
        yield from syntax.children(node)
    elif node.get("type") in _BY_SIZE:
        yield from arguments
    elif function.startswith(_ORDERS_SECOND):
        yield from arguments[1:2]
    elif function.startswith(_AGGREGATES_LIST):
        if str(arguments[1].get("value", {}).get("value")).lower() in _ORDERS_ARGUMENT:
            yield arguments[0]
    elif function in _ORDERS_ARGUMENT:
        yield from arguments[_ORDERS_ARGUMENT[function]]
