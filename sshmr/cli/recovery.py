"""The commands that return to a past job's hosts: resume, rerun and clean.

A job keeps a copy of its inventory, and `-c` gives it new ways to reach those hosts.
"""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import click

from sshmr.cli.conventions import Subcommand
from sshmr.cli.jobs import job_argument, readable_records
from sshmr.cli.options import option, verbosity
from sshmr.cli.progress.watch import watch
from sshmr.cli.terminal import say, write_results
from sshmr.coordinator.commands.recovery import clean_jobs, rerun_task, resumption
from sshmr.errors import HostError, UsageError
from sshmr.inventory import Cluster, fold_hosts, read_inventory
from sshmr.job.flags import variables
from sshmr.query.tables.advice import in_sql_terms
from sshmr.report.wording import describe_job
from sshmr.store.record import JobRecord
from sshmr.wording import counted, size

RESUME_EXAMPLES = """
    sshmr resume
    sshmr resume 20270102-k3f9qm --allow-partial
"""
RERUN_EXAMPLES = """
    # As a failed job's error gives it. Edit the job file and repeat, to try a fix
    sshmr rerun 20270102-k3f9qm m00012
"""

_inventory = option(None, "-c", "--cluster", metavar="FILE", help="New ways to reach its hosts.")


@contextmanager
def _advising_on_inventory() -> Iterator[None]:
    """Mentions -c in a host's error, since editing the inventory alone would change nothing."""
    try:
        yield
    except HostError as error:
        error.advise("a job keeps its inventory: give the corrected one with -c (same folders)")
        raise


@click.command(cls=Subcommand, epilog=RESUME_EXAMPLES)
@job_argument()
@_inventory
@click.option("--allow-partial", is_flag=True, help="Finishes without what is still missing.")
@verbosity
@_advising_on_inventory()
def resume(
    job_id: str | None, cluster: str | None, allow_partial: bool, quiet: bool, verbose: bool
) -> int:
    """Continue an interrupted or failed job.

    Without JOB_ID, the latest one that can be continued.
    """
    record = JobRecord.find(job_id) if job_id else _latest_unfinished()
    _update_hosts([record], cluster)
    if not quiet and record.status().resumable:
        say(f"resuming {record.id}: {describe_job(record.request.job)}")
    program = resumption(record, write_results, allow_partial)
    with in_sql_terms() if record.request.job.program == "sql" else nullcontext():
        return watch(record.request.cluster, None, program, quiet, verbose, record)


def _latest_unfinished() -> JobRecord:
    for record in readable_records():
        status = record.status()
        if status.state == "running":  # the user means this one, and not one abandoned long ago
            advice = "wait for it, or name another job; sshmr jobs lists them"
            raise UsageError(f"the job {record.id} is still running", next=advice)
        if status.resumable:
            return record
    return JobRecord.find(None)


@click.command(cls=Subcommand, epilog=RERUN_EXAMPLES, no_args_is_help=True)
@job_argument(required=True)
@click.argument("task")
@click.option("--env", metavar="NAME=VALUE", multiple=True, help="Sets a variable. Repeatable.")
@_inventory
@_advising_on_inventory()
def rerun(job_id: str, task: str, env: tuple[str, ...], cluster: str | None) -> None:
    """Run one task of a past job again, on its host.

    It reads the same input with the job's files as they are now. Its output is discarded.
    """
    _update_hosts([record := JobRecord.find(job_id)], cluster)
    records, written, _ = rerun_task(record, task, variables("--env", env), say)["produced"]
    say(f"{task} succeeded; its {counted(records, 'record')} ({size(written)}) went nowhere")


@click.command(cls=Subcommand)
@job_argument()
@_inventory
@_advising_on_inventory()
def clean(job_id: str | None, cluster: str | None) -> None:
    """Remove what unfinished jobs and caches left on the hosts.

    Without JOB_ID, that of every job which is not running. A job that was cleaned cannot be
    resumed. Its logs and its report stay.
    """
    records = [JobRecord.find(job_id)] if job_id else list(readable_records(unlisted=True))
    reach = _update_hosts([r for r in records if r.status().has_leftovers], cluster, bool(job_id))
    cleaned = None
    for cleaned in clean_jobs(records, bool(job_id), reach):
        say(cleaned)
    if not cleaned:
        say("nothing to clean")


def _update_hosts(
    records: list[JobRecord], inventory: str | None, must_match: bool = True
) -> Callable[[Cluster], Cluster | None]:
    """Gives the records the inventory's logins. Returns what does the same for any cluster."""
    if inventory is None:
        return lambda cluster: None
    listed = read_inventory(inventory)

    def reach(cluster: Cluster) -> Cluster | None:
        newer = listed.only({host.name for host in cluster.hosts})
        return cluster.reached_as_in(replace(newer, named_by=shlex.join(["-c", inventory])))

    for record in records:
        if cluster := reach(record.request.cluster):
            with record.locked():
                record.change_cluster(cluster)
        elif must_match:
            names = fold_hosts([host.name for host in record.request.cluster.hosts])
            raise UsageError(f"{inventory} names none of the job's hosts", hosts=names)
    return reach
