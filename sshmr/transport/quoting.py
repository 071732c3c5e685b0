"""Command lines that mean the same to sh, bash, zsh, tcsh and fish. shlex.quote's do not."""

from __future__ import annotations

import re
from collections.abc import Sequence

_PLAIN = re.compile(r"[A-Za-z0-9_./-][A-Za-z0-9_./=:,+-]*")
# Between single quotes tcsh still expands `!`, and fish still reads backslashes.
_UNQUOTABLE = re.compile(r"(['\\!])")


def exec_command(argv: Sequence[str]) -> str:
    """A word that starts with `~/` is left for the shell to expand."""
    return " ".join(["exec", *map(_quote, argv)])


def _quote(word: str) -> str:
    if "\n" in word:
        raise ValueError("tcsh and fish have no common way to quote a newline")
    if word.startswith("~/"):
        return "~/" + _quote(word[2:])
    if _PLAIN.fullmatch(word):
        return word
    return "'" + _UNQUOTABLE.sub(r"'\\\1'", word) + "'"
