"""Parses one JSON value from each line."""

from __future__ import annotations

import itertools
import json
import re
from typing import Any

from sshmr.worker.inputs import limits
from sshmr.worker.inputs.model import Malformed
from sshmr.worker.inputs.text import decode_strictly

_ESCAPE = re.compile(r"\\.")
_NOT_BRACKETS = re.compile(r"[^\[\]{}]+")
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}


def parse(block: bytes, lines_before: int) -> tuple[list[str], list[Any], list[int]]:
    """The block's lines that are not blank, their values, and their line numbers."""
    lines, values, numbers = [], [], []
    decode = json.JSONDecoder().decode
    for number, line in enumerate(
        decode_strictly(block, lines_before).split("\n"), lines_before + 1
    ):
        if not line or line.isspace():
            continue
        if len(line) > limits.JSON_DEPTH and _is_too_deep(line):
            raise Malformed(
                f"a JSON value is nested more than {limits.JSON_DEPTH} levels deep",
                "read the file with --format lines and parse it in the mapper",
                number,
            )
        try:
            values.append(decode(line))
        except ValueError as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg}: column {error.colno}"
            raise Malformed(
                f"a line is not JSON ({cause}): {line[:80]!r}",
                "put one whole value on each line, or read a JSON document with --format whole",
                number,
            ) from None
        lines.append(line)
        numbers.append(number)
    return lines, values, numbers


def _is_too_deep(line: str) -> bool:
    if line.count("[") + line.count("{") <= limits.JSON_DEPTH:
        return False
    outside_strings = "".join(_ESCAPE.sub("", line).split('"')[::2])
    changes = map(_DEPTH_CHANGE.__getitem__, _NOT_BRACKETS.sub("", outside_strings))
    return max(itertools.accumulate(changes), default=0) > limits.JSON_DEPTH
