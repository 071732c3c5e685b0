"""Hadoop's ways to name files: URIs, comma lists, and `path#name`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from sshmr.errors import BadInputPath, UsageError

_FILE_URI = re.compile(r"file:(?://(?:localhost)?)?(/(?!/).*)", re.DOTALL)
_SCHEME = re.compile(r"[A-Za-z][\w+.-]*:/")


def plain_path(text: str, error: type[UsageError] = UsageError) -> str:
    if match := _FILE_URI.fullmatch(text):
        return match[1]
    if _SCHEME.match(text):
        raise error(
            f"{text} is not supported: sshmr uses plain files only",
            next="give a path or a file:/// URI; `hadoop fs -get` copies files out",
        )
    if not text:
        raise error("a path is empty", next="look for an unset variable or a stray comma")
    return text


def input_patterns(lists: Iterable[str]) -> list[str]:
    """A comma between braces belongs to its pattern."""
    patterns: list[str] = []
    for text in lists:
        depth = 0
        for piece in text.split(","):
            patterns.append(f"{patterns.pop()},{piece}" if depth > 0 else piece)
            depth += piece.count("{") - piece.count("}")
    return [plain_path(pattern, BadInputPath) for pattern in patterns]


def named_files(lists: Iterable[str]) -> list[tuple[str, str]]:
    """Each file's name in the task's folder, and its path here."""
    files = []
    for entry in (entry for text in lists for entry in text.split(",")):
        location, _, name = entry.partition("#")
        path = os.path.abspath(os.path.expanduser(plain_path(location)))
        name = name or os.path.basename(path)
        if "/" in name or name in ("", ".", ".."):
            raise UsageError(f"{entry} needs a plain name after a #, with no folder in it")
        files.append((name, path))
    return files
