"""The options that commands share. Those of a job are made from their declarations in `Job`."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click
from msgspec import inspect

from sshmr.cli.conventions import Option
from sshmr.job.flags import Flag
from sshmr.job.options import Job, job_flags

F = TypeVar("F", bound=Callable[..., Any])

WHERE = "Where to run (default: this machine's cores)"
paths = click.Path().shell_complete  # as an option's type, click.Path would also check the value


def option(heading: str | None, *names: str, **settings: Any) -> Callable[[F], F]:
    """Declares an option that --help lists under `heading`. One that takes a path completes it."""
    if settings.get("metavar") in ("GLOB", "PATH", "DIR", "FILE"):
        settings["shell_complete"] = paths
    return click.option(*names, cls=Option, heading=heading, **settings)


def host_options(command: F) -> F:
    cluster = option(WHERE, "-c", "--cluster", metavar="FILE", help="The inventory.")
    text = "Hosts such as 'web[01-20]'; with -c, also @GROUP."
    return cluster(option(WHERE, "-H", "--hosts", metavar="LIST", help=text)(command))


def verbosity(command: F) -> F:
    quiet = click.option("-q", "--quiet", is_flag=True, help="No progress and no summary.")
    verbose = click.option(
        "-v", "--verbose", is_flag=True, help="A line for each task, copy and connection."
    )
    return quiet(verbose(command))


def job_options(names: Iterable[str] = ()) -> Callable[[F], F]:
    """Adds the options with these fields' names, or all. One that is left out arrives as None."""

    def add(command: F) -> F:
        struct = inspect.type_info(Job)
        assert isinstance(struct, inspect.StructType)
        kinds = {field.name: field.type for field in struct.fields}
        for name in reversed(list(names or job_flags())):
            flag, kind = job_flags()[name], kinds[name]
            if isinstance(kind, inspect.UnionType):
                kind = next(one for one in kind.types if not isinstance(one, inspect.NoneType))
            command = option(
                flag.heading,
                *filter(None, (flag.short, flag.spelling(name), name)),
                help=flag.help,
                metavar=flag.metavar,
                type=_value_type(flag, kind),
                multiple=isinstance(kind, inspect.VarTupleType | inspect.DictType),
                is_flag=isinstance(kind, inspect.BoolType),
                default=None,
            )(command)
        return command

    return add


def _value_type(flag: Flag, kind: inspect.Type) -> object:
    """Returns the type against which Click checks a value, or None to take it as it is."""
    if flag.choices:
        return click.Choice(list(flag.choices), case_sensitive=False)
    if isinstance(kind, inspect.IntType) and not flag.parse:
        return click.IntRange(kind.ge, kind.le)
    if isinstance(kind, inspect.FloatType) and not flag.parse:
        return click.FloatRange(kind.ge)
    return None
