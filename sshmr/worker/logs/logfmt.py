"""The grammar of logfmt, which the sample and the maps share. Python and RE2 read it alike."""

from __future__ import annotations

import re

# A value is quoted, or runs to the next space. A single quote may also be an apostrophe, so it
# opens a value only if one before a space closes it.
_VALUE = r""""(?:[^"\\]|\\.)*"|'(?:[^\\]|\\.)*?'|(?:[^\s"]\S*)?"""
PAIR = rf'[^\s="]+(?:=(?:{_VALUE}))?\s'  # so a line needs a space at its end
_PAIR_OR_JUNK = re.compile(rf"({PAIR})|\S+", re.ASCII)


def values_by_key(block: bytes) -> dict[str, set[str]]:
    """Returns the texts that each key has in the lines. A bad line is left for its map."""
    columns: dict[str, set[str]] = {}
    for line in block.decode().split("\n"):
        pairs = _PAIR_OR_JUNK.findall(line + " ")
        if "=" not in line or not all(pairs):
            continue
        texts: dict[str, str] = {}
        for key, equals, value in (pair[:-1].partition("=") for pair in pairs):
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            if equals or key not in texts:
                texts[key] = (value[1:-1] if is_quoted else value) if equals else "true"
        for key, text in texts.items():
            columns.setdefault(key, set()).add(text)
    return columns
