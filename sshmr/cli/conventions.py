"""What the commands have in common: the layout of their help, and advice on mistakes.

Most mistakes come from the shell, which split a command or expanded a pattern that had no quotes.
"""

import os
import re
import shlex
import textwrap
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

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


class Option(click.Option):
    """An option that --help lists under a heading."""

    def __init__(self, *arguments: Any, heading: str | None, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.heading = heading


class Subcommand(click.Command):
    """Groups its options by heading, and prints its epilog as examples, with no rewrapping."""

    allow_extra_args = True  # to be refused with advice, below

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        for option in self.params:
            if option.name in ONLY_ONCE:
                option.multiple, option.callback = True, _only_value

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing or isinstance(self, click.Group):
            return super().parse_args(ctx, args)
        _check_options(ctx, args)
        try:
            rest = super().parse_args(ctx, list(args))
        except (click.NoSuchOption, click.BadOptionUsage) as error:
            short = not error.option_name.startswith("--")
            if short and (advice := _quoting_advice(ctx, args, error.option_name)):
                raise UsageError(error.format_message(), next=advice) from None
            raise
        _check_arguments(ctx, args)
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                rest = "Other options" if sections.keys() - {"Options"} else "Options"
                heading = getattr(option, "heading", None) or rest
                sections.setdefault(heading, []).append((row[0], option.help or ""))
        width = max(len(names) for rows in sections.values() for names, _ in rows)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl([(names.ljust(width), text) for names, text in rows])

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.epilog:
            with formatter.section("Examples"):
                formatter.write(textwrap.indent(textwrap.dedent(self.epilog).strip(), "  ") + "\n")


def _only_value(_: click.Context, option: click.Parameter, values: Sequence[object]) -> object:
    if len(set(values)) > 1:
        raise UsageError(f"{option.opts[-1]} is given twice", next=ONLY_ONCE[str(option.name)])
    return values[0] if values else None


def _quoting_advice(context: click.Context, words: Sequence[str], culprit: str) -> str:
    """Advises quotes, if the word may be the rest of a command that had none."""
    option = _option_before(context, words, culprit)
    if option and option.metavar == "CMD" and " " not in words[max(0, words.index(culprit) - 1)]:
        return f"put the whole command in quotes, as in {option.opts[-1]} 'grep -v error'"
    return ""


def _check_options(context: click.Context, words: Sequence[str]) -> None:
    """Refuses -output and `-o -q`, which Click would take for `-o utput` and a folder named -q."""
    options = _options(context)
    words = words[: words.index("--")] if "--" in words else words
    for word, following in pairwise([*words, ""]):
        if word.startswith("-") and "-" + (name := word.partition("=")[0]) in options:
            raise UsageError(f"{name} needs two dashes", next=f"write -{name}")
        if word in options and not options[word].is_flag and following in options:
            raise UsageError(f"{word} needs a value", next=_quoting_advice(context, words, word))


def _check_arguments(context: click.Context, words: Sequence[str]) -> None:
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
    """Returns the nearest option before the word that takes a value."""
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
    """Returns the option whose value this looks like."""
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
    if quoting := _quoting_advice(context, words, word):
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
