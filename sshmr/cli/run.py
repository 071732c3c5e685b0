"""`sshmr run`."""

from __future__ import annotations

from functools import partial
from typing import Any

import click

from sshmr.cli.conventions import Command, Option, paths, verbosity
from sshmr.errors import UsageError

EXAMPLES = """
    # The ten busiest URLs in twenty servers' own logs
    sshmr run -H 'web[01-20]' -i '/var/log/nginx/access.log*' \\
        --mapper 'cut -d" " -f7' --aggregate count --top 10

    # A Python job on this machine's cores: rehearse it, then run it
    sshmr run wordcount.py -i 'books/*.txt' --sample 5
    sshmr run wordcount.py -i 'books/*.txt' -o counts

    # Spread this machine's data over a cluster
    zcat big.gz | sshmr run -c cluster.yaml --upload - --mapper ./slow -n 0 \\
        --file slow
"""
# Spelled out, so that --help and completion need not load the engine.
FORMATS = ("lines", "raw", "csv", "jsonl", "whole")
AGGREGATES = ("count", "sum", "min", "max", "mean", "distinct")

_where = partial(click.option, cls=Option, heading="Where to run (default: this machine's cores)")
_input = partial(click.option, cls=Option, heading="Input (quote the patterns)")
_work = partial(click.option, cls=Option, heading="The job")
_keys = partial(click.option, cls=Option, heading="Keys and partitions")
_output = partial(click.option, cls=Option, heading="Output")
_limits = partial(click.option, cls=Option, heading="Resources and failures")
_positive: dict[str, Any] = {"type": click.IntRange(1), "metavar": "N"}
_natural: dict[str, Any] = {"type": click.IntRange(0), "metavar": "N"}
_seconds: dict[str, Any] = {"type": click.FloatRange(0), "metavar": "S"}
_patterns: dict[str, Any] = {"multiple": True, "metavar": "GLOB", "shell_complete": paths}


def _variables(_context: object, _option: object, settings: tuple[str, ...]) -> dict[str, str]:
    if bare := [setting for setting in settings if "=" not in setting]:
        raise click.BadParameter(f"{bare[0]!r} is not NAME=VALUE")
    return dict(setting.split("=", 1) for setting in settings)


def _statuses(_context: object, _option: object, lists: tuple[str, ...]) -> list[int]:
    words = " ".join(lists).replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 4 and int(word) < 256 for word in words):
        raise click.BadParameter("give exit statuses from 0 to 255, such as 1 or 1,2")
    return list(map(int, words))


def _choice(*names: str) -> dict[str, Any]:
    return {"type": click.Choice(names, case_sensitive=False), "metavar": "NAME"}


@click.command(cls=Command, epilog=EXAMPLES, no_args_is_help=True)
@click.argument("script", metavar="[JOB.py]", required=False, shell_complete=paths)
@_where("-c", "--cluster", metavar="FILE", shell_complete=paths, help="The inventory.")
@_where("-H", "--hosts", metavar="LIST", help="Host names and ranges, such as 'web[01-20]'.")
@_where("--spark", metavar="MASTER", help="Runs the job on Apache Spark, as in 'local[*]'.")
@_input("-i", "--input", **_patterns, help="Each host's own files. Repeatable.")
@_input("--shared-input", **_patterns, help="Files that several hosts see. Each is read once.")
@_input("--upload", **_patterns, help="Files on this machine, or - for stdin.")
@_input(
    "--format",
    **_choice(*FORMATS),
    help=f"What a record is: {', '.join(FORMATS)}. Default: lines.",
)
@_input("--encoding", metavar="NAME", help="The input's encoding. Default: UTF-8.")
@_input("--delimiter", metavar="CHAR", help="A CSV's separator, where it cannot be told.")
@_input("--incremental", is_flag=True, help="Maps only files that are new or have changed.")
@_input(
    "--ignore-names",
    is_flag=True,
    help="Withholds file names from the mapper, so that --incremental survives rotation.",
)
@_work("--mapper", metavar="CMD", help="A shell command that prints key<TAB>value lines.")
@_work("--combiner", metavar="CMD", help="Reduces a map's output before the shuffle.")
@_work("--reducer", metavar="CMD", help="A shell command that reads lines sorted by key.")
@_work(
    "--aggregate",
    **_choice(*AGGREGATES),
    help=f"A built-in combiner and reducer: {', '.join(AGGREGATES)}.",
)
@_work("--top", **_positive, help="Only the N results with the largest values.")
@_work(
    "--file",
    multiple=True,
    metavar="PATH",
    shell_complete=paths,
    help="Ships a file or folder to each task.",
)
@_work(
    "--env",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_variables,
    help="Sets a variable for each task.",
)
@_work(
    "--ok-exit",
    multiple=True,
    metavar="CODES",
    callback=_statuses,
    help="Exit statuses that count as success, such as 1 for grep.",
)
@_work("--sample", **_positive, help="Rehearses on N records per host, and shows each stage.")
@_keys("-n", "--reducers", **_natural, help="Exactly N partitions and parts; 0 is map-only.")
@_keys("--key-fields", **_positive, help="The key is the first N fields. Default: 1.")
@_keys("--partition-fields", **_positive, help="Partitions on the key's first N fields.")
@_keys("--total-order", is_flag=True, default=None, help="The parts join in sorted order.")
@_output(
    "-o",
    "--output",
    metavar="DIR",
    shell_complete=paths,
    help="A new folder for the parts. Default: stdout.",
)
@_output(
    "--output-format",
    **_choice("tsv", "jsonl"),
    help="How pairs are written: tsv, jsonl. Default: tsv.",
)
@_output("--keep-remote", is_flag=True, help="Leaves the parts on the hosts.")
@_limits("--slots", **_positive, help="Tasks at once per host. Default: its cores.")
@_limits("--memory", metavar="SIZE", help="sshmr's memory per slot. Default: 256M.")
@_limits("--retries", **_natural, help="Attempts after the first. Default: 2.")
@_limits(
    "--task-timeout",
    **_seconds,
    help="Time a task may go without progress; 0 is for ever. Default: 600.",
)
@_limits("--host-timeout", **_seconds, help="How long to wait for a lost host. Default: 120.")
@_limits(
    "--allow-partial",
    is_flag=True,
    help="Finishes without unreadable files or lost hosts, and exits with 3.",
)
@_limits("--speculate", is_flag=True, help="Starts backup copies of slow tasks.")
@verbosity
def run(
    cluster: str | None,
    hosts: str | None,
    spark: str | None,
    sample: int | None,
    quiet: bool,
    verbose: bool,
    **options: Any,
) -> int:
    """Run a job: a Python job file, or shell commands."""
    from sshmr.cli.stdin import mention_stdin
    from sshmr.inventory import choose_cluster
    from sshmr.job.options import make_job

    where = choose_cluster(cluster, hosts, spark)
    if spark is not None and sample:
        raise UsageError("--sample does not run on Spark", next="leave out --spark to rehearse")
    job = make_job(**options)
    if not quiet and spark is None:
        mention_stdin(job, where)
    if sample:
        from sshmr.cli.sample import show_sample

        return show_sample(job, where, sample, quiet)
    if spark is not None:
        from sshmr.cli.summary import conclude
        from sshmr.cli.terminal import write_results
        from sshmr.spark import run_on_spark
        from sshmr.store.record import JobRecord

        record = JobRecord.create()
        return conclude(record, run_on_spark(record, job, spark, write_results), quiet)
    from sshmr.cli.progress.watch import start_job

    return start_job(job, where, quiet, verbose)
