"""What the commands have in common: the layout of their help, and the refusal of slips.

Most slips come from the shell, which split a command or expanded a pattern that had no quotes.
"""

import os
import re
import textwrap
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import click

from sshmr.errors import UsageError

# Click keeps the last of a repeated option, where a user of these would mean them all.
ONLY_ONCE = {
    *("hosts", "cluster", "mapper", "combiner", "reducer", "aggregate"),
    *("format", "encoding", "delimiter", "header_line", "record_start", "modified_since"),
}
_QUOTES = "put a command, query or pattern in quotes, or the shell expands it: -i 'logs/*'"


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
        rest = super().parse_args(ctx, list(args))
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
        raise UsageError(f"{option.opts[-1]} is given twice", next="it takes one value")
    return values[0] if values else None


def _check_options(context: click.Context, words: Sequence[str]) -> None:
    """Refuses -output and `-o -q`, which Click would take for `-o utput` and a folder named -q.

    A pattern of grep's may look like anything.
    """
    options = _options(context)
    words = words[: words.index("--")] if "--" in words else words
    words = ["" if flag in ("-e", "--regexp") else word for flag, word in pairwise(["", *words])]
    for word, following in pairwise([*words, ""]):
        if word.startswith("-") and "-" + (name := word.partition("=")[0]) in options:
            raise UsageError(f"{name} needs two dashes", next=f"write -{name}")
        if word in options and not options[word].is_flag and following in options:
            raise UsageError(f"{word} needs a value", next=_QUOTES)


def _check_arguments(context: click.Context, words: Sequence[str]) -> None:
    """Refuses a word that is left over, or that was taken for an argument which it cannot be."""
    if "" in (context.params.get("job_id"), *context.args):
        raise UsageError("an argument is empty", next="look for an unset variable")
    script = context.params.get("script")
    is_stray = script is not None and not _is_job_file(context, words, script)
    for word in [script] if is_stray else context.args:
        advice = f"{_QUOTES}\nsee {context.command_path} --help"
        raise UsageError(f"{word!r} belongs to no option", next=advice)


def _options(context: click.Context) -> dict[str, click.Option]:
    options = (p for p in context.command.params if isinstance(p, click.Option))
    return {flag: option for option in options for flag in option.opts}


def _is_job_file(context: click.Context, words: Sequence[str], word: str) -> bool:
    """Tells a job file from a further word of the value of the option before it."""
    options, earlier = _options(context), words[: words.index(word)]
    found = (options.get(each.partition("=")[0]) for each in reversed(earlier))
    kind = next((option.metavar for option in found if option and not option.is_flag), None)
    if not word.endswith(".py"):
        is_bare = os.path.isfile(word) and not os.path.splitext(word)[1]
        return is_bare and kind not in ("GLOB", "CMD", "PATH")
    # Taking the second file of *.py, or a mapper's script, for the job would run it.
    previous = earlier[-1] if earlier else ""
    expanded = kind == "GLOB" and previous.endswith(".py") and os.path.exists(previous)
    return not (expanded or (kind == "CMD" and re.fullmatch(r"\S*python[\d.]*", previous)))
