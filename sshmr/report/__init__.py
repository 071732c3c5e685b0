"""A job as one HTML page that needs no network and runs no script."""

from __future__ import annotations

from sshmr.store.record import JobRecord

SIGNATURE = '<meta name="generator" content="sshmr">'


def render_report(record: JobRecord) -> str:
    from sshmr.report.page import render  # `sshmr logs` should not pay for Jinja

    return render(record, SIGNATURE)
