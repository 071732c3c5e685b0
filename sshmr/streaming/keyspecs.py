"""Reads the options of KeyFieldBasedPartitioner and KeyFieldBasedComparator."""

from __future__ import annotations

import re

from sshmr.errors import UsageError
from sshmr.worker.spec import KeySpec

_POSITION = r"([0-9]{1,9})(?:\.([0-9]{1,9}))?([nr]*)"
_SPEC = re.compile(rf"-k{_POSITION}(?:,{_POSITION})?")
# Hadoop passes over anything else in silence, -rn included, and then sorts as nobody meant.
_GLOBAL_FLAGS = ("-n", "-r", "-nr")


def parse_key_specs(options: str, name: str) -> list[KeySpec]:
    words = re.sub(r"-k\s+", "-k", options.strip("\"' ")).split()
    shared = "".join(word for word in words if word in _GLOBAL_FLAGS)
    specs = [word for word in words if word not in _GLOBAL_FLAGS]
    return [_parse(spec, shared, name) for spec in specs or ["-k1"] * bool(words)]


def _parse(word: str, shared_flags: str, name: str) -> KeySpec:
    match = _SPEC.fullmatch(word)
    if not match or 0 in (int(match[group] or 1) for group in (1, 2, 4)):
        raise UsageError(
            f"{name} cannot take {word!r}",
            next="write -n, -r, -nr, or -kFIELD[.CHAR][nr][,FIELD[.CHAR][nr]], counting from 1",
        )
    flags = match[3] + (match[6] or "") or shared_flags
    return {
        "first": int(match[1]),
        "first_char": int(match[2] or 1),
        "last": int(match[4] or 0),
        "last_char": int(match[5] or 0),
        "numeric": "n" in flags,
        "reverse": "r" in flags,
    }
