"""`sshmr run`."""

from __future__ import annotations

import os
from typing import Any

import click

from sshmr.cli.terminal import write_results


def _variables(_context: object, _option: object, settings: tuple[str, ...]) -> dict[str, str]:
    if bare := [setting for setting in settings if "=" not in setting]:
        raise click.BadParameter(f"{bare[0]!r} is not NAME=VALUE")
    return dict(setting.split("=", 1) for setting in settings)


def _statuses(_context: object, _option: object, lists: tuple[str, ...]) -> list[int]:
    words = " ".join(lists).replace(",", " ").split()
    if not all(word.isdecimal() and int(word) < 256 for word in words):
        raise click.BadParameter("give exit statuses from 0 to 255, such as 1 or 1,2")
    return list(map(int, words))


def _choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


@click.command()
@click.argument("script", metavar="[JOB.py]", nargs=-1)
@click.option("-c", "--cluster", metavar="FILE", help="The inventory.")
@click.option("-H", "--hosts", metavar="LIST", help="Host names and ranges, such as 'web[01-20]'.")
@click.option("-i", "--input", multiple=True, metavar="GLOB", help="Each host's own files.")
@click.option(
    "--shared-input",
    multiple=True,
    metavar="GLOB",
    help="Files that several hosts see. Each is read once.",
)
@click.option("--upload", multiple=True, metavar="GLOB", help="Files on this machine; - is stdin.")
@click.option(
    "--format",
    type=_choice("lines", "raw", "csv", "jsonl", "whole"),
    help="What a record is. Default: lines.",
)
@click.option("--encoding", metavar="NAME", help="The input's encoding. Default: UTF-8.")
@click.option("--delimiter", metavar="CHAR", help="A CSV's separator, where it cannot be told.")
@click.option("--mapper", metavar="CMD", help="A shell command that prints key<TAB>value lines.")
@click.option("--combiner", metavar="CMD", help="Reduces a map's output before the shuffle.")
@click.option("--reducer", metavar="CMD", help="A shell command that reads lines sorted by key.")
@click.option(
    "--aggregate",
    type=_choice("count", "sum", "min", "max", "mean", "distinct"),
    help="A built-in combiner and reducer.",
)
@click.option("--top", type=click.IntRange(1), metavar="N", help="Only the N largest values.")
@click.option(
    "-n",
    "--reducers",
    type=click.IntRange(0),
    metavar="N",
    help="Exactly N partitions and parts; 0 is map-only.",
)
@click.option(
    "--key-fields", type=click.IntRange(1), metavar="N", help="The key is the first N fields."
)
@click.option(
    "--partition-fields",
    type=click.IntRange(1),
    metavar="N",
    help="Partition on the key's first N fields.",
)
@click.option("--total-order", is_flag=True, default=None, help="The parts join in sorted order.")
@click.option("--file", multiple=True, metavar="PATH", help="Ships a file or folder to each task.")
@click.option(
    "--env",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_variables,
    help="Sets a variable for each task.",
)
@click.option(
    "--ok-exit",
    multiple=True,
    metavar="CODES",
    callback=_statuses,
    help="Exit statuses that count as success, such as 1 for grep.",
)
@click.option("-o", "--output", metavar="DIR", help="A new folder for the parts. Default: stdout.")
@click.option("--output-format", type=_choice("tsv", "jsonl"), help="How pairs are written.")
@click.option("--keep-remote", is_flag=True, help="Leaves the parts on the hosts.")
@click.option(
    "--slots",
    type=click.IntRange(1),
    metavar="N",
    help="Tasks at once per host. Default: its cores.",
)
@click.option("--memory", metavar="SIZE", help="sshmr's memory per slot. Default: 256M.")
@click.option(
    "--retries", type=click.IntRange(0), metavar="N", help="Attempts after the first. Default: 2."
)
@click.option(
    "--task-timeout",
    type=click.FloatRange(0),
    metavar="S",
    help="Time a task may go without progress; 0 is for ever. Default: 600.",
)
@click.option(
    "--host-timeout",
    type=click.FloatRange(0),
    metavar="S",
    help="How long to wait for a lost host. Default: 120.",
)
@click.option(
    "--allow-partial",
    is_flag=True,
    help="Finishes without unreadable files or lost hosts, and exits with 3.",
)
@click.option("--speculate", is_flag=True, help="Starts backup copies of slow tasks.")
@click.option("--incremental", is_flag=True, help="Maps only files that are new or have changed.")
@click.option(
    "--ignore-names",
    is_flag=True,
    help="Withholds file names from the mapper, so that --incremental survives rotation.",
)
@click.option("--spark", metavar="MASTER", help="Runs the job on Apache Spark, as in 'local[*]'.")
@click.option("-q", "--quiet", is_flag=True, help="No progress and no summary.")
def run(
    script: tuple[str, ...],
    cluster: str | None,
    hosts: str | None,
    spark: str | None,
    quiet: bool,
    **options: Any,
) -> int:
    """Run a job: a Python job file, or shell commands."""
    from sshmr.cli.summary import conclude
    from sshmr.coordinator import lifecycle
    from sshmr.inventory import choose_cluster
    from sshmr.job import make_job
    from sshmr.journal import Record

    if len(script) > 1 or (script and os.path.isfile(script[0]) and _is_data(script[0], options)):
        raise click.UsageError(
            f"{script[-1]} is no job file. Did the shell expand a pattern? Put it in quotes."
        )
    if spark is not None and (cluster or hosts):
        raise click.UsageError("--spark uses Spark's own machines: leave out -c and -H")
    job = make_job(script=script[0] if script else None, **options)
    if spark is not None:
        from sshmr.spark import run_on_spark

        record = Record.create()
        return conclude(record, run_on_spark(record, job, spark, write_results), quiet)
    where = choose_cluster(cluster, hosts)
    record = Record.create()
    return conclude(record, lifecycle.start(record, job, where, write_results), quiet)


def _is_data(path: str, options: dict[str, Any]) -> bool:
    patterns = (*options["input"], *options["shared_input"], *options["upload"])
    return not path.endswith(".py") and any(map(os.path.exists, patterns))
