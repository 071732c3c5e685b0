"""Hadoop's input patterns: `{a,b}`, `[^a]`, and wildcards that pass over names like _SUCCESS."""

from __future__ import annotations

import os
import re
from typing import Iterator

from sshmr.worker.inputs.patterns import Search

_INNERMOST_CHOICE = re.compile(r"\{([^{}]*)\}")


class HadoopSearch(Search):
    def __init__(self, pattern: str, base: str) -> None:
        self.paths, self.unreadable = [], []
        missing = []
        literal = os.path.lexists(os.path.join(base, pattern))
        for choice in [pattern] if literal else _choices(pattern.replace("[^", "[!")):
            found = Search(choice, base)
            self.paths += [path for path in found.paths if _is_visible(path, choice, base)]
            self.unreadable += [e for e in found.unreadable if _is_visible(e["path"], choice, base)]
            missing.append(found.missing)
        self.missing = missing[0] if all(missing) else None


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
