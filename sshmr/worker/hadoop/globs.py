"""Hadoop's input patterns: `{a,b}`, `[^a]`, and wildcards that pass over names like _SUCCESS."""

from __future__ import annotations

import os
import re
from typing import Iterable, Iterator

from sshmr.worker import inputs
from sshmr.worker.inputs.patterns import Search

_INNERMOST_CHOICE = re.compile(r"\{([^{}]*)\}")


def list_files(
    patterns: Iterable[str], base: str, input_format: inputs.InputFormat
) -> inputs.Listing:
    paths: list[str] = []
    unreadable: dict[str, inputs.Unreadable] = {}
    unmatched = []
    for pattern in patterns:
        matched = False
        literal = os.path.lexists(os.path.join(base, pattern))
        for choice in [pattern] if literal else _choices(pattern.replace("[^", "[!")):
            search = Search(choice, base)
            found = [path for path in search.paths if _is_visible(path, choice, base)]
            closed = [e for e in search.unreadable if _is_visible(e["path"], choice, base)]
            paths += found
            unreadable.update((entry["path"], entry) for entry in closed)
            matched |= bool(found or closed)
        if not matched:
            unmatched.append(pattern)
    listing = inputs.list_files(paths, base, input_format)
    listing["unreadable"] += unreadable.values()
    listing["unmatched"] += unmatched
    return listing


def _choices(pattern: str) -> Iterator[str]:
    if not (match := _INNERMOST_CHOICE.search(pattern)):
        yield pattern
        return
    for choice in match[1].split(","):
        yield from _choices(pattern[: match.start()] + choice + pattern[match.end() :])


def _is_visible(path: str, pattern: str, base: str) -> bool:
    """Looks at the name that the pattern's last part matched. Folders hide their own."""
    *above, last = os.path.normpath(os.path.join(base, os.path.expanduser(pattern))).split("/")
    names = os.path.normpath(path).split("/")[len(above) :]
    return last.startswith("_") or not (names and names[0].startswith("_"))
