"""Finds the lines that match a pattern.

The host's grep does the matching, so a pattern means what its users know it to mean. A plain
word needs no other process, and is found here.
"""

from __future__ import annotations

import re
from typing import Iterable, Sequence, TypedDict

from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.runs import count_lines

# grep is started for each batch of blocks, since it holds its output back until its input ends.
GREP_BATCH_BYTES = 16 << 20
_SPECIAL = {"basic": rb"[\n\\.*^$\[]", "extended": rb"[\n\\.*^$\[+?(){}|]", "fixed": rb"\n"}
_SPECIAL["perl"] = _SPECIAL["extended"]
_OPTIONS = {"basic": "", "extended": " -E", "fixed": " -F", "perl": " -P"}


class Pattern(TypedDict):
    text: bytes
    syntax: str  # "basic", "extended", "fixed" or "perl"
    ignore_case: bool
    whole_words: bool


class Matcher:
    def __init__(self, context: Context, pattern: Pattern) -> None:
        self._context, self._is_word = context, is_plain_word(pattern)
        self.batch_bytes = 0 if self._is_word else GREP_BATCH_BYTES
        self._pattern = pattern["text"].decode(errors="surrogateescape")
        self._needed = pattern["text"] if self._is_word else _needed_text(pattern)
        self._ignore_case = pattern["ignore_case"]
        options = " -i" * pattern["ignore_case"] + " -w" * pattern["whole_words"]
        self._command = "grep" + _OPTIONS[pattern["syntax"]] + options

    def lines(self, blocks: Sequence[bytes]) -> list[int]:
        """Returns the positions, from 0, of the lines that match."""
        wanted = list(map(self._may_match, blocks))
        if blocks and not any(wanted):
            return []
        if self._is_word:
            word, lines = self._needed, b"".join(blocks).split(b"\n")[:-1]
            return [index for index, line in enumerate(lines) if word in line]
        # Empty lines stand in for a block that cannot match, and keep the numbers true.
        shown = (b if keep else b"\n" * count_lines(b) for b, keep in zip(blocks, wanted))
        return [int(line[: line.index(b":")]) - 1 for line in self._run('-n -e "$1"', shown)]

    def _may_match(self, block: bytes) -> bool:
        if not self._ignore_case:
            return self._needed in block
        # Beyond ASCII, the Kelvin sign is a capital k.
        return not (self._needed and block.isascii()) or self._needed.lower() in block.lower()

    def spans(self, text: bytes) -> list[tuple[int, int]]:
        """Returns where each match starts and ends."""
        if self._is_word:
            return [one.span() for one in re.finditer(re.escape(self._needed), text) if one[0]]
        output = self._run('-o -b -e "$1" 2>/dev/null || true', [text])  # BusyBox has no -b
        found = (line.split(b":", 1) for line in output)
        return [(int(start), int(start) + len(match)) for start, match in found]

    def parts(self, text: bytes) -> list[tuple[int, bytes]]:
        """Returns each match, with the position of its line."""
        lines, word, parts = text.split(b"\n"), self._needed, []
        if self._is_word and word:
            return [(n, word) for n, line in enumerate(lines) for _ in range(line.count(word))]
        for number, part in (found.split(b":", 1) for found in self._run('-n -o -e "$1"', [text])):
            line = lines[int(number) - 1]
            start = line.replace(b"\0", b"\x01").find(part.replace(b"\0", b"\x01"))
            parts.append((int(number) - 1, line[start : start + len(part)]))
        return parts

    def _run(self, rest: str, blocks: Iterable[bytes]) -> list[bytes]:
        from sshmr.worker.operators.command import CommandOperator  # a plain word does without

        # Some builds of BusyBox end a line at a NUL. Only a pattern that names the next control
        # character can tell the two apart, and it gets an option that BusyBox refuses.
        if "\x01" in self._pattern:
            rest = f"--binary-files=text {rest}"
        else:
            blocks = (block.replace(b"\0", b"\x01") for block in blocks)
        command = CommandOperator(self._context, "search", f"{self._command} {rest}")
        return b"".join(command.run(blocks, [self._pattern])).split(b"\n")[:-1]


def _needed_text(pattern: Pattern) -> bytes:
    """Some text that every match holds. It is empty for all but the simplest patterns."""
    text, syntax = pattern["text"], pattern["syntax"]
    pieces = [text] if syntax == "fixed" else re.split(rb"\.\*|[.^$]", text)
    if not text.isascii() or any(re.search(_SPECIAL[syntax], piece) for piece in pieces):
        return b""
    return max(pieces, key=len)


def is_plain_word(pattern: Pattern) -> bool:
    text = pattern["text"]
    is_utf8 = text.decode(errors="ignore").encode() == text
    has_options = pattern["ignore_case"] or pattern["whole_words"]
    return is_utf8 and not has_options and not re.search(_SPECIAL[pattern["syntax"]], text)
