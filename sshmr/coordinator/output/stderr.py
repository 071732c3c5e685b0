"""Folds what a job's commands wrote to stderr into a few lines."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from sshmr.inventory import LOCAL, fold_hosts

SHOWN_AT_EACH_END = 6
SHOWN_CHARACTERS = 300


def fold_stderr(logs: Iterable[tuple[str, str]], whole: str = "") -> str:
    """Takes hosts with their logs. Equal lines become one. `whole` says how to see them all."""
    hosts: dict[str, Counter[str]] = defaultdict(Counter)
    for host, log in logs:
        for line in filter(str.strip, log.split("\n")):
            hosts[line][host] += 1
    lines = list(hosts)
    if (hidden := len(lines) - 2 * SHOWN_AT_EACH_END) <= 1:
        return "\n".join(_described(line, hosts[line]) for line in lines)
    first, last = (
        [_described(line, hosts[line]) for line in end]
        for end in (lines[:SHOWN_AT_EACH_END], lines[-SHOWN_AT_EACH_END:])
    )
    return "\n".join([*first, f"... and {hidden:,} other lines{whole}", *last])


def _described(line: str, hosts: Counter[str]) -> str:
    text = line.rstrip()
    if len(text) > SHOWN_CHARACTERS:
        text = text[:SHOWN_CHARACTERS] + "..."
    if list(hosts) != [LOCAL]:
        text = f"{fold_hosts(hosts)}: {text}"
    return f"{text}  ({hosts.total():,} times)" if hosts.total() > 1 else text
