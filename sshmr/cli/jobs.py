"""The commands that keep track of past jobs: resume, jobs and clean."""

from __future__ import annotations

import json
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

import click

from sshmr.cli.conventions import Subcommand, job_argument, verbosity
from sshmr.cli.inventory_option import advising_on_inventory, inventory_option, update_hosts
from sshmr.cli.terminal import say, write_lines, write_results
from sshmr.errors import SshmrError, UsageError
from sshmr.wording import counted, duration, one_line

if TYPE_CHECKING:
    from sshmr.store.record import JobRecord

RESUME_EXAMPLES = """
    sshmr resume
    sshmr resume 20270102-k3f9qm --allow-partial
"""
JOBS_EXAMPLE = """sshmr jobs --json | jq -r '.[] | select(.resumable).id'"""
HOSTS_WIDTH = 24


@click.command(cls=Subcommand, epilog=RESUME_EXAMPLES)
@job_argument()
@inventory_option
@click.option("--allow-partial", is_flag=True, help="Finishes without what is still missing.")
@verbosity
@advising_on_inventory()
def resume(
    job_id: str | None, cluster: str | None, allow_partial: bool, quiet: bool, verbose: bool
) -> int:
    """Continue an interrupted or failed job.

    Without JOB_ID, the latest one that can be continued.
    """
    from sshmr.cli.progress.watch import watch
    from sshmr.coordinator.commands.resume import resumption
    from sshmr.query.tables.advice import in_sql_terms
    from sshmr.store.record import JobRecord

    record = JobRecord.find(job_id) if job_id else _latest_unfinished()
    update_hosts([record], cluster)
    if not quiet and record.status().resumable:
        say(f"resuming {record.id}: {_what(_entry(record))}")
    program = resumption(record, write_results, allow_partial)
    with in_sql_terms() if record.request.job.program == "sql" else nullcontext():
        return watch(record.request.cluster, None, program, quiet, verbose, record)


def _latest_unfinished() -> JobRecord:
    from sshmr.store.record import JobRecord

    for record in _readable_records():
        status = record.status()
        if status.state == "running":  # the user means this one, and not one abandoned long ago
            raise UsageError(
                f"the job {record.id} is still running",
                next="wait for it, or name another job; sshmr jobs lists them",
            )
        if status.resumable:
            return record
    return JobRecord.find(None)


def _readable_records(unlisted: bool = False) -> Iterator[JobRecord]:
    """Newest first. One damaged record must not block the work on all the others."""
    from sshmr.store.record import JobRecord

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
    entries = list(map(_entry, _readable_records()))
    if as_json:
        write_lines([json.dumps(entries, indent=2)])
    elif entries:
        write_lines(_table(entries))
    else:
        say("no job has been run yet")


def _entry(record: JobRecord) -> dict[str, Any]:
    from sshmr.report.wording import describe_input, describe_work

    request, status = record.request, record.status()
    ended = time.time() if status.state == "running" else status.ended
    started = datetime.fromtimestamp(request.started, timezone.utc)
    return {
        "id": record.id,
        "state": status.state,
        "resumable": status.resumable,
        "started": started.isoformat(timespec="seconds"),
        "seconds": round(ended - request.started, 3) if ended else None,
        "hosts": [host.name for host in request.cluster.hosts],
        "job": describe_work(request.job),
        "input": describe_input(request.job),
        "output": request.job.output,
        "error": status.error,
        "unclean_hosts": list(status.unclean),
    }


def _what(entry: dict[str, Any]) -> str:
    return one_line(f"{entry['job']} {entry['input']}".strip())


def _table(entries: list[dict[str, Any]]) -> Iterator[str]:
    from sshmr.inventory import fold_hosts

    def hosts(names: list[str]) -> str:
        text = fold_hosts(names) if names else "Spark"
        return text if len(text) <= HOSTS_WIDTH else counted(len(names), "host")

    rows = [("JOB", "STATE", "STARTED", "TOOK", "HOSTS", "WHAT")] + [
        (
            entry["id"],
            entry["state"] + ("*" if entry["resumable"] else ""),
            datetime.fromisoformat(entry["started"]).astimezone().strftime("%b %d %H:%M"),
            "" if entry["seconds"] is None else duration(entry["seconds"]),
            hosts(entry["hosts"]),
            _what(entry),
        )
        for entry in entries
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for row in rows:
        line = "  ".join(map(str.ljust, row, widths)).rstrip()
        yield line if len(line) <= room else line[: room - 3] + "..."
    if any(entry["resumable"] for entry in entries) and sys.stdout.isatty():
        yield "* sshmr resume continues it, and sshmr clean removes what it left"


@click.command(cls=Subcommand)
@job_argument()
@inventory_option
@advising_on_inventory()
def clean(job_id: str | None, cluster: str | None) -> None:
    """Remove what unfinished jobs and caches left on the hosts.

    Without JOB_ID, that of every job which is not running. A job that was cleaned cannot be
    resumed. Its logs and its report stay.
    """
    from sshmr.coordinator.commands.clean import clean_jobs
    from sshmr.coordinator.explain import on_hosts
    from sshmr.store.record import JobRecord

    records = [JobRecord.find(job_id)] if job_id else list(_readable_records(unlisted=True))
    reach = update_hosts([r for r in records if r.status().has_leftovers], cluster, bool(job_id))
    cleaned = None
    for cleaned in clean_jobs(records, bool(job_id), reach):
        say(cleaned.what + (on_hosts(cleaned.hosts) if cleaned.hosts else ""))
    if not cleaned:
        say("nothing to clean")
