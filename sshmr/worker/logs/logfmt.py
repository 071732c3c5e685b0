"""The grammar of logfmt, which the sample and the maps share."""

from __future__ import annotations

import re

# Python and RE2 read these alike. A value is quoted, or runs to the next space.
LOGFMT_KEY = r'[^\s="]+'
LOGFMT_VALUE = r'"(?:[^"\\]|\\.)*"|(?:[^\s"]\S*)?'
_PAIR = re.compile(f"({LOGFMT_KEY})(?:(=)({LOGFMT_VALUE}))?", re.ASCII)
LOGFMT_PAIR = f"{LOGFMT_KEY}(?:=(?:{LOGFMT_VALUE}))?"
LOGFMT_LINE = rf"\s*(?:{LOGFMT_KEY}\s+)*{LOGFMT_KEY}=(?:{LOGFMT_VALUE})(?:\s+{LOGFMT_PAIR})*\s*"


def values_by_key(block: bytes) -> dict[str, set[str]]:
    """Returns the texts that each key has in the lines. A bad line is left for its map."""
    columns: dict[str, set[str]] = {}
    for line in filter(re.compile(LOGFMT_LINE, re.ASCII).fullmatch, block.decode().split("\n")):
        for key, equals, value in _PAIR.findall(line):
            text = value[1:-1] if value.startswith('"') else value
            columns.setdefault(key, set()).add(text if equals else "true")
    return columns
