"""A job as one HTML page that needs no network and runs no script."""

from __future__ import annotations

from sshmr.journal import Record

SIGNATURE = '<meta name="generator" content="sshmr">'


def render_report(record: Record) -> str:
    from sshmr.report.page import render  # `sshmr logs` should not pay for Jinja

    return render(record, SIGNATURE)
