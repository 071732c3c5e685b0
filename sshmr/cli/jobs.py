"""The commands that read past jobs' records, and contact no host: jobs, logs and report."""

import json
import os
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path

import click

from sshmr.cli.conventions import Subcommand
from sshmr.cli.options import F, option
from sshmr.cli.table import aligned
from sshmr.cli.terminal import clipped, say, write_lines, write_results
from sshmr.errors import SshmrError, UsageError, labelled, os_errors_as
from sshmr.inventory import fold_hosts
from sshmr.report.wording import describe_input, describe_job, describe_work, gather_logs
from sshmr.store.record import JobRecord, Status
from sshmr.wording import counted, duration

JOBS_EXAMPLE = """sshmr jobs --json | jq -r '.[] | select(.resumable).id'"""
LOGS_EXAMPLES = """
    sshmr logs
    sshmr logs 20270102-k3f9qm --host web03
"""
REPORT_OUTPUT = "The page to write, or - for stdout. Default: sshmr-JOB_ID.html."
HOSTS_WIDTH = 24
OFFERED_JOBS = 30
LATEST_JOBS = 10  # that a terminal gets


def job_argument(required: bool = False) -> Callable[[F], F]:
    def complete(_context: object, _parameter: object, typed: str) -> list[str]:
        ids = [record.id for record in JobRecord.all() if record.id.startswith(typed)]
        return ids[:OFFERED_JOBS]

    return click.argument("job_id", required=required, shell_complete=complete)


def readable_records(unlisted: bool = False) -> Iterator[JobRecord]:
    """Yields the records, newest first. A damaged one is skipped, so that it blocks no other."""
    for record in JobRecord.all(unlisted):
        try:
            _ = record.request, record.status()
        except SshmrError as error:
            say(f"skipping {record.id}: {error.message}")
        else:
            yield record


@click.command(cls=Subcommand, epilog=JOBS_EXAMPLE)
@click.option("--json", "as_json", is_flag=True, help="Prints a JSON array.")
def jobs(as_json: bool) -> None:
    """List past jobs, newest first."""
    found = {record: record.status() for record in readable_records()}
    if as_json:
        write_lines([json.dumps(list(map(_entry, found, found.values())), indent=2)])
    elif found:
        shown = list(found)[: LATEST_JOBS if sys.stdout.isatty() else None]
        header = ["JOB", "STATE", "STARTED", "TOOK", "HOSTS", "WHAT"]
        write_lines(map(clipped, aligned([header, *map(_row, shown, found.values())])))
        if len(shown) < len(found):
            write_lines([f"{len(found) - len(shown):,} more; `sshmr jobs | less` shows them all"])
        if any(status.resumable for status in found.values()) and sys.stdout.isatty():
            write_lines(["* sshmr resume continues it, and sshmr clean removes what it left"])
    else:
        say("no job has been run yet")


def _seconds(record: JobRecord, status: Status) -> float | None:
    ended = time.time() if status.state == "running" else status.ended
    return round(ended - record.request.started, 3) if ended else None


def _entry(record: JobRecord, status: Status) -> dict[str, object]:
    request = record.request
    started = datetime.fromtimestamp(request.started, timezone.utc)
    return {
        "id": record.id,
        "state": status.state,
        "resumable": status.resumable,
        "started": started.isoformat(timespec="seconds"),
        "seconds": _seconds(record, status),
        "hosts": [host.name for host in request.cluster.hosts],
        "job": describe_work(request.job),
        "input": describe_input(request.job),
        "output": request.job.output,
        "error": status.error,
        "unclean_hosts": list(status.unclean),
    }


def _row(record: JobRecord, status: Status) -> list[str]:
    request, seconds = record.request, _seconds(record, status)
    hosts = fold_hosts(host.name for host in request.cluster.hosts) or "Spark"
    return [
        record.id,
        status.state + ("*" if status.resumable else ""),
        time.strftime("%b %d %H:%M", time.localtime(request.started)),
        "" if seconds is None else duration(seconds),
        hosts if len(hosts) <= HOSTS_WIDTH else counted(len(request.cluster.hosts), "host"),
        describe_job(request.job),
    ]


@click.command(cls=Subcommand, epilog=LOGS_EXAMPLES)
@job_argument()
@click.option("--host", metavar="NAME", help="Only this host's tasks.")
@click.option("--task", metavar="TASK", help="Only this task, such as m00012.")
def logs(job_id: str | None, host: str | None, task: str | None) -> None:
    """Show the tasks' stderr, failed ones first.

    Without JOB_ID, those of the latest job. No host is contacted.
    """
    record = JobRecord.find(job_id)
    history = list(record.history())
    for field, wanted in (("host", host), ("task", task)):
        history = [one for one in history if wanted in (None, getattr(one, field, None))]
        if wanted is not None and not history:
            raise UsageError(
                f"nothing in the job {record.id} ran with the {field} {wanted}",
                next=f"sshmr logs {record.id} shows every host and task",
            )
    found, status = gather_logs(record, history), record.status()
    for log in found:
        heading = f"{log.title}: {log.message}" if log.message else log.title
        stderr = textwrap.indent(log.stderr.rstrip("\n"), "  | ", lambda line: True)
        write_lines([*filter(None, [labelled(f"== {heading}", log.rows), stderr]), ""])
    if not found:
        say(f"no task of the job {record.id} failed or wrote to stderr")
    if status.error and not any(log.message for log in found):
        say(f"the job failed: {status.error}")


@click.command(cls=Subcommand, epilog="sshmr report -o report.html")
@job_argument()
@option(None, "-o", "--output", metavar="FILE", help=REPORT_OUTPUT)
def report(job_id: str | None, output: str | None) -> None:
    """Write a job's report, as one HTML file.

    Without JOB_ID, that of the latest job. It may have failed, or still be running.
    """
    from sshmr.report.page import SIGNATURE, render_report

    record = JobRecord.find(job_id)
    page = render_report(record).encode()
    if output == "-":
        return write_results(iter([page]), retry="")
    path, advice = output or f"sshmr-{record.id}.html", "name another file with -o"
    with os_errors_as(UsageError, f"cannot write {path}", next=advice):
        if os.path.isfile(path) and os.path.getsize(path):
            with open(path, "rb") as old:
                if SIGNATURE.encode() not in old.read(1000):
                    raise UsageError(f"{path} exists, and is no report", next=advice)
        Path(path).write_bytes(page)
    say(f"wrote {path}")
