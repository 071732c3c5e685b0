"""A DuckDB process on this machine that parses, prints and binds SQL. It sees no rows."""

import atexit
import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import uuid4

from sshmr.errors import JobFailed, UsageError
from sshmr.query import syntax
from sshmr.query.syntax import Tree
from sshmr.worker.errors import Refusal
from sshmr.worker.sql.engine import PACKAGE, Engine, Row, parse_rows
from sshmr.worker.sql.quoting import literal, name

_NESTING = (*"+-*/|&([{:.", "CASE", "NOT", "NULL")
_SURELY_SHALLOW = 40  # of those
_DEEPEST_PRINTED = 100  # DuckDB allows 256 levels, and counts the lists between nodes too
_PRINTABLE_APART = ("FUNCTION", "OPERATOR", "CASE", "CAST", "SUBQUERY")
_DEEPEST = 400  # printed with its brackets, one of 500 is too deep for DuckDB's own parser
_FRAMES = 12_000  # enough for that

atexit.register(Engine.close_idle)


class Column(NamedTuple):
    name: str
    type: str


class Rejected(Exception):
    """DuckDB refuses the SQL. `fields` are those of its own report."""

    def __init__(self, message: str, fields: Row) -> None:
        super().__init__(message)
        self.fields = fields
        # Without the excerpt of SQL, which is not the user's own.
        self.summary = message.split("\n\nLINE ")[0].strip()


class Binder:
    def __init__(self) -> None:
        Engine.ignores_terminal = True
        try:
            self._shell = Engine.take(has_files=False)
        except (OSError, Refusal) as error:
            raise UsageError(
                f"DuckDB's program cannot run on this machine: {error}",
                next=f"pip install {PACKAGE}; it runs on macOS, and on Linux with glibc",
            ) from None

    def __enter__(self) -> "Binder":
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        if error:  # a thread may still be using it
            self._shell.close()
        else:
            Engine.idle.append(self._shell)

    def rows(self, sql: str) -> list[Row]:
        self._shell.send(f"{sql};")
        lines, is_complete = self._shell.reply()
        if not is_complete:
            raise JobFailed("DuckDB stopped on this machine", output="".join(lines).strip())
        if lines and lines[0].startswith("Parser Error"):  # the one error that is not JSON
            raise Rejected("".join(lines), {})
        rows = parse_rows(lines)
        if rows and "exception_type" in rows[-1]:
            raise Rejected(rows[-1]["exception_message"], rows[-1])
        return rows

    def value(self, expression: str) -> Any:
        return self.rows(f"SELECT to_json({expression}) AS value")[0]["value"]

    def parse(self, sql: str) -> list[Tree]:
        """Returns the tree of each statement."""
        # A sum of a hundred columns is a tree 300 levels deep.
        if sum(map(sql.upper().count, _NESTING)) > _SURELY_SHALLOW:
            sys.setrecursionlimit(max(sys.getrecursionlimit(), _FRAMES))
        reply = self.value(f"json_serialize_sql({literal(sql)})")
        is_refused = "max_expression_depth" in reply.get("error_message", "")
        if is_refused or syntax.nesting(reply) > _DEEPEST:
            raise Rejected(f"an expression is nested more than {_DEEPEST} levels deep", {})
        if reply["error"]:
            raise Rejected(reply["error_message"], reply)
        if any(map(_has_stacked_clauses, syntax.walk(reply))):
            raise Rejected("to order or limit a second time, write FROM (SELECT ...) first", {})
        return [statement["node"] for statement in reply["statements"]]

    def render(self, query: Tree) -> str:
        """Returns its SQL. DuckDB prints less deep than it parses, so deep parts go apart."""
        apart: dict[str, str] = {}

        def pruned(node: Tree, depth: int) -> Tree:
            if depth < _DEEPEST_PRINTED or node.get("class") not in _PRINTABLE_APART:
                return syntax.rewrite_children(node, lambda child: pruned(child, depth + 1))
            apart[stand_in := f"part {uuid4()}"] = self.render_expression(node)
            return {**syntax.column(stand_in), "alias": node["alias"]}

        def printed(node: Tree) -> str:
            tree = json.dumps({"error": False, "statements": [{"node": node}]})
            return str(self.value(f"json_deserialize_sql({literal(tree)})"))

        with suppress(Rejected):
            return printed(query)
        sql = printed(pruned(query, 0))
        for stand_in, text in apart.items():
            sql = sql.replace(name(stand_in), text)
        return sql

    def render_expression(self, expression: Tree) -> str:
        if syntax.is_query(expression):
            return self.render(expression)
        if syntax.is_a(expression, "COLUMN_REF"):
            return ".".join(map(name, expression["column_names"]))
        return self.render(syntax.select([{**expression, "alias": ""}])).removeprefix("SELECT ")

    def plan(self, query: Tree, views: Mapping[str, str], optimize: bool = False) -> Tree:
        """Returns the bound plan, with the `views` in place of those tables, or its "error"."""
        named = ", ".join(f"{table} AS NOT MATERIALIZED ({rows})" for table, rows in views.items())
        sql = literal(f"{named and 'WITH'} {named} FROM ({self.render(query)})")
        return dict(self.value(f"json_serialize_plan({sql}, optimize := {optimize})"))

    def describe(self, sql: str, view: str = "") -> list[Column]:
        """Returns the query's columns. With `view`, it also becomes a view of that name."""
        creation = f"CREATE OR REPLACE VIEW {view} AS {sql}; " if view else ""
        rows = self.rows(f"{creation}DESCRIBE {view or sql}")
        return [Column(row["column_name"], row["column_type"]) for row in rows]

    def declare(self, view: str, sql: str) -> None:
        """Creates a view that is known to be valid, without waiting for DuckDB."""
        self._shell.send(f"CREATE OR REPLACE VIEW {view} AS {sql};\n")


def _has_stacked_clauses(node: Tree) -> bool:
    """DuckDB prints (... LIMIT 3) OFFSET 1 without the parentheses, which changes its meaning."""
    kinds = " ".join(modifier["type"].partition("_")[0] for modifier in node.get("modifiers", ()))
    return not re.fullmatch("(DISTINCT)? ?(ORDER)? ?(LIMIT)?", kinds)
