"""Has a shell run a command as it would at a prompt, and tells which parts of it failed.

A shell drops the statuses within a pipeline. `pipefail` is no answer: not every shell has it, it
cannot tell grep's "no match" from a crash, and in `sort | head && b` it keeps b from running. So
each command of a pipeline, and each grep, is wrapped to append its status to a file. The wrappers
are plain POSIX and pass every status on, so that bash, dash and BusyBox behave alike.

A command that a later `head` cuts short has not failed, but Python then gives 1 and xargs 125, as
after a crash. So a `cat` relays their output. If that dies of SIGPIPE before the command has
ended, the reader had left without seeing the end of its input, and no crash can have misled it.
"""

from __future__ import annotations

import functools
import os
import re
import shlex
import shutil
import signal
from collections import Counter
from contextlib import suppress
from typing import Iterator, Sequence

from sshmr.worker.operators.shell_syntax import FILTER, Script, ShellCommand, UnknownSyntax

# What a command gives when a later one, such as head, has stopped reading.
_CUT_SHORT = 128 + signal.SIGPIPE
# On one line, so that the shell's messages number the command's own lines. A status that cannot
# be recorded must not be lost, so the shell is killed instead.
_WRAPPERS = (
    '__ended() { command echo "$1 $2" >>%s || kill -s KILL $$; return "$2"; }; '
    "__grep() { __number=$1; shift; "
    'if [ "$1" = exec ]; then shift; __grep "$__number" "$@"; exit; fi; '
    'case $1 in grep|[ef]grep) __name=$1; shift; set -- "$__name" -a "$@"; esac; '
    '"$@" && __ended "$__number" 0 || __ended "$__number" $?; }; '
    '__at_exit() { trap "__ended $1 \\$?" EXIT; return "$2"; }; '
)
# One odd byte in a log makes grep take it for a binary file, drop the matches, and exit 0. `__grep`
# adds -a where the parser sees a grep. These functions reach `eval grep` and `$GREP` too, but are
# left out of a text that looks commands up, where they would hide the program's path.
_GREPS = "grep", "egrep", "fgrep"
_GREP_AS_TEXT = "".join(f'{grep}() {{ command {grep} -a "$@"; }}; ' for grep in _GREPS)
_LOOKS_UP = re.compile(r"\bcommand\s+-[-p\s]*[vV]|(?<![\w-])(?:type|hash|declare -[fF]|compgen)\b")
_MAY_NEED_WRAPPERS = re.compile(r"\||grep|\b(?:rg|ag|look)\b")
_NOTHING_TO_EXPAND = re.compile(r"""(?:[\w ./,:%+@=-]|'[^']*'|"[^"$`\\]*")+""")


def find_shell() -> list[str]:
    bash = shutil.which("bash")
    return [bash, "--norc"] if bash else ["/bin/sh"]


class Shell:
    """One run of one command."""

    def __init__(self, text: str, scratch: str) -> None:
        self._text = text
        self._statuses = os.path.join(scratch, f".statuses-{os.urandom(6).hex()}")
        script = _parse(text)
        self.only_reader = script.only_reader if script else ""  # of the command's input
        self._script = script if _MAY_NEED_WRAPPERS.search(text) else None
        self.has_grep = bool(self._script and self._script.greps)
        self.has_pipeline = bool(self._script.piped) if self._script else "|" in text

    def words(self, arguments: Sequence[str] = ()) -> list[str]:
        """Returns the program to start, which gives the command `arguments` as $1 and so on."""
        text = self._text
        if words := _lone_filter(text):
            return words
        if self._script:
            greps = "" if _LOOKS_UP.search(text) else _GREP_AS_TEXT
            text = _WRAPPERS % shlex.quote(self._statuses) + greps + _wrapped(self._script)
        return [*find_shell(), "-c", text, "sh", *arguments]

    def failures(self, status: int) -> list[tuple[int, str | None]]:
        """Returns each failed status, in order of time, with its command or None for the whole."""
        if not (script := self._script):
            return [(status, None)] if status else []
        failures: dict[tuple[int, str | None], None] = {}
        harmless: dict[ShellCommand, int] = {}  # the statuses that commands last passed on
        ended: Counter[ShellCommand] = Counter()
        cut_short: dict[ShellCommand, bool] = {}
        for command, code in self._recorded(script, status):
            harmless.pop(command, None)
            passed_on = [harmless.pop(decider, None) for decider in command.deciders]
            writer, reader = command.outlet or (command, command)
            is_unheard = ended[reader] > ended[writer] and cut_short[reader]
            cut_short[command] = is_unheard or (code == _CUT_SHORT and command is not script.whole)
            ended[command] += 1
            if command.no_match is not None:
                if code == command.no_match:
                    harmless[command] = 1
            elif code in passed_on or cut_short[command]:
                harmless[command] = code
            elif code and command.end > command.start:
                part = None if command is script.whole else script.text[command.start : command.end]
                failures[code, part] = None
        return list(failures)

    def _recorded(self, script: Script, status: int) -> Iterator[tuple[ShellCommand, int]]:
        if script.greps and _lone_filter(self._text):
            yield script.greps[0], status
        with suppress(FileNotFoundError), open(self._statuses, "rb") as lines:
            os.unlink(self._statuses)
            for number, code in map(bytes.split, lines):
                yield script.marked[int(number)], int(code)
        yield script.whole, status


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> Script | None:
    with suppress(UnknownSyntax, RecursionError):
        return Script(text)
    return None  # so it runs as it is, and only the shell's own status counts


@functools.lru_cache(maxsize=16)
def _lone_filter(text: str) -> list[str] | None:
    """Returns the words of a filter that needs no shell, whose start costs more than its own."""
    has_settings = any(name.startswith("BASH_") for name in os.environ)  # or exported functions
    if has_settings or not (FILTER.match(text) and _NOTHING_TO_EXPAND.fullmatch(text)):
        return None
    name, *arguments = shlex.split(text)
    return [name, *["-a"] * (name in _GREPS), *arguments] if shutil.which(name) else None


def _wrapped(script: Script) -> str:
    # `||` would switch `set -e` off within the command, and a trap would overwrite PIPESTATUS.
    by_trap = re.search(r"\bset\s+[-+]", script.text)
    insertions = []  # position, order at that position, text
    for number, command in enumerate(script.marked):
        if by_trap:
            before, after = f" ( __at_exit {number} $? && :; ( ", " ) )"
        else:
            before, after = " { ( ", f" ) && __ended {number} 0 || __ended {number} $?; }}"
        if command in script.restarts:  # an earlier "no match" excuses nothing from here on
            insertions.append((command.start, 1, f" __ended {number} $? && :; "))
        elif command in script.relays:
            insertions.append((command.start, 2, f"{before}command -p cat{after} |"))
        elif command in script.piped:
            insertions += [(command.start, 3, before), (command.end, 0, after)]
        else:
            insertions.append((command.start, 4, f"__grep {number} "))
    text = script.text
    for position, _, inserted in sorted(insertions, reverse=True):
        text = text[:position] + inserted + text[position:]
    return text
