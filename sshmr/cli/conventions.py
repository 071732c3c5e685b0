"""What the commands have in common: the layout of their help, and shared options."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from sshmr.cli import usage_hints
from sshmr.errors import SshmrError, UsageError

F = TypeVar("F", bound=Callable[..., Any])
OFFERED_JOBS = 30


class Option(click.Option):
    """An option that --help lists under a heading."""

    def __init__(self, *arguments: Any, heading: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.heading = heading


class Subcommand(click.Command):
    """Groups its options by heading, and prints its epilog as examples, with no rewrapping."""

    allow_extra_args = True  # to be refused with advice, below

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        for option in self.params:
            if option.name in usage_hints.ONLY_ONCE:
                option.multiple, option.callback = True, usage_hints.only_value

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing or isinstance(self, click.Group):
            return super().parse_args(ctx, args)
        usage_hints.check_options(ctx, args)
        try:
            rest = super().parse_args(ctx, list(args))
        except (click.NoSuchOption, click.BadOptionUsage) as error:
            short = not error.option_name.startswith("--")
            if short and (advice := usage_hints.quoting_advice(ctx, args, error.option_name)):
                raise UsageError(error.format_message(), next=advice) from None
            raise
        usage_hints.check_arguments(ctx, args)
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                rest = "Other options" if sections.keys() - {"Options"} else "Options"
                heading = option.heading if isinstance(option, Option) else rest
                sections.setdefault(heading, []).append((row[0], option.help or ""))
        width = max(len(names) for rows in sections.values() for names, _ in rows)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl([(names.ljust(width), text) for names, text in rows])

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.epilog:
            with formatter.section("Examples"):
                formatter.write(textwrap.indent(textwrap.dedent(self.epilog).strip(), "  ") + "\n")


def paths(_context: object, _parameter: object, typed: str) -> list[CompletionItem]:
    """Leaves completion to the shell, where click.Path would also check the value."""
    return [CompletionItem(typed, type="file")]


def _job_ids(_context: object, _parameter: object, typed: str) -> list[CompletionItem]:
    from sshmr.store.record import JobRecord

    records = [record for record in JobRecord.all() if record.id.startswith(typed)]
    try:
        return [CompletionItem(r.id, help=r.status().state) for r in records[:OFFERED_JOBS]]
    except SshmrError:
        return [CompletionItem(record.id) for record in records[:OFFERED_JOBS]]


def job_argument(required: bool = False) -> Callable[[F], F]:
    return click.argument("job_id", required=required, shell_complete=_job_ids)


def verbosity(command: F) -> F:
    quiet = click.option("-q", "--quiet", is_flag=True, help="No progress and no summary.")
    verbose = click.option(
        "-v", "--verbose", is_flag=True, help="A line for each task, copy and connection."
    )
    return quiet(verbose(command))
