"""Finds the lines that match a pattern.

The host's grep does the matching, so a pattern means what its users know it to mean. A plain
word needs no other process, and is found here.
"""

from __future__ import annotations

import re
from typing import Sequence, TypedDict

from sshmr.worker.runtime.context import Context

# grep is started for each batch of blocks, since it holds its output back until its input ends.
GREP_BATCH_BYTES = 16 << 20
_SPECIAL = {"basic": rb"[\n\\.*^$\[]", "extended": rb"[\n\\.*^$\[+?(){}|]", "fixed": rb"\n"}
_OPTIONS = {"basic": "", "extended": " -E", "fixed": " -F"}


class Pattern(TypedDict):
    text: bytes
    syntax: str  # "basic", "extended" or "fixed"
    ignore_case: bool
    whole_words: bool


class WordMatcher:
    batch_bytes = 0

    def __init__(self, word: bytes) -> None:
        self._word = word

    def lines(self, blocks: Sequence[bytes]) -> list[int]:
        """The positions, from 0, of the lines that match."""
        word = self._word
        if not any(word in block for block in blocks):
            return []
        lines = b"".join(blocks).split(b"\n")[:-1]
        return [index for index, line in enumerate(lines) if word in line]

    def spans(self, text: bytes) -> list[tuple[int, int]]:
        """Where each match starts and ends."""
        return [match.span() for match in re.finditer(re.escape(self._word), text) if match[0]]


class GrepMatcher:
    batch_bytes = GREP_BATCH_BYTES

    def __init__(self, context: Context, pattern: Pattern) -> None:
        self._context = context
        self._pattern = pattern["text"].decode(errors="surrogateescape")
        self._command = "grep" + _OPTIONS[pattern["syntax"]]
        if pattern["ignore_case"]:
            self._command += " -i"
        if pattern["whole_words"]:
            self._command += " -w"

    def lines(self, blocks: Sequence[bytes]) -> list[int]:
        output = self._run('-n -e "$1"', blocks)
        return [int(line[: line.index(b":")]) - 1 for line in output]

    def spans(self, text: bytes) -> list[tuple[int, int]]:
        output = self._run('-o -b -e "$1" 2>/dev/null || true', [text])  # BusyBox has no -b
        found = (line.split(b":", 1) for line in output)
        return [(int(start), int(start) + len(match)) for start, match in found]

    def _run(self, rest: str, blocks: Sequence[bytes]) -> list[bytes]:
        from sshmr.worker.operators.command import Command  # which a plain word can do without

        command = Command(self._context, "search", f"{self._command} {rest}")
        output = command.run(blocks, [self._pattern])
        return b"".join(output).split(b"\n")[:-1]


def is_plain_word(pattern: Pattern) -> bool:
    text = pattern["text"]
    is_utf8 = text.decode(errors="ignore").encode() == text
    has_options = pattern["ignore_case"] or pattern["whole_words"]
    return is_utf8 and not has_options and not re.search(_SPECIAL[pattern["syntax"]], text)


def matcher_for(context: Context, pattern: Pattern) -> WordMatcher | GrepMatcher:
    return WordMatcher(pattern["text"]) if is_plain_word(pattern) else GrepMatcher(context, pattern)
