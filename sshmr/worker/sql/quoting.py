"""Writes names and texts into SQL, so that they stay names and texts."""

from __future__ import annotations


def name(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def literal(text: str) -> str:
    quoted = "'" + text.replace("'", "''") + "'"
    return "(" + quoted.replace("\0", "' || chr(0) || '") + ")" if "\0" in text else quoted


def for_shell(script: str) -> str:
    """DuckDB's shell drops a CR from the end of each line, even inside quotes."""
    return script.replace("\r\n", "\r\r\n")
