"""Gathers what a job's record holds, and fills in the template."""

from __future__ import annotations

import time
from datetime import datetime, timezone
from typing import Any

import jinja2
from markupsafe import Markup

from sshmr.inventory import fold_hosts
from sshmr.job.plan import Plan
from sshmr.report.activity import Activity, Span
from sshmr.report.figures import Matrix, figures_so_far, partition_bars
from sshmr.report.logs import gather_logs
from sshmr.report.timeline import Timeline
from sshmr.report.verdict import verdict
from sshmr.report.wording import describe_input, describe_work
from sshmr.scheduler.ledger import Ledger
from sshmr.store.manifest import (
    Manifest,
)
from sshmr.store.record import JobRecord, Status
from sshmr.wording import counted, duration, one_line, printable, size

SIGNATURE = '<meta name="generator" content="sshmr">'
LONGEST_TASKS = 5


def render_report(record: JobRecord) -> str:
    request, status, plan = record.request, record.status(), record.plan()
    history = list(record.history())
    ledger = Ledger(plan.work(), record.facts()) if plan else None
    manifest = record.manifest()
    figures = manifest or figures_so_far(plan, ledger)
    activity = Activity(history, request.started, _end(status, request.started, manifest))
    slots = plan.slots if plan else {}
    longest = sorted(activity.tasks, key=lambda span: -span.seconds)[:LONGEST_TASKS]
    finished = sum(task.winner is not None for task in ledger.tasks.values()) if ledger else 0
    return (
        _environment()
        .get_template("page.html")
        .render(
            signature=Markup(SIGNATURE),
            id=record.id,
            status=status,
            job=request.job,
            work=describe_work(request.job),
            source=describe_input(request.job),
            started=datetime.fromtimestamp(request.started, timezone.utc),
            seconds=manifest["timings"]["seconds"]
            if manifest and not activity.resumes
            else activity.seconds,
            headline=_headline(status, activity, plan, ledger, figures),
            figures=figures,
            tasks=(finished, len(ledger.tasks)) if ledger else None,
            failures=sum(span.outcome == "failed" for span in activity.tasks),
            timeline=Timeline(activity, slots) if activity.spans else None,
            longest=[(span, _reading(span, plan, ledger)) for span in longest],
            matrix=Matrix(activity, list(slots)),
            logs=gather_logs(record, history),
        )
    )


def _environment() -> jinja2.Environment:
    def as_text(value: Any) -> Any:
        return printable(value) if type(value) is str else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sshmr.report"),
        autoescape=True,
        finalize=as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=size,
        duration=duration,
        counted=counted,
        one_line=one_line,
        fold=fold_hosts,
        partition_bars=partition_bars,
        number="{:,}".format,
    )
    return environment


def _end(status: Status, started: float, manifest: Manifest | None) -> float | None:
    """Of a job that was cut short, the history's last entry tells best."""
    if manifest:
        return started + float(manifest["timings"]["seconds"])
    return time.time() if status.state == "running" else None


def _headline(
    status: Status, activity: Activity, plan: Plan | None, ledger: Ledger | None, figures: Manifest
) -> str:
    if status.state == "failed":
        return f"The job failed: {(status.error or 'no reason was kept').splitlines()[0]}."
    if status.state in ("interrupted", "stopped"):
        return f"The job was {status.state}."
    if status.state == "running":
        return "The job is still running. Each task appears here once it has ended."
    if not (plan and ledger and activity.tasks):
        return "The job finished, and its record holds no task's times."
    return verdict(activity, sum(plan.slots.values()), ledger, figures["shuffles"])


def _reading(span: Span, plan: Plan | None, ledger: Ledger | None) -> str:
    """What a task read."""
    task = ledger.tasks.get(span.task) if ledger else None
    if not (plan and task):
        return ""
    if not task.spec:
        return counted(task.records, "record") if task.shard else ""
    ranges = plan.maps[task.order[0]]
    name = plan.files[ranges[0].file].first["path"].rpartition("/")[2]
    more = f" and {len(ranges) - 1:,} more" if len(ranges) > 1 else ""
    return f"{size(sum(part.end - part.start for part in ranges))} of {name}{more}"
