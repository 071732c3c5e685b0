"""A DuckDB process on this machine that parses, prints and binds SQL. It sees no rows."""

from __future__ import annotations

import json
import subprocess
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from sshmr.errors import JobFailed, UsageError
from sshmr.query import syntax
from sshmr.query.syntax import Tree
from sshmr.worker.errors import Refusal
from sshmr.worker.sql import engine
from sshmr.worker.sql.quoting import for_shell, literal, name

_END = "end of reply"
_SURELY_SHALLOW = 60  # operators and brackets
_FRAMES = 12_000  # enough for the deepest expression that DuckDB allows


class Column(NamedTuple):
    name: str
    type: str


class Rejected(Exception):
    """DuckDB refuses the SQL. `fields` are those of its own report."""

    def __init__(self, message: str, fields: dict[str, Any]) -> None:
        super().__init__(message)
        self.message, self.fields = message, fields

    @property
    def summary(self) -> str:
        """Without the excerpt of SQL, which is not the user's own."""
        return self.message.split("\n\nLINE ")[0].strip()


class Binder:
    def __init__(self) -> None:
        try:
            self._process = self._start()
        except (OSError, Refusal) as error:
            raise UsageError(
                f"DuckDB's program cannot run on this machine: {error}",
                next=f"pip install {engine.PACKAGE}; it runs on macOS, and on Linux with glibc",
            ) from None
        self._unsent = f"{engine.SETTINGS} SET temp_directory = ''; {engine.NO_FILES}\n"

    @staticmethod
    def _start() -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*engine.command(), "-jsonlines"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="backslashreplace",
            start_new_session=True,  # Ctrl-C is for sshmr
        )

    def __enter__(self) -> Binder:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)

    def rows(self, sql: str) -> list[dict[str, Any]]:
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        with suppress(BrokenPipeError):  # the reply says why
            stdin.write(for_shell(f"{self._unsent}{sql};\n.print {_END}\n"))
            stdin.flush()
        self._unsent = ""
        lines: list[str] = []
        while (line := stdout.readline()) != _END + "\n":
            if not line:
                raise JobFailed("DuckDB stopped on this machine", output="".join(lines).strip())
            lines.append(line)
        rows = [json.loads(line) for line in lines if line.startswith("{")]
        if rows and "exception_type" in rows[-1]:
            raise Rejected(rows[-1]["exception_message"], rows[-1])
        return rows

    def value(self, expression: str) -> Any:
        return self.rows(f"SELECT to_json({expression}) AS value")[0]["value"]

    def parse(self, sql: str) -> list[Tree]:
        """The tree of each statement."""
        if (
            sum(map(sql.count, "+-*/|&(:.")) > _SURELY_SHALLOW
        ):  # a sum of a hundred columns is a tree 300 levels deep
            sys.setrecursionlimit(max(sys.getrecursionlimit(), _FRAMES))
        reply = self.value(f"json_serialize_sql({literal(sql)})")
        if reply["error"]:
            raise Rejected(reply["error_message"], reply)
        return [statement["node"] for statement in reply["statements"]]

    def render(self, query: Tree) -> str:
        tree = json.dumps({"error": False, "statements": [{"node": query}]})
        sql: str = self.value(f"json_deserialize_sql({literal(tree)})")
        return sql

    def render_expression(self, expression: Tree) -> str:
        if syntax.is_a(expression, "COLUMN_REF"):
            return ".".join(map(name, expression["column_names"]))
        return self.render(syntax.select([{**expression, "alias": ""}])).removeprefix("SELECT ")

    def describe(self, sql: str) -> list[Column]:
        return self._columns(f"DESCRIBE {sql}")

    def create_view(self, view: str, sql: str) -> list[Column]:
        return self._columns(f"CREATE OR REPLACE VIEW {view} AS {sql}; DESCRIBE {view}")

    def _columns(self, sql: str) -> list[Column]:
        return [Column(row["column_name"], row["column_type"]) for row in self.rows(sql)]
