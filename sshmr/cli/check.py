"""`sshmr check`."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterator

import click

from sshmr.cli.conventions import Subcommand
from sshmr.cli.options import host_options
from sshmr.cli.table import aligned
from sshmr.cli.terminal import say, write_lines
from sshmr.coordinator.commands.check import Findings, HostReport, PairReport, examine
from sshmr.coordinator.explain import folded, hosts_without_input, listed
from sshmr.errors import labelled
from sshmr.inventory import choose_cluster, fold_hosts
from sshmr.wording import counted, size

EXAMPLES = """
    sshmr check -H 'web[01-20]' -i '/var/log/nginx/access.log*'
    sshmr check -c cluster.yaml --accept-new
"""
_COLUMNS = ("host", "login", "python", "cores", "memory", "scratch", "input")


@click.command(cls=Subcommand, epilog=EXAMPLES)
@host_options
@click.option("-i", "--input", multiple=True, metavar="GLOB", help="Counts each host's matches.")
@click.option("--accept-new", is_flag=True, help="Records unknown host keys, never changed ones.")
@click.option("--json", "as_json", is_flag=True, help="Prints the findings as JSON.")
def check(
    cluster: str | None, hosts: str | None, input: tuple[str, ...], accept_new: bool, as_json: bool
) -> int:
    """Test every host and the copies between them, and say how to fix what fails."""
    where = choose_cluster(cluster, hosts)
    findings = examine(where, input, accept_new)
    blocked = where.shuffle == "direct" and any(pair.failure for pair in findings.pairs)
    passed = not findings.errors and not blocked
    if as_json:
        write_lines([json.dumps({"ok": passed, **_as_json(findings)}, indent=1)])
    else:
        rows = (_cells(host, name in findings.errors) for name, host in findings.hosts.items())
        write_lines(aligned([_COLUMNS, *rows]))
        write_lines(_describe_gpus(host) for host in findings.hosts.values() if host.gpus)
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


def _cells(host: HostReport, failed: bool) -> list[str]:
    """Returns a host's row of the table, as far as its check got."""
    cells = [host.name, "ok"] if host.login else [host.name]
    if host.python:
        cells += host.python, str(host.cores), size(host.memory or 0)
    if host.scratch is not None:
        cells.append(size(host.scratch))
    if found := host.input:
        unreadable = f", {len(found.unreadable):,} unreadable" if found.unreadable else ""
        cells.append(f"{counted(found.files, 'file')}, {size(found.bytes)}{unreadable}")
    return [*cells, "FAILED"] if failed and len(cells) < len(_COLUMNS) else cells


def _describe_gpus(host: HostReport) -> str:
    taken = ", in use by another"
    gpus = host.gpus or ()
    rows = [(f"GPU {gpu['index']}", gpu["name"] + taken * gpu["is_taken"]) for gpu in gpus]
    return "\n" + labelled(host.name, rows)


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
    """Returns one line for all the sources that have the same targets."""
    targets: dict[str, set[str]] = defaultdict(set)
    for pair in pairs:
        targets[pair.source].add(pair.target)
    everyone = {pair.target for pair in pairs}
    sources: dict[frozenset[str], list[str]] = defaultdict(list)
    for source, reached in targets.items():
        # No host copies to itself, so lacking only that is as good as having them all.
        sources[frozenset(everyone if reached >= everyone - {source} else reached)].append(source)
    return listed(sorted(f"{fold_hosts(s)} to {fold_hosts(t)}" for t, s in sources.items()))


def _as_json(findings: Findings) -> dict[str, object]:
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
