"""What `-mapper` and its like may name: a command, or one of a few Java classes."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping

from sshmr.errors import UsageError

_CLASS = re.compile(r"([a-z_]\w*\.)+[A-Z][\w$]*[a-z][\w$]*")
_IDENTITY = {
    "org.apache.hadoop.mapred.lib.IdentityMapper",
    "org.apache.hadoop.mapred.lib.IdentityReducer",
}


def known_class(name: str, source: str, *supported: str) -> str:
    """The short name of one of Hadoop's own classes. Users write it with or without its package."""
    package, _, short = name.strip().rpartition(".")
    if short not in supported or (package and not package.startswith("org.apache.hadoop.")):
        raise UsageError(
            f"the Java class {name} is not supported",
            next=f"{source} can be {' or '.join(supported)}",
        )
    return short


def command(role: str, text: str | None, shipped: Mapping[str, str]) -> str | None:
    """The command's words, quoted for shlex. None passes the records through."""
    if text is None or text.strip() in _IDENTITY:
        return None
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        name, *arguments = lexer
    except ValueError:
        raise UsageError(f"-{role} is empty, or has an unclosed quote", command=text) from None
    if name not in shipped:
        if _CLASS.fullmatch(name) and not arguments:
            raise UsageError(
                f"the Java class {name} is not supported", next=f"give -{role} a command"
            )
        # As in `-file src/map.py -mapper src/map.py`, where a host has only map.py.
        names = {path: alias for alias, path in shipped.items()}
        name = names.get(os.path.abspath(name), name)
    return shlex.join([name, *arguments])
