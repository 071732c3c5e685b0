"""Refuses to use text that stands for numbers or times in a way that would change their meaning.

DuckDB's binder follows such a column through aliases, ordinals, subqueries and functions. The
query is bound once more, and never run, with a collation on the column as a marker:

    SELECT max(nullif(ms, 'N/A')) FROM (SELECT NULL::VARCHAR COLLATE nfc AS ms)

The bound plan then shows the marker in the type of every value that comes from the column. JSON
takes no collation, and needs none, since its own type shows.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from sshmr.errors import UsageError
from sshmr.query import syntax
from sshmr.query.binder import Binder
from sshmr.query.syntax import Tree
from sshmr.query.tables.base import InputTable
from sshmr.query.tables.schema.text import ITEMS, VALUES, Doubt, FieldPath, Use, names_in
from sshmr.worker.sql.quoting import literal, name

_BY_SIZE = re.compile(r"COMPARE_((LESS|GREATER)THAN|(NOT_)?BETWEEN)")
_ORDERS_FIRST = re.compile(r"min|max|median|quantile(_disc)?|(\w+_)?grade_up|(list|array)\w*_sort")
_ORDERS_SECOND = ("arg_min", "arg_max", "argmin", "argmax", "min_by", "max_by")
_ORDERS_ALL = ("least", "greatest", "create_sort_key")
_AGGREGATES_LIST = ("list_aggr", "array_aggr", "aggregate")
# DuckDB applies the collation, by the first of these, nearly wherever it compares.
_EQUATES = ("nfc_normalize", "approx_count_distinct", "mode", "histogram", "list_distinct")
_EXTRACTS = re.compile(r"->>|json_(extract\w*|value)")
_WORD = re.compile(r"[^\W\d]\w*")
_TRUTH = re.compile(r"(?i)y(es)?|no?|t(rue)?|f(alse)?|[01]")
_COLUMNS = ("COLUMN_REF", "STAR", "POSITIONAL_REFERENCE")
_DAYS = ("DATE", "TIMESTAMP")
_HARM = {
    Use.CONVERSION: "would be converted, and perhaps rounded, without a cast",
    Use.ORDER | Use.EQUALITY | Use.TRUTH: "would be compared as text",
    Use.DATE: "cannot be taken for a date",
}


class _Suspect(NamedTuple):
    table: InputTable
    path: FieldPath
    doubt: Doubt


def check_uses_of_text(binder: Binder, query: Tree, tables: Sequence[InputTable]) -> None:
    """Refuses an unsafe use. Where later values could make one unsafe, has the maps look out."""
    query = syntax.rewrite(query, _unmark_casts)
    doubted = [_Suspect(table, *entry) for table in tables for entry in table.doubts.items()]
    suspects = [suspect for suspect in doubted if suspect.doubt.unsafe]
    suspects.sort(key=lambda s: names_in(s.path)[-1].lower() not in s.table.usage.names)
    possible = _uses(binder, query, suspects)
    for suspect in suspects:
        harms = possible & suspect.doubt.unsafe
        if harms and (harms := harms & _uses(binder, query, [suspect])):
            column = ".".join(names_in(suspect.path))
            harm = next(words for use, words in _HARM.items() if use & harms)
            value = f"{column}.KEY" if suspect.path[-1] == VALUES else column
            as_text = f"{value} ->> '$'" if suspect.doubt.is_json else f"{value}::VARCHAR"
            why = f"{column} {harm}, because {suspect.doubt.why}"
            raise UsageError(why, next=f"if text is meant, write {as_text}")
    for table in tables:
        if not (table.is_certain and table.needs_sample):
            unproven = [s for s in doubted if s.table is table and s.doubt.is_unproven]
            table.watches_text = bool(_uses(binder, query, unproven) & (Use.ORDER | Use.CONVERSION))
            if table.watches_text and not table.needs_sample:
                table.needs_sample = table.is_undecided = True


def _may_extract(node: Tree, suspect: _Suspect) -> bool:
    """Whether the node takes the suspect's key out of JSON. DuckDB parses -> as a lambda."""
    is_arrow = syntax.is_a(node, "LAMBDA") and syntax.constant_text(node["expr"])
    if not (is_arrow or _EXTRACTS.fullmatch(syntax.function_name(node) or "")):
        return False
    columns, names = syntax.mentioned_names(node), [n.lower() for n in names_in(suspect.path)]
    keys = _WORD.findall(" ".join(map(syntax.constant_text, syntax.walk(node))).lower())
    if not keys or suspect.path[-1] == VALUES:
        return names[-1] in {*columns, *keys}
    others = set(map(str.lower, suspect.table.visible_names)) - {names[0]}
    return keys[-1:] == _WORD.findall(names[-1])[-1:] and others.isdisjoint(columns)


def _unmark_casts(node: Tree) -> Tree | None:
    """Removes the marker wherever the query asks for a collation, or a type other than a date."""
    target = node.get("type_expr", {}).get("type_name", "").upper()
    if node.get("class") not in ("CAST", "COLLATE") or target.startswith(_DAYS):
        return None
    if not any(part.get("class") in _COLUMNS for part in syntax.walk(node["child"])):
        return node
    unmarked = syntax.call("hash", syntax.rewrite(node["child"], _unmark_casts))
    return {**node, "child": syntax.call("hex", unmarked)}


def _marked(value: str, steps: Sequence[str]) -> str:
    """Returns the value with the marker on the text that the steps lead to."""
    if not steps:
        return f"{value} COLLATE nfc"
    step, *rest = steps
    if step == ITEMS:
        return f"[{_marked(f'{value}[1]', rest)}]"
    if step == VALUES:
        return f"map([''], [{_marked(f'map_values({value})[1]', rest)}])"
    return f"struct_update({value}, {name(step)} := {_marked(f'{value}[{literal(step)}]', rest)})"


def _uses(binder: Binder, query: Tree, suspects: Sequence[_Suspect]) -> Use:
    """Returns what the query does with any of them. One that cannot be bound may do anything."""
    if not suspects:
        return Use.NONE
    views: dict[str, str] = {}
    for table, (column, *steps), doubt in suspects:
        if not (doubt.is_json or doubt.is_extracted):
            rows = f"({views[table.name]})" if table.name in views else f"main.{table.name}"
            replaced = f"{_marked(name(column), steps)} AS {name(column)}"
            views[table.name] = f"SELECT * REPLACE ({replaced}) FROM {rows}"
    marks, uses = {"JSON" if s.doubt.is_json else "nfc" for s in suspects}, Use.NONE

    def mark(node: Tree) -> Tree | None:
        """Marks an extraction, which would lose its column's marker."""
        if not any(_may_extract(node, suspect) for suspect in suspects):
            return None
        if syntax.function_name(node) in (None, "json_extract", "json_extract_path"):
            marks.add("JSON")
            return None
        return {**node, "class": "COLLATE", "type": "COLLATE", "child": node, "collation": "nfc"}

    plan = binder.plan(syntax.rewrite(query, mark), views)
    if plan["error"]:
        return ~Use.NONE
    truths = suspects[0].doubt.truths if len(suspects) == 1 else ()
    for node in syntax.walk(plan):
        for use, operands in _operands(node, truths):
            if any(marks & _marks(operand) for operand in operands):
                uses |= use
    return uses


def _marks(operand: Tree) -> set[str]:
    """Returns the collations and aliases in its type."""
    parts = syntax.walk(operand.get("return_type", {}))
    return {part[field] for part in parts for field in ("collation", "alias") if field in part}


def _operands(node: Tree, truths: Collection[str]) -> Iterator[tuple[Use, Sequence[Tree]]]:
    """Yields what this node of a bound plan does with which of its expressions."""
    (function, kind), arguments = syntax.bound_call(node), node.get("children", [])
    if function.startswith(_AGGREGATES_LIST):
        function = syntax.constant_text(arguments[1]).lower()
    if "null_order" in node and "expression" in node:
        yield Use.ORDER, [node["expression"]]
    elif _BY_SIZE.match(node.get("comparison", "")):
        yield Use.ORDER, list(syntax.children(node))
    elif _BY_SIZE.match(str(node.get("type"))) or function in _ORDERS_ALL:
        yield Use.ORDER, arguments
    elif function.startswith(_ORDERS_SECOND):
        yield Use.ORDER, arguments[1:2]
    elif _ORDERS_FIRST.fullmatch(function):
        yield Use.ORDER, arguments[:1]
    elif function == "__cast" and syntax.bound_call(arguments[0])[1] == "VARCHAR":
        changes = kind != "VARCHAR" or "JSON" in _marks(arguments[0]) - _marks(node)
        yield Use.DATE if kind.startswith(_DAYS) else Use.CONVERSION, arguments if changes else ()
    yield Use.EQUALITY, arguments if function in _EQUATES else node.get("partitions", ())
    parts = list(syntax.walk(arguments)) if kind == "BOOLEAN" else []
    constants, calls = set(map(syntax.constant_text, parts)), [*map(syntax.bound_call, parts)]
    if "COMPARE_" in str(node.get("type")) and any(map(_TRUTH.fullmatch, constants - {*truths})):
        yield Use.TRUTH, arguments if {"lower", "upper"}.isdisjoint(dict(calls)) else ()
    if any(re.match(r"\d{4}-", text) for text in constants):  # as in day = '2026-02-01'
        yield Use.DATE, arguments
