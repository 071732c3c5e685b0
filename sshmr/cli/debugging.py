"""The commands that look into a job: logs, rerun and report."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from sshmr.cli.conventions import Subcommand, job_argument, paths
from sshmr.cli.inventory_option import advising_on_inventory, inventory_option, update_hosts
from sshmr.cli.terminal import say, write_lines
from sshmr.errors import JobFailed, UsageError, labelled
from sshmr.wording import counted, size

if TYPE_CHECKING:
    from sshmr.report.logs import Log

LOGS_EXAMPLES = """
    sshmr logs
    sshmr logs 20270102-k3f9qm --host web03
"""
RERUN_EXAMPLES = """
    # As a failed job's error gives it. Edit the job file and repeat, to try a fix
    sshmr rerun 20270102-k3f9qm m00012
"""


@click.command(cls=Subcommand, epilog=LOGS_EXAMPLES)
@job_argument()
@click.option("--host", metavar="NAME", help="Only this host's tasks.")
@click.option("--task", metavar="TASK", help="Only this task, such as m00012.")
def logs(job_id: str | None, host: str | None, task: str | None) -> None:
    """Show the tasks' stderr, failed ones first.

    Without JOB_ID, those of the latest job. No host is contacted.
    """
    from sshmr.report.logs import gather_logs
    from sshmr.store.record import JobRecord

    record = JobRecord.find(job_id)
    history = list(record.history())
    for field, wanted in (("host", host), ("task", task)):
        if wanted is not None:
            history = [entry for entry in history if getattr(entry, field, None) == wanted]
            if not history:
                raise UsageError(
                    f"nothing in the job {record.id} ran with the {field} {wanted}",
                    next=f"sshmr logs {record.id} shows every host and task",
                )
    found, status = gather_logs(record, history), record.status()
    write_lines(line for log in found for line in _log_lines(log))
    if not found:
        say(f"no task of the job {record.id} failed or wrote to stderr")
    if status.error and not any(log.message for log in found):
        say(f"the job failed: {status.error}")


def _log_lines(log: Log) -> Iterator[str]:
    heading = f"{log.title}: {log.message}" if log.message else log.title
    yield labelled(f"== {heading}", log.rows)
    if log.stderr:
        yield textwrap.indent(log.stderr.rstrip("\n"), "  | ", lambda line: True)
    yield ""


@click.command(cls=Subcommand, epilog=RERUN_EXAMPLES, no_args_is_help=True)
@job_argument(required=True)
@click.argument("task")
@click.option("--env", metavar="NAME=VALUE", multiple=True, help="Sets a variable. Repeatable.")
@inventory_option
@advising_on_inventory()
def rerun(job_id: str, task: str, env: tuple[str, ...], cluster: str | None) -> None:
    """Run one task of a past job again, on its host.

    It reads the same input with the job's files as they are now. Its output is discarded.
    """
    from sshmr.coordinator.commands import rerun as rerunning
    from sshmr.coordinator.explain import on_hosts
    from sshmr.job.flags import variables
    from sshmr.store.record import JobRecord
    from sshmr.transport.session import CallFailed

    def announce(host: str, changed: bool) -> None:
        news = ", with the files that have changed since the job began" * changed
        say(f"running {task}{on_hosts([host])}{news}")

    update_hosts([record := JobRecord.find(job_id)], cluster)
    outcome = rerunning.rerun(record, task, variables("--env", env), announce)
    if outcome.log:
        say(outcome.log.rstrip("\n"))
    if isinstance(outcome, CallFailed):
        problem = outcome.problem
        raise JobFailed(problem.message + on_hosts([problem.host]), **problem.details)
    records, written, _ = outcome.result["produced"]
    say(f"{task} succeeded; its {counted(records, 'record')} ({size(written)}) went nowhere")


@click.command(cls=Subcommand, epilog="sshmr report -o report.html")
@job_argument()
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    shell_complete=paths,
    help="The page to write, or - for stdout. Default: sshmr-JOB_ID.html.",
)
def report(job_id: str | None, output: str | None) -> None:
    """Write a job's report, as one HTML file.

    Without JOB_ID, that of the latest job. It may have failed, or still be running.
    """
    from sshmr.cli.terminal import write_results
    from sshmr.report import SIGNATURE, render_report
    from sshmr.store.record import JobRecord

    record = JobRecord.find(job_id)
    page = render_report(record).encode()
    if output == "-":
        write_results(iter([page]), retry="")
        return
    path = output or f"sshmr-{record.id}.html"
    try:
        if os.path.isfile(path) and os.path.getsize(path):
            with open(path, "rb") as old:
                if SIGNATURE.encode() not in old.read(1000):
                    raise UsageError(
                        f"{path} exists, and is no report", next="name another file with -o"
                    )
        with open(path, "wb") as file:
            file.write(page)
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror}", next="name another file with -o"
        ) from None
    say(f"wrote {path}")
