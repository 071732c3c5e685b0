"""How far a running job is, as plain values that another thread may show."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sshmr.coordinator.output.manifest import counters_of
from sshmr.coordinator.planned import PlannedJob
from sshmr.scheduler import Scheduler
from sshmr.scheduler.ledger import Exchange, Task

NOTICEABLE_SECONDS = 3.0  # a task that is slow for a moment is no news


@dataclass(frozen=True)
class Phase:
    name: str
    share: float  # from 0 to 1, and 1 only when it is over
    bytes: int
    tasks: tuple[int, int] | None = None  # finished, and all


@dataclass(frozen=True)
class Snapshot:
    now: float
    phases: list[Phase]
    hosts: dict[str, str]  # each one "busy", "slow", "idle", "down" or "lost"
    reasons: dict[str, str]
    patience: float | None  # seconds until the first host that is down counts as lost
    counters: dict[str, int]


class Observer:
    """Reads the scheduler, and so belongs to the thread of its loop."""

    def __init__(self) -> None:
        self._map_bytes: dict[str, int] = {}

    def snapshot(self, program: PlannedJob, scheduler: Scheduler) -> Snapshot:
        deadlines = [
            deadline - scheduler.now
            for name, deadline in scheduler.deadlines.items()
            if scheduler.hosts[name].state == "down"
        ]
        return Snapshot(
            scheduler.now,
            list(self._phases(program, scheduler)),
            dict(self._hosts(scheduler)),
            {name: node.error.message for name, node in program.fleet.nodes.items() if node.error},
            min(deadlines, default=None),
            counters_of(scheduler.ledger),
        )

    def _hosts(self, scheduler: Scheduler) -> Iterator[tuple[str, str]]:
        now, pace = scheduler.now, scheduler.pace
        for name, host in scheduler.hosts.items():
            ages = ((attempt.task, now - attempt.started) for attempt in host.running.values())
            if host.state != "up":
                yield name, host.state
            elif any(age > NOTICEABLE_SECONDS and pace.is_slow(t, age) for t, age in ages):
                yield name, "slow"
            else:
                yield name, "busy" if host.running or host.transfers else "idle"

    def _phases(self, program: PlannedJob, scheduler: Scheduler) -> Iterator[Phase]:
        ledger, plan = scheduler.ledger, program.plan
        if not self._map_bytes:
            sizes = (sum(part.end - part.start for part in ranges) for ranges in plan.maps)
            self._map_bytes = {t.id: size for t, size in zip(ledger.maps, sizes, strict=True)}
        underway: dict[str, int] = defaultdict(int)
        for name, attempt in scheduler.attempts.items():
            task = attempt.task.id
            underway[task] = max(underway[task], program.progress.get(name, 0))
        yield _tasks_phase("map", ledger.maps, self._map_bytes, underway)
        steps = len(plan.shuffles) - bool(program.job.top)  # whose own shuffle is tiny
        for stage in range(1, len(plan.shuffles) + 1):
            suffix = f" {stage}" if steps > 1 else ""
            if stage <= steps:
                yield _shuffle_phase("shuffle" + suffix, ledger.exchanges[stage - 1])
            name = "reduce" + suffix if stage <= steps else "top"
            tasks = [t for t in ledger.tasks.values() if t.stage == stage and not t.ranges]
            yield _tasks_phase(name, tasks, _partition_bytes(tasks), underway)
        parts = ledger.parts()
        if all(task.winner for task in parts):
            arrived = [t.winner.produced.size for t in parts if t.winner and t.collected]
            share = len(arrived) / len(parts) if parts else 1
            yield Phase("collect", share, sum(arrived), (len(arrived), len(parts)))


def _tasks_phase(
    name: str, tasks: Sequence[Task], sizes: dict[str, int], underway: dict[str, int]
) -> Phase:
    finished = sum(task.winner is not None for task in tasks)
    done = sum(sizes[t.id] if t.winner else min(sizes[t.id], underway.get(t.id, 0)) for t in tasks)
    share = 1 if finished == len(tasks) else min(0.99, done / max(1, sum(sizes.values())))
    return Phase(name, share, done, (finished, len(tasks)))


def _bytes_per_record(exchange: Exchange) -> float:
    size = sum(task.winner.produced.size for task in exchange.producers.values() if task.winner)
    return size / max(1, exchange.records)


def _partition_bytes(tasks: Sequence[Task]) -> dict[str, int]:
    """Estimates each reduce's bytes, since the ledger counts a partition in records."""
    widths = {source: _bytes_per_record(source) for source in {t.source for t in tasks} if source}
    return {t.id: int(t.records * widths[t.source]) if t.source else 0 for t in tasks}


def _shuffle_phase(name: str, exchange: Exchange) -> Phase:
    shards = exchange.shards.values()
    records = min(exchange.records, sum(shard.records.total() for shard in shards))
    if exchange.is_placed and all(shard.complete or not shard.wanted for shard in shards):
        share, records = 1.0, exchange.records
    else:
        produced = 1 - exchange.unfinished / max(1, len(exchange.producers))
        arrived = sum(shard.delivered for shard in shards) / max(1, exchange.logged * len(shards))
        share = min(0.99, produced * arrived)
    return Phase(name, share, int(records * _bytes_per_record(exchange)))
