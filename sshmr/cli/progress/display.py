"""A job's progress in words: the figures of each phase, the hosts, and what has just happened."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from sshmr.cli.progress.snapshot import Phase, Snapshot
from sshmr.inventory import fold_hosts
from sshmr.report.wording import describe_event
from sshmr.store.history import (
    AttemptEvent,
    HistoryEvent,
    HostEvent,
    MergeEvent,
)
from sshmr.wording import clock, counted, size

RATE_SECONDS = 10.0
SHOWN_PHASES = 5


class Row(NamedTuple):
    phase: Phase
    rate: str
    left: str


class Rates:
    """Speeds over the last few seconds, so that they follow a host's loss or a resume."""

    def __init__(self) -> None:
        self._past: dict[str, deque[tuple[float, Phase]]] = defaultdict(deque)

    def rows(self, snapshot: Snapshot) -> list[Row]:
        """Returns a row for each phase, or in a long chain, for those around the current one."""
        rows = [self._row(snapshot.now, phase) for phase in snapshot.phases]
        current = next((i for i, row in enumerate(rows) if row.phase.share < 1), len(rows))
        first = max(0, min(current - 2, len(rows) - SHOWN_PHASES))
        return rows[first : first + SHOWN_PHASES]

    def _row(self, now: float, phase: Phase) -> Row:
        past = self._past[phase.name]
        if past and not past[-1][1].share:
            past.clear()  # waiting for its turn is no part of its speed
        past.append((now, phase))
        while len(past) > 2 and now - past[1][0] > RATE_SECONDS:
            past.popleft()
        then, before = past[0]
        if phase.share >= 1 or now - then < 1 or phase.share <= before.share:
            return Row(phase, "", "")
        rate = max(0, phase.bytes - before.bytes) / (now - then)
        left = (1 - phase.share) * (now - then) / (phase.share - before.share)
        return Row(phase, f"{size(rate)}/s", f"{clock(left)} left")


def percent(share: float) -> str:
    return f"{int(share * 100)}%"


def remarks(snapshot: Snapshot, failures: int) -> Iterator[tuple[str, str]]:
    for state in ("slow", "down", "lost"):
        if names := [name for name, found in snapshot.hosts.items() if found == state]:
            text = fold_hosts(names)
            if state == "down" and snapshot.patience is not None:
                text += f", waiting {clock(snapshot.patience)} more"
            reason = snapshot.reasons.get(names[0])
            yield state, f"{text}: {reason}" if reason else text
    if failures:
        yield "retried", counted(failures, "failed attempt")
    if snapshot.counters:
        yield "counted", ", ".join(f"{name} {n:,}" for name, n in snapshot.counters.items())


def plain_line(seconds: float, snapshot: Snapshot, rows: list[Row], failures: int) -> str:
    begun = [row for row in rows if row.phase.share] or rows[:1]
    parts = [
        f"{phase.name} {percent(phase.share)} ({size(phase.bytes)}, {rate}, {left})"
        if rate
        else f"{phase.name} {percent(phase.share)}"
        for phase, rate, left in begun
    ]
    busy = sum(state in ("busy", "slow") for state in snapshot.hosts.values())
    if len(snapshot.hosts) > 1:
        parts.append(f"{busy} of {len(snapshot.hosts)} hosts busy")
    parts += (
        f"{label} {text}" for label, text in remarks(snapshot, failures) if label != "counted"
    )
    return f"{clock(seconds)} {'; '.join(parts)}"


def event_line(event: HistoryEvent, verbose: bool, absent: set[str]) -> str | None:
    """Words an entry of the history. Hosts that go and come back are news at any verbosity."""
    if isinstance(event, HostEvent):
        return _host_line(event, verbose, absent)
    if not verbose or isinstance(event, MergeEvent):
        return None
    extras = [] if isinstance(event, AttemptEvent) else [size(event.bytes)]
    if event.problem:
        extras.append(event.problem.message)
    what = f"{describe_event(event)} on {event.host}"
    return ", ".join([f"{what}: {event.outcome} after {event.end - event.start:.1f} s", *extras])


def _host_line(event: HostEvent, verbose: bool, absent: set[str]) -> str | None:
    host = event.host
    if event.state == "up" and host not in absent:
        return f"{host} is ready" if verbose else None
    if event.state == "up":
        absent.remove(host)
        return f"{host} is back"
    absent.add(host)
    if event.state == "lost":
        return f"gave up waiting for {host}"
    return f"{host} is down: {event.reason or 'the connection was lost'}"
