"""The commands that work on past jobs: resume, jobs, logs and clean."""

from __future__ import annotations

import click

from sshmr.cli.terminal import counted, printable, say, write_results
from sshmr.errors import SshmrError


@click.command()
@click.argument("job_id", required=False)
@click.option("--allow-partial", is_flag=True, help="Finishes without what is still missing.")
@click.option("-q", "--quiet", is_flag=True, help="No progress and no summary.")
def resume(job_id: str | None, allow_partial: bool, quiet: bool) -> int:
    """Continue an interrupted or failed job. Default: the latest."""
    from sshmr.cli.summary import conclude
    from sshmr.coordinator import lifecycle
    from sshmr.journal import Record

    unfinished = (record for record in Record.all() if record.status().resumable)
    record = (None if job_id else next(unfinished, None)) or Record.find(job_id)
    manifest = lifecycle.resume(record, write_results, allow_partial=allow_partial)
    return conclude(record, manifest, quiet)


@click.command()
def jobs() -> None:
    """List past jobs, newest first."""
    from sshmr.journal import Record

    for record in Record.all():
        click.echo(f"{record.id}  {record.status().state}")


@click.command()
@click.argument("job_id", required=False)
def logs(job_id: str | None) -> None:
    """Show the tasks' stderr, failed ones first. Default: the latest job."""
    from sshmr.journal import Record

    record = Record.find(job_id)
    attempts = [entry for entry in record.history() if entry.get("log")]
    for entry in sorted(attempts, key=lambda entry: (entry["outcome"] != "failed", entry["host"])):
        click.echo(
            printable(f"== {entry['host']} {entry['id']} {entry['outcome']}\n{entry['log']}")
        )


@click.command()
@click.argument("job_id", required=False)
def clean(job_id: str | None) -> None:
    """Remove what unfinished jobs left on the hosts. They can no longer be resumed."""
    from sshmr.coordinator import lifecycle
    from sshmr.coordinator.explain import folded
    from sshmr.journal import Record

    records = (
        [Record.find(job_id)] if job_id else [r for r in Record.all() if r.status().has_leftovers]
    )
    errors: dict[str, SshmrError] = {}
    for record in records:
        errors |= lifecycle.clean(record)
    if errors:
        raise folded(errors)
    say(f"cleaned {counted(len(records), 'job')}")
