"""Splits the command line into flags and their values.

Click and argparse would both read a misspelt `-combinr` as `-c ombinr`.
"""

import difflib
from collections import deque
from collections.abc import Sequence

from sshmr.errors import UsageError

# fmt: off
SWITCHES = {"lazyOutput", "verbose", "quiet", "help"}
SINGLE = {
    "output", "mapper", "combiner", "reducer", "numReduceTasks", "partitioner", "inputformat",
    "outputformat", "io", "fs", "jt", "mapdebug", "reducedebug", "cluster", "hosts",
}
REPEATABLE = {
    "input", "file", "files", "archives", "cmdenv", "D", "libjars", "shared-input", "upload",
}
ALIASES = {
    "jobconf": "D", "cacheFile": "files", "cacheArchive": "archives", "info": "help",
    "c": "cluster", "H": "hosts", "q": "quiet", "v": "verbose", "h": "help",
}
# fmt: on
# So that the shell may expand a pattern.
TAKE_SEVERAL = {"input", "file", "files", "archives", "shared-input", "upload"}
REFUSED = {
    "inputreader": "read whole files with sshmr run --format whole",
    "conf": "give its properties with -D",
    "background": "leave it out, and end the command with &",
}


class Arguments:
    def __init__(self, words: Sequence[str]) -> None:
        self._values: dict[str, list[str]] = {}
        rest = deque(words)
        while rest:
            word = rest.popleft()
            flag, attached = _flag_in(word)
            if flag in SINGLE and flag in self._values:
                raise UsageError(f"{word} is given twice", next="keep one")
            values = self._values.setdefault(flag, [])
            if flag in SWITCHES:
                if attached is not None:
                    raise UsageError(f"{word.partition('=')[0]} takes no value")
                continue
            if attached is None and (not rest or _is_flag(rest[0])):
                raise UsageError(f"{word} needs a value", next="see sshmr streaming -help")
            values.append(rest.popleft() if attached is None else attached)
            while flag in TAKE_SEVERAL and rest and not rest[0].startswith("-"):
                values.append(rest.popleft())

    def __contains__(self, flag: str) -> bool:
        return flag in self._values

    def all(self, flag: str) -> list[str]:
        return self._values.get(flag, [])

    def one(self, flag: str) -> str | None:
        return next(iter(self.all(flag)), None)

    def settings(self, flag: str) -> list[tuple[str, str]]:
        pairs = [setting.partition("=") for setting in self.all(flag)]
        for number, (name, equals, _) in enumerate(pairs, 1):
            if not equals or name.split() != [name]:  # not shown, as it may hold a secret
                raise UsageError(f"-{flag} number {number} is not NAME=VALUE")
        return [(name, value) for name, _, value in pairs]


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-") in {*SWITCHES, *SINGLE, *REPEATABLE, *ALIASES}


def _flag_in(word: str) -> tuple[str, str | None]:
    """Returns the flag's name, and a value that is part of the same word."""
    if not word.startswith("-"):
        raise UsageError(
            f"{word!r} belongs to no flag",
            next="put a command with arguments in quotes, and leave out `hadoop jar ....jar`",
        )
    if word.startswith("-D") and word != "-D":
        return "D", word[2:]
    name, equals, value = word.lstrip("-").partition("=")
    if name in REFUSED:
        raise UsageError(f"-{name} is not supported", next=REFUSED[name])
    if not _is_flag(f"-{name}"):
        close = difflib.get_close_matches(name, [*SWITCHES, *SINGLE, *REPEATABLE], 1, 0.75)
        advice = f"did you mean -{close[0]}?" if close else "put a command with arguments in quotes"
        raise UsageError(f"unknown flag {word}", next=f"{advice}\nsee sshmr streaming -help")
    return ALIASES.get(name, name), value if equals else None
