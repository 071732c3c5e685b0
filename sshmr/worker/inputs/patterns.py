"""Expands patterns into paths. The glob module would hide the folders it cannot read."""

from __future__ import annotations

import fnmatch
import itertools
import os
import re
import stat
from contextlib import suppress
from typing import Iterator

from sshmr.worker.inputs.model import Unreadable

_INNERMOST_CHOICE = re.compile(r"\{([^{}]*)\}")


def reason_of(error: OSError, path: str) -> str:
    if isinstance(error, FileNotFoundError) and os.path.islink(path):
        return "a link to something that does not exist"
    return error.strerror or str(error)


class Search:
    """The paths that one pattern names, and the places where it could not look."""

    hidden: tuple[str, ...] = (".", "_")  # how names start that a folder does not stand for

    def __init__(self, pattern: str, base: str) -> None:
        self.paths: list[str] = []
        self.unreadable: list[Unreadable] = []
        self.missing: str | None = None  # the path before any wildcard, if it is absent
        self._walked: set[tuple[int, int]] = set()
        self._folders_only = pattern.endswith("/")
        if not pattern or "\0" in pattern:
            return
        base = os.path.abspath(os.path.expanduser(base))
        if not os.path.lexists(os.path.join(base, pattern)):
            pattern = os.path.expanduser(pattern)
        parts = [part for part in pattern.split("/") if part not in ("", ".")]
        root = "/" if pattern.startswith("/") else base
        self._match(root, parts)
        if not self.paths and not self.unreadable:
            fixed = os.path.join(root, *itertools.takewhile(_is_literal, parts))
            self.missing = None if os.path.exists(fixed) else fixed

    def _match(self, path: str, parts: list[str]) -> None:
        if (status := self._stat(path)) is None:
            return
        if not stat.S_ISDIR(status.st_mode):
            if not parts and not self._folders_only:
                self.paths.append(path)
            return
        if not parts or parts == ["**"]:
            for _, others in self._walk(path, self.hidden, self._walked):
                self.paths += others
            return
        part, rest = parts[0], parts[1:]
        literal = os.path.join(path, part)
        if part == "..":
            target = os.path.realpath(path) if os.path.islink(path) else path
            self._match(os.path.dirname(target), rest)
        elif _is_literal(part) or os.path.lexists(literal):
            self._match(literal, rest)
        elif part == "**":
            for folder, _ in self._walk(path, (".",), set()):
                self._match(folder, rest)
        else:
            entries = {entry.name: entry for entry in self._entries(path)}
            for name in fnmatch.filter(entries, part):
                if name.startswith(".") and not part.startswith("."):
                    continue
                if rest or self._folders_only or _is_folder(entries[name]):
                    self._match(entries[name].path, rest)
                else:
                    self.paths.append(entries[name].path)

    def _walk(
        self, top: str, hidden: tuple[str, ...], seen: set[tuple[int, int]]
    ) -> Iterator[tuple[str, list[str]]]:
        """Yields each folder once, however links loop, with its entries that are no folders."""
        waiting = [top]
        while waiting:
            status = self._stat(folder := waiting.pop())
            if status is None or (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            others = []
            for entry in self._entries(folder):
                if entry.name.startswith(hidden):
                    continue
                if not _is_folder(entry):
                    others.append(entry.path)
                elif entry.is_symlink():
                    waiting.insert(0, entry.path)  # last, so that a folder keeps its own name
                else:
                    waiting.append(entry.path)
            yield folder, others

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as entries:
                return sorted(entries, key=lambda entry: entry.name)
        except OSError as error:
            self.unreadable.append({"path": folder, "reason": reason_of(error, folder)})
            return []

    def _stat(self, path: str) -> os.stat_result | None:
        try:
            return os.stat(path)
        except OSError as error:
            absent = isinstance(error, (FileNotFoundError, NotADirectoryError))
            if not absent or os.path.islink(path):
                self.unreadable.append({"path": path, "reason": reason_of(error, path)})
            return None


class GrepSearch(Search):
    """As for `grep -r`, a folder stands for every file in it."""

    hidden = ()


class HadoopSearch(Search):
    """Adds `{a,b}` and `[^a]`, and its wildcards pass over names like _SUCCESS."""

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


def _is_literal(part: str) -> bool:
    return not any(sign in part for sign in "*?[")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        return entry.is_dir()
    return False  # opening it as a file reports the reason
