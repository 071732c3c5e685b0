"""The command line's options, made from their declarations in `Job`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click
from msgspec import inspect

from sshmr.cli.conventions import Option, paths
from sshmr.job.flags import Flag
from sshmr.job.options import Job, job_flags

F = TypeVar("F", bound=Callable[..., Any])

WHERE = "Where to run (default: this machine's cores)"


def host_options(command: F) -> F:
    def option(*names: str, **settings: Any) -> Callable[[F], F]:
        return click.option(*names, cls=Option, heading=WHERE, **settings)

    cluster = option("-c", "--cluster", metavar="FILE", shell_complete=paths, help="The inventory.")
    hosts = option(
        "-H", "--hosts", metavar="LIST", help="Hosts such as 'web[01-20]'; with -c, also @GROUP."
    )
    return cluster(hosts(command))


def job_options(names: Iterable[str] = ()) -> Callable[[F], F]:
    """Adds the options with these fields' names, or all. One that is left out arrives as None."""

    def add(command: F) -> F:
        struct = inspect.type_info(Job)
        assert isinstance(struct, inspect.StructType)
        kinds = {field.name: field.type for field in struct.fields}
        for name in reversed(list(names or job_flags())):
            flag = job_flags()[name]
            command = click.option(
                *filter(None, (flag.short, flag.spelling(name), name)),
                cls=Option,
                heading=flag.heading,
                help=flag.help,
                metavar=flag.metavar,
                **_settings(flag, kinds[name]),
            )(command)
        return command

    return add


def _settings(flag: Flag, kind: inspect.Type) -> dict[str, Any]:
    if isinstance(kind, inspect.UnionType):
        kind = next(one for one in kind.types if not isinstance(one, inspect.NoneType))
    settings: dict[str, Any] = {}
    if flag.metavar in ("GLOB", "PATH", "DIR"):
        settings["shell_complete"] = paths
    if isinstance(kind, inspect.VarTupleType | inspect.DictType):
        settings["multiple"] = True
    elif isinstance(kind, inspect.BoolType):
        settings |= {"is_flag": True, "default": None}
    elif flag.choices:
        settings["type"] = click.Choice(list(flag.choices), case_sensitive=False)
    elif isinstance(kind, inspect.IntType) and not flag.parse:
        settings["type"] = click.IntRange(kind.ge, kind.le)
    elif isinstance(kind, inspect.FloatType) and not flag.parse:
        settings["type"] = click.FloatRange(kind.ge)
    return settings
