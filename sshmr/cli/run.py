"""`sshmr run`."""

from __future__ import annotations

from typing import Any

import click

from sshmr.cli.conventions import Option, Subcommand, paths, verbosity
from sshmr.cli.job_options import WHERE, host_options, job_options
from sshmr.cli.terminal import mention_stdin
from sshmr.errors import UsageError
from sshmr.inventory import choose_cluster
from sshmr.job.flags import WORK
from sshmr.job.options import make_job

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


@click.command(cls=Subcommand, epilog=EXAMPLES, no_args_is_help=True)
@click.argument("script", metavar="[JOB.py]", required=False, shell_complete=paths)
@host_options
@click.option(
    "--spark",
    cls=Option,
    heading=WHERE,
    metavar="MASTER",
    help="Runs the job on Apache Spark, as in 'local[*]'.",
)
@job_options()
@click.option(
    "--sample",
    cls=Option,
    heading=WORK,
    type=click.IntRange(1),
    metavar="N",
    help="Rehearses on N records per host, and shows each stage.",
)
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
