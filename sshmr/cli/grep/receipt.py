"""What `sshmr grep` says at its end: above all, what it did not search."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from sshmr.cli.terminal import say
from sshmr.coordinator.commands.grep import Receipt
from sshmr.coordinator.explain import folded, hosts_without_input, listed
from sshmr.coordinator.output.stderr import fold_stderr
from sshmr.errors import UsageError, labelled
from sshmr.inventory import fold_hosts
from sshmr.wording import counted, one_line

FOUND, NOT_FOUND, ERROR, PARTIAL = range(4)


def conclude(receipt: Receipt, matches: int, hosts: int) -> int:
    """Returns the exit status. A complete search is summed up only on a terminal."""
    misused = {host: e for host, e in receipt.errors.items() if isinstance(e, UsageError)}
    if misused and not (receipt.files or matches):
        raise folded(misused)
    gaps = list(_gaps(receipt))
    rows = [*gaps, *hosts_without_input(receipt.unmatched, receipt.without_inputs)]
    if stderr := fold_stderr(receipt.logs):
        rows.append(("stderr", stderr))
    found = f"{matches:,} {'match' if matches == 1 else 'matches'}"
    if receipt.stopped:
        heading = f"stopped after {found}"
    else:
        heading = f"{'PARTIAL: ' if gaps else ''}{found} in {counted(receipt.files, 'file')}"
        if hosts > 1:
            heading += f" on {counted(hosts - len(receipt.errors), 'host')}"
    if receipt.older:
        heading += f", without {counted(receipt.older, 'older file')}"
    if rows or sys.stderr.isatty() or (receipt.older and not receipt.files):
        say(labelled(heading, rows))
    if gaps:
        return PARTIAL
    return FOUND if matches else NOT_FOUND


def say_unfinished(receipt: Receipt) -> None:
    rows = list(_gaps(receipt))
    if receipt.unfinished:
        rows.append(("unfinished", fold_hosts(receipt.unfinished)))
    if rows:
        say(labelled("PARTIAL", rows))


def _gaps(receipt: Receipt) -> Iterator[tuple[str, str]]:
    if receipt.errors:
        yield "without", str(folded(receipt.errors))
    if receipt.omitted:
        lines = (f"{o.host}: {one_line(o.path or '')}: {o.reason}" for o in receipt.omitted)
        yield "without", listed(sorted(lines))
    if receipt.unreadable:
        yield "hint", "root's files can be searched with --source 'sudo -n cat FILE'"
