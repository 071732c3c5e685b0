"""What the readers of logs share."""

from __future__ import annotations

from collections.abc import Sequence

from sshmr.worker.sql.quoting import literal

TIME = "TIMESTAMP WITH TIME ZONE"
OTHER_FORMAT = "read another format with read_regex or read_lines"


def extract_groups(text: str, pattern: str, names: Sequence[str]) -> str:
    """A struct of texts, which are all empty if the pattern does not match."""
    return f"regexp_extract({text}, {literal(pattern)}, [{', '.join(map(literal, names))}])"


def without_backslashes(text: str) -> str:
    return rf"""regexp_replace({text}, '\\(["\\])', '\1', 'g')"""
