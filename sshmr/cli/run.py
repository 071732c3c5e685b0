"""`sshmr run`."""

import os
import stat
from typing import Any

import click

from sshmr.cli.conventions import Subcommand
from sshmr.cli.options import WHERE, host_options, job_options, option, paths, verbosity
from sshmr.cli.progress.watch import start_job
from sshmr.cli.summary import conclude
from sshmr.cli.terminal import say, write_results
from sshmr.errors import UsageError
from sshmr.inventory import Cluster, choose_cluster
from sshmr.job.flags import WORK
from sshmr.job.options import Job, make_job
from sshmr.store.record import JobRecord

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
@option(WHERE, "--spark", metavar="MASTER", help="Runs the job on Apache Spark, as in 'local[*]'.")
@job_options()
@option(
    WORK,
    "--sample",
    type=click.IntRange(1),
    metavar="N",
    help="Rehearses on N records per host, and shows each stage.",
)
@verbosity
def run(cluster: str | None, hosts: str | None, quiet: bool, verbose: bool, **options: Any) -> int:
    """Run a job: a Python job file, or shell commands."""
    spark, sample = options.pop("spark"), options.pop("sample")
    where = choose_cluster(cluster, hosts, spark)
    if spark is not None and sample:
        raise UsageError("--sample does not run on Spark", next="leave out --spark to rehearse")
    job = make_job(**options)
    if spark is not None:
        from sshmr.spark.run import run_on_spark

        record = JobRecord.create()
        return conclude(record, run_on_spark(record, job, spark, write_results), quiet)
    if not quiet:
        mention_stdin(job, where)
    if sample:
        from sshmr.cli.sample import show_sample

        return show_sample(job, where, sample, quiet)
    return start_job(job, where, quiet, verbose)


def mention_stdin(job: Job, cluster: Cluster) -> None:
    """Says so where a job does not do with stdin what its user may expect."""
    if "-" in job.upload and os.isatty(0):
        say("reading the input from the terminal; Ctrl-D ends it")
    if job.names_input:
        return  # a job in a `while read` loop has a pipe that is not meant for it
    mode = os.fstat(0).st_mode
    if stat.S_ISFIFO(mode) or stat.S_ISREG(mode):
        note = "note: stdin is read only with --upload -"
        if any(host.inputs for host in cluster.hosts):
            note += "; this job reads the inventory's inputs"
        say(note)
