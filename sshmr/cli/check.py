"""`sshmr check`."""

from __future__ import annotations

import dataclasses
import io
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from sshmr.cli.conventions import Subcommand, paths
from sshmr.cli.terminal import say, write_lines, write_results
from sshmr.errors import labelled
from sshmr.wording import counted, printable, size

if TYPE_CHECKING:
    from sshmr.coordinator.commands.check import Findings, HostReport, PairReport

_COLUMNS = ("host", "login", "python", "cores", "memory", "scratch", "input")
_UNLIMITED_WIDTH = 10_000


@click.command(
    cls=Subcommand,
    epilog="""
    sshmr check -H 'web[01-20]' -i '/var/log/nginx/access.log*'
    sshmr check -c cluster.yaml --accept-new
    """,
)
@click.option("-c", "--cluster", metavar="FILE", shell_complete=paths, help="The inventory.")
@click.option(
    "-H", "--hosts", metavar="LIST", help="Hosts such as 'web[01-20]'; with -c, also @GROUP."
)
@click.option("-i", "--input", multiple=True, metavar="GLOB", help="Counts each host's matches.")
@click.option("--accept-new", is_flag=True, help="Records unknown host keys, never changed ones.")
@click.option("--json", "as_json", is_flag=True, help="Prints the findings as JSON.")
def check(
    cluster: str | None, hosts: str | None, input: tuple[str, ...], accept_new: bool, as_json: bool
) -> int:
    """Test every host and the copies between them, and say how to fix what fails."""
    from sshmr.coordinator.commands.check import examine
    from sshmr.coordinator.explain import folded, hosts_without_input
    from sshmr.inventory import choose_cluster

    where = choose_cluster(cluster, hosts)
    findings = examine(where, input, accept_new)
    blocked = where.shuffle == "direct" and any(pair.failure for pair in findings.pairs)
    passed = not findings.errors and not blocked
    if as_json:
        write_lines([json.dumps({"ok": passed, **_as_json(findings)}, indent=1)])
    else:
        _print_table(findings)
        write_lines("\n" + text for text in _describe_pairs(findings.pairs, where.shuffle))
        write_lines(f"\nnote: {note}" for note in findings.notes)
        if not input and any(host.inputs for host in where.hosts):
            bare = [host.name for host in where.hosts if not host.inputs]
            write_lines(f"\n{text}" for _, text in hosts_without_input({}, bare))
    if findings.errors:
        say(f"\nerror: {folded(findings.errors)}")
    if blocked:
        say("\nerror: shuffle is direct, and some pairs cannot copy; shuffle: auto would relay")
    return 0 if passed else 1


def _print_table(findings: Findings) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for name in _COLUMNS:
        numeric = name in ("cores", "memory", "scratch")
        table.add_column(name, justify="right" if numeric else "left", overflow="fold")
    for host in findings.hosts.values():
        cells = [Text(printable(cell)) for cell in _cells(host)]
        if host.name in findings.errors:
            cells[0].stylize("red")
            if len(cells) < len(_COLUMNS):
                cells.append(Text("FAILED", "bold red"))
        table.add_row(*cells)
    if sys.stdout.isatty():
        Console().print(table)
    else:
        Console(file=(text := io.StringIO()), width=_UNLIMITED_WIDTH).print(table)
        write_results(iter([text.getvalue().encode()]), retry="")


def _cells(host: HostReport) -> Iterator[str]:
    """As far as the check got."""
    yield host.name
    if host.login:
        yield "ok"
    if host.python:
        yield from (host.python, str(host.cores), size(host.memory or 0))
    if host.scratch is not None:
        yield size(host.scratch)
    if found := host.input:
        unreadable = f", {len(found.unreadable):,} unreadable" if found.unreadable else ""
        yield f"{counted(found.files, 'file')}, {size(found.bytes)}{unreadable}"


def _describe_pairs(pairs: list[PairReport], shuffle: str) -> Iterator[str]:
    if shuffle == "relay":
        yield "shuffle is relay, so no copy between hosts was tried"
    if direct := [pair for pair in pairs if not pair.failure]:
        heading = f"direct scp works for {len(direct):,} of {counted(len(pairs), 'pair')}"
        yield labelled(heading, [("pairs", _fold_pairs(direct))] if direct != pairs else [])
    for failure in dict.fromkeys(pair.failure for pair in pairs if pair.failure):
        alike = [pair for pair in pairs if pair.failure == failure]
        fate = "cannot copy" if shuffle == "direct" else "will relay through this machine"
        rows = [("pairs", _fold_pairs(alike)), ("next", failure.fix)]
        if untried := sum(not pair.tried for pair in alike):
            rows.insert(1, ("note", f"{untried:,} not tried, after two others had failed"))
        yield labelled(f"{counted(len(alike), 'pair')} {fate}: {failure.reason}", rows)


def _fold_pairs(pairs: list[PairReport]) -> str:
    """One line for all the sources that have the same targets."""
    from sshmr.coordinator.explain import listed
    from sshmr.inventory import fold_hosts

    targets: dict[str, set[str]] = defaultdict(set)
    for pair in pairs:
        targets[pair.source].add(pair.target)
    everyone = {pair.target for pair in pairs}
    sources: dict[frozenset[str], list[str]] = defaultdict(list)
    for source, reached in targets.items():
        # No host copies to itself, so lacking only that is as good as having them all.
        sources[frozenset(everyone if reached >= everyone - {source} else reached)].append(source)
    return listed(sorted(f"{fold_hosts(s)} to {fold_hosts(t)}" for t, s in sources.items()))


def _as_json(findings: Findings) -> dict[str, Any]:
    errors = {name: {"message": e.message, **e.details} for name, e in findings.errors.items()}
    return {
        "hosts": [
            {**dataclasses.asdict(host), "error": errors.get(name)}
            for name, host in findings.hosts.items()
        ],
        "notes": findings.notes,
        "pairs": [
            {
                "from": pair.source,
                "to": pair.target,
                "direct": not pair.failure,
                "tried": pair.tried,
                "reason": pair.failure.reason if pair.failure else None,
                "next": pair.failure.fix if pair.failure else None,
            }
            for pair in sorted(findings.pairs, key=lambda pair: (pair.source, pair.target))
        ],
    }
