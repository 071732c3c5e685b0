"""Slips on a command line that Click would accept, or explain badly.

Most come from the shell, which has split a command or expanded a pattern that had no quotes.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

import click

from sshmr.errors import UsageError

# Click keeps the last of a repeated option, where a user of these would mean them all.
_ONCE = {
    "hosts": "put commas between the hosts: -H web1,web2",
    "cluster": "list all the hosts in one inventory",
    "aggregate": "run a job for each",
    **dict.fromkeys(("mapper", "combiner", "reducer"), "join the commands with | in one"),
}


class _Setting(NamedTuple):
    option: click.Option
    flag: str  # as it was typed
    value: str


def check_words(context: click.Context, words: Sequence[str]) -> None:
    """Raises at the first slip. What it lets through is still Click's to judge."""
    parameters = context.command.get_params(context)
    options = {flag: p for p in parameters if isinstance(p, click.Option) for flag in p.opts}
    places = [p.name for p in parameters if isinstance(p, click.Argument)]
    if any(word in context.help_option_names for word in words):
        return
    settings: list[_Setting] = []
    rest = iter(words)
    for word in rest:
        last = settings[-1] if settings else None
        if word == "--":
            return
        if word == "-" or not word.startswith("-"):
            if not _fits(word, places.pop(0) if places else None, last):
                raise _stray(context, word, last)
            continue
        if "-" + (name := word.partition("=")[0]) in options:  # -output would be -o utput
            raise UsageError(f"{name} needs two dashes", next=f"write -{name}")
        flag, attached = _split(word)
        if flag not in options:
            if not word.startswith("--") and (advice := _quoting(last)):
                raise UsageError(f"there is no option {word}", next=advice)
            return
        if options[flag].is_flag:
            if attached:  # short options run together
                return
            continue
        value = next(rest, None) if attached is None else attached
        if value is None or (attached is None and value in options):
            raise UsageError(f"{flag} needs a value", next=_quoting(last))
        option = options[flag]
        if option.name in _ONCE and any(s.option is option and s.value != value for s in settings):
            raise UsageError(f"{flag} is given twice", next=_ONCE[option.name])
        settings.append(_Setting(option, flag, value))


def _split(word: str) -> tuple[str, str | None]:
    """The flag, and a value in the same word."""
    if not word.startswith("--"):
        return word[:2], word[2:] or None
    flag, equals, value = word.partition("=")
    return flag, value if equals else None


def _fits(word: str, place: str | None, last: _Setting | None) -> bool:
    if place == "job_id":
        return bool(word) and not _meant_for_option(word)
    if place != "script":
        return place is not None
    kind, value = (last.option.metavar, last.value) if last else (None, "")
    if not word.endswith(".py"):
        is_bare = os.path.isfile(word) and not os.path.splitext(word)[1]
        return is_bare and kind not in ("GLOB", "CMD", "PATH")
    # Taking the second file of *.py, or a mapper's script, for the job would run it.
    expanded = kind == "GLOB" and value.endswith(".py") and os.path.exists(value)
    return not (expanded or (kind == "CMD" and re.fullmatch(r"\S*python[\d.]*", value)))


def _meant_for_option(word: str) -> str | None:
    """The option whose value this looks like."""
    if re.fullmatch(r"m\d{5,}|r\d+-\d{5,}", word):
        return "--task"
    return {".yaml": "-c", ".yml": "-c", ".html": "-o", ".htm": "-o"}.get(
        os.path.splitext(word)[1].lower()
    )


def _quoting(last: _Setting | None) -> str:
    if not (last and last.option.metavar == "CMD") or " " in last.value:
        return ""
    return f"put the whole command in quotes, as in {last.flag} 'grep -v error'"


def _stray(context: click.Context, word: str, last: _Setting | None) -> UsageError:
    if not word:
        return UsageError("an argument is empty", next="look for an unset variable")
    if word.isspace():
        return UsageError("an argument is blank", next="remove the space after a line's \\")
    advice = _advice(context, word, last) or f"see {context.command_path} --help"
    return UsageError(f"{word!r} belongs to no option", next=advice)


def _advice(context: click.Context, word: str, last: _Setting | None) -> str:
    command, flag, quoted = context.command.name, _meant_for_option(word), shlex.quote(word)
    if (command, flag) in {("run", "-c"), ("check", "-c"), ("report", "-o"), ("logs", "--task")}:
        return f"write {flag} {quoted}"
    if command not in ("run", "check"):
        return "give a JOB_ID first, as sshmr jobs lists them" * (command == "rerun")
    if last and last.option.metavar == "GLOB":
        advice = (
            f"quote a pattern, or the shell expands it into several words: {last.flag} 'logs/*'\n"
            f"give each further path its own {last.flag}"
        )
        return advice + "\nput a job file before the options" * word.endswith(".py")
    if last and last.option.name == "hosts" and re.fullmatch(r"[\w@:.\[\]-]+", word):
        return _ONCE["hosts"]
    if last and last.option.multiple:
        return f"give each value its own {last.flag}"
    if command == "check":
        return f"write {'-c' if os.path.isfile(word) else '-H'} {quoted}"
    if word == "-":
        return "for stdin, write --upload -"
    return _quoting(last) or "a job is one file, ending in .py; name input with -i"
