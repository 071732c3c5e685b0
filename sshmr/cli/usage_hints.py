"""Advice for mistakes on a command line, once Click has parsed it or failed to.

Most come from the shell, which has split a command or expanded a pattern that had no quotes.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from itertools import pairwise

import click

from sshmr.errors import UsageError

# Click keeps the last of a repeated option, where a user of these would mean them all.
ONLY_ONCE = {
    "hosts": "put commas between the hosts: -H web1,web2",
    "cluster": "list all the hosts in one inventory",
    "aggregate": "run a job for each",
    **dict.fromkeys(("mapper", "combiner", "reducer"), "join the commands with | in one"),
    **dict.fromkeys(
        ("format", "encoding", "delimiter", "header_line", "record_start", "modified_since"),
        "a job has one format for all its input; run a job for each",
    ),
}


def only_value(_: click.Context, option: click.Parameter, values: Sequence[object]) -> object:
    if len(set(values)) > 1:
        raise UsageError(f"{option.opts[-1]} is given twice", next=ONLY_ONCE[str(option.name)])
    return values[0] if values else None


def quoting_advice(context: click.Context, words: Sequence[str], culprit: str) -> str:
    """For a word that may be the rest of a command that had no quotes."""
    option = _option_before(context, words, culprit)
    if option and option.metavar == "CMD" and " " not in words[max(0, words.index(culprit) - 1)]:
        return f"put the whole command in quotes, as in {option.opts[-1]} 'grep -v error'"
    return ""


def check_options(context: click.Context, words: Sequence[str]) -> None:
    """Click would take -output for `-o utput`, and `-o -q` for a folder named -q."""
    options = _options(context)
    words = words[: words.index("--")] if "--" in words else words
    for word, following in pairwise([*words, ""]):
        if word.startswith("-") and "-" + (name := word.partition("=")[0]) in options:
            raise UsageError(f"{name} needs two dashes", next=f"write -{name}")
        if word in options and not options[word].is_flag and following in options:
            raise UsageError(f"{word} needs a value", next=quoting_advice(context, words, word))


def check_arguments(context: click.Context, words: Sequence[str]) -> None:
    """Refuses a word that is left over, or that was taken for an argument which it cannot be."""
    script, job_id = context.params.get("script"), context.params.get("job_id")
    if script is not None and not _is_job_file(context, words, script):
        raise _stray(context, words, script)
    if job_id is not None and (not job_id or _meant_for_option(job_id)):
        raise _stray(context, words, job_id)
    if context.args:
        raise _stray(context, words, context.args[0])


def _options(context: click.Context) -> dict[str, click.Option]:
    options = (p for p in context.command.params if isinstance(p, click.Option))
    return {flag: option for option in options for flag in option.opts}


def _option_before(context: click.Context, words: Sequence[str], word: str) -> click.Option | None:
    """The nearest one that takes a value."""
    options = _options(context)
    earlier = words[: words.index(word)] if word in words else ()
    found = (options.get(each.partition("=")[0]) for each in reversed(earlier))
    return next((option for option in found if option and not option.is_flag), None)


def _is_job_file(context: click.Context, words: Sequence[str], word: str) -> bool:
    option = _option_before(context, words, word)
    kind, previous = option and option.metavar, words[words.index(word) - 1]
    if not word.endswith(".py"):
        is_bare = os.path.isfile(word) and not os.path.splitext(word)[1]
        return is_bare and kind not in ("GLOB", "CMD", "PATH")
    # Taking the second file of *.py, or a mapper's script, for the job would run it.
    expanded = kind == "GLOB" and previous.endswith(".py") and os.path.exists(previous)
    return not (expanded or (kind == "CMD" and re.fullmatch(r"\S*python[\d.]*", previous)))


def _meant_for_option(word: str) -> str | None:
    """The option whose value this looks like."""
    if re.fullmatch(r"m\d{5,}|r\d+-\d{5,}", word):
        return "--task"
    extension = os.path.splitext(word)[1].lower()
    return {".yaml": "-c", ".yml": "-c", ".html": "-o", ".htm": "-o"}.get(extension)


def _stray(context: click.Context, words: Sequence[str], word: str) -> UsageError:
    if not word:
        return UsageError("an argument is empty", next="look for an unset variable")
    if word.isspace():
        return UsageError("an argument is blank", next="remove the space after a line's \\")
    advice = _advice(context, words, word) or f"see {context.command_path} --help"
    return UsageError(f"{word!r} belongs to no option", next=advice)


def _advice(context: click.Context, words: Sequence[str], word: str) -> str:
    command, option = context.command.name, _option_before(context, words, word)
    if (flag := _meant_for_option(word)) in _options(context):
        return f"write {flag} {shlex.quote(word)}"
    if option and option.metavar == "GLOB":
        flag = option.opts[0]
        advice = [
            f"quote a pattern, or the shell expands it into several words: {flag} 'logs/*'",
            f"give each further path its own {flag}",
        ]
        if word.endswith(".py"):
            advice.append("put a job file before the options")
        return "\n".join(advice)
    if option and option.name == "hosts" and re.fullmatch(r"[\w@:.\[\]-]+", word):
        return ONLY_ONCE["hosts"]
    if quoting := quoting_advice(context, words, word):
        return quoting
    if option and option.multiple and option.name not in ONLY_ONCE:
        return f"give each value its own {option.opts[0]}"
    if word == "-":
        return "for stdin, write --upload -"
    return {
        "run": "a job is one file, ending in .py; name input with -i",
        "check": f"write {'-c' if os.path.isfile(word) else '-H'} {shlex.quote(word)}",
        "sql": "put the whole query in quotes",
    }.get(str(command), "")
