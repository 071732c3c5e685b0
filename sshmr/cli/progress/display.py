"""A job's progress: plain values that another thread may show, and the words for them."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sshmr.coordinator.output.manifest import counters_of
from sshmr.coordinator.planned import PlannedJob
from sshmr.inventory import fold_hosts
from sshmr.scheduler import Scheduler
from sshmr.scheduler.in_flight import HostState
from sshmr.scheduler.ledger import Exchange, Task
from sshmr.wording import clock, counted, size

NOTICEABLE_SECONDS = 3.0  # a task that is slow for a moment is no news
RATE_SECONDS = 10.0
SHOWN_PHASES = 5


@dataclass(frozen=True)
class Phase:
    name: str
    share: float  # from 0 to 1, and 1 only when it is over
    bytes: int
    tasks: tuple[int, int] | None = None  # finished, and all
    rate: str = ""  # in words, from `Rates`
    left: str = ""


@dataclass(frozen=True)
class Snapshot:
    now: float
    phases: list[Phase]
    hosts: dict[str, str]  # each one "busy", "slow", "idle", "down" or "lost"
    reasons: dict[str, str]
    patience: float | None  # seconds until the first host that is down counts as lost
    counters: dict[str, int]


def snapshot_of(program: PlannedJob, scheduler: Scheduler) -> Snapshot:
    """Reads the scheduler, and so belongs to the thread of its loop."""
    down = (name for name in scheduler.deadlines if scheduler.hosts[name].state == "down")
    return Snapshot(
        scheduler.now,
        list(_phases(program, scheduler)),
        {name: _activity(host, scheduler) for name, host in scheduler.hosts.items()},
        {name: node.error.message for name, node in program.fleet.nodes.items() if node.error},
        min((scheduler.deadlines[name] - scheduler.now for name in down), default=None),
        counters_of(scheduler.ledger),
    )


def _phases(program: PlannedJob, scheduler: Scheduler) -> Iterator[Phase]:
    ledger, plan = scheduler.ledger, program.plan
    sizes = (sum(part.end - part.start for part in ranges) for ranges in plan.maps)
    map_bytes = {task.id: size for task, size in zip(ledger.maps, sizes, strict=True)}
    underway: dict[str, int] = defaultdict(int)
    for name, attempt in scheduler.attempts.items():
        task = attempt.task.id
        underway[task] = max(underway[task], program.progress.get(name, 0))
    yield _tasks_phase("map", ledger.maps, map_bytes, underway)
    steps = len(plan.shuffles) - bool(program.job.top)  # whose own shuffle is tiny
    for stage in range(1, len(plan.shuffles) + 1):
        suffix = f" {stage}" if steps > 1 else ""
        if stage <= steps:
            yield _shuffle_phase("shuffle" + suffix, ledger.exchanges[stage - 1])
        name = "reduce" + suffix if stage <= steps else "top"
        tasks = [t for t in ledger.tasks.values() if t.stage == stage and not t.ranges]
        estimates = {task.id: _bytes_of(task.records, task.source) for task in tasks}
        yield _tasks_phase(name, tasks, estimates, underway)
    parts = ledger.parts()
    if all(task.winner for task in parts):
        arrived = [t.winner.produced.size for t in parts if t.winner and t.collected]
        share = len(arrived) / len(parts) if parts else 1
        yield Phase("collect", share, sum(arrived), (len(arrived), len(parts)))


def _activity(host: HostState, scheduler: Scheduler) -> str:
    if host.state != "up":
        return host.state
    ages = ((attempt.task, scheduler.now - attempt.started) for attempt in host.running.values())
    if any(age > NOTICEABLE_SECONDS and scheduler.pace.is_slow(task, age) for task, age in ages):
        return "slow"
    return "busy" if host.running or host.transfers else "idle"


def _tasks_phase(
    name: str, tasks: Sequence[Task], sizes: dict[str, int], underway: dict[str, int]
) -> Phase:
    finished = sum(task.winner is not None for task in tasks)
    done = sum(sizes[t.id] if t.winner else min(sizes[t.id], underway.get(t.id, 0)) for t in tasks)
    share = 1 if finished == len(tasks) else min(0.99, done / max(1, sum(sizes.values())))
    return Phase(name, share, done, (finished, len(tasks)))


def _bytes_of(records: int, exchange: Exchange | None) -> int:
    """Estimates their size, since the ledger counts a partition in records."""
    return records * exchange.size // max(1, exchange.records) if exchange else 0


def _shuffle_phase(name: str, exchange: Exchange) -> Phase:
    shards = exchange.shards.values()
    records = min(exchange.records, sum(shard.records.total() for shard in shards))
    if exchange.is_placed and all(shard.complete or not shard.wanted for shard in shards):
        share, records = 1.0, exchange.records
    else:
        produced = 1 - exchange.unfinished / max(1, exchange.producers)
        arrived = sum(shard.delivered for shard in shards) / max(1, exchange.logged * len(shards))
        share = min(0.99, produced * arrived)
    return Phase(name, share, _bytes_of(records, exchange))


class Rates:
    """Speeds over the last few seconds, so that they follow a host's loss or a resume."""

    def __init__(self) -> None:
        self._past: dict[str, deque[tuple[float, Phase]]] = defaultdict(deque)

    def rows(self, snapshot: Snapshot) -> list[Phase]:
        """Returns the phases with their rates, or of a long chain, those around the current one."""
        rows = [self._row(snapshot.now, phase) for phase in snapshot.phases]
        current = next((i for i, row in enumerate(rows) if row.share < 1), len(rows))
        first = max(0, min(current - 2, len(rows) - SHOWN_PHASES))
        return rows[first : first + SHOWN_PHASES]

    def _row(self, now: float, phase: Phase) -> Phase:
        past = self._past[phase.name]
        if past and not past[-1][1].share:
            past.clear()  # waiting for its turn is no part of its speed
        past.append((now, phase))
        while len(past) > 2 and now - past[1][0] > RATE_SECONDS:
            past.popleft()
        then, before = past[0]
        if phase.share >= 1 or now - then < 1 or phase.share <= before.share:
            return phase
        rate = max(0, phase.bytes - before.bytes) / (now - then)
        left = (1 - phase.share) * (now - then) / (phase.share - before.share)
        return replace(phase, rate=f"{size(rate)}/s", left=f"{clock(left)} left")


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


def plain_line(seconds: float, snapshot: Snapshot, rows: list[Phase], failures: int) -> str:
    parts = []
    for row in [row for row in rows if row.share] or rows[:1]:
        speed = f" ({size(row.bytes)}, {row.rate}, {row.left})" if row.rate else ""
        parts.append(f"{row.name} {percent(row.share)}{speed}")
    busy = sum(state in ("busy", "slow") for state in snapshot.hosts.values())
    if len(snapshot.hosts) > 1:
        parts.append(f"{busy} of {len(snapshot.hosts)} hosts busy")
    parts += (" ".join(remark) for remark in remarks(snapshot, failures) if remark[0] != "counted")
    return f"{clock(seconds)} {'; '.join(parts)}"
