"""Refuses the parts of Perl's patterns that grep would take for something else, and not say so."""

from __future__ import annotations

import re

from sshmr.errors import UsageError

_TOKEN = re.compile(r"\[\^?\]?(?:\[([:.=]).*?\1\]|[^\]])*\]|\\.|\(\?.?", re.S)
_INSTEAD = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\s": "[[:space:]]",
    r"\w": "[[:alnum:]_]",
    r"\t": "a real tab, as in $'a\\tb'",
    r"\r": "a real CR, as in $'a\\r'",
    r"\n": "a pattern for one line; --record-start joins lines",
    r"\A": "^",
    r"\z": "$",
    r"\Z": "$",
    "(?:": "(",
    "(?i": "-i",
}


def refuse_perlisms(pattern: str, extended: bool) -> None:
    for token in (found[0] for found in _TOKEN.finditer(pattern)):
        if token.startswith("["):  # where a backslash stands for itself
            wrong = [each for each in re.findall(r"\\.", token) if each[1] in "dDnrsStwWx"]
        elif token.startswith("("):
            wrong = [token] if extended else []
        else:
            wrong = re.findall(r"\\(?![bBsSwW])[A-Za-z0]", token)
        if wrong:
            place = " within brackets" if token.startswith("[") else ""
            raise UsageError(
                f"{wrong[0]}{place} does not mean to grep what it means to Perl",
                next=f"write {_INSTEAD.get(wrong[0], 'a POSIX pattern, or use -F for plain text')}",
            )
