"""What has been decided about a job. Only facts change it, so the journal rebuilds it exactly.

Tasks are joined by exchanges. A task that writes to an exchange is one of its producers. Each
partition of the exchange has one consumer, which may take several. A shard is the store, on one
host, that receives the pieces for some consumers. Each host appends its winning outputs to an
outbox and keeps one cursor per shard, so there is no table of pieces here.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress

from sshmr.scheduler import messages as m


@dataclass(eq=False, slots=True, repr=False)
class Task:
    id: str
    stage: int  # 0 reads the input; n reads the nth shuffle
    order: tuple[int, ...]  # among the stage's parts; the last element is the partition
    sink: Exchange | None  # None: the output is a part of the result
    spec: m.MapSpec | None = None
    source: Exchange | None = None
    shard: Shard | None = None
    width: int = 1  # how many neighbouring partitions it reads
    ranges: int = 0
    winner: m.Won | None = None
    entry: int = 0  # the winner's place in its outbox
    version: str | None = None  # of the latest winner, even a revoked one
    collected: bool = False

    @property
    def partition(self) -> int:
        return self.order[-1]

    @property
    def partitions(self) -> tuple[int, ...]:
        return tuple(range(self.partition, self.partition + self.width))

    @property
    def records(self) -> int:
        """Those that have arrived for it."""
        return sum(self.shard.records[p] for p in self.partitions) if self.shard else 0

    @property
    def weight(self) -> int:
        """Its share of its stage's work, as far as that is known before it runs."""
        return self.spec.size if self.spec else self.width


@dataclass(eq=False, slots=True, repr=False)
class Shard:
    id: str
    host: str
    exchange: Exchange
    tasks: list[Task]
    delivered: int = 0  # the sum of its cursors
    records: Counter[int] = field(default_factory=Counter)

    @property
    def wanted(self) -> bool:
        return any(task.winner is None for task in self.tasks)

    @property
    def complete(self) -> bool:
        """Invariant 6: it holds a piece from the winner of every producer."""
        return not self.exchange.unfinished and self.delivered == self.exchange.logged


@dataclass(eq=False, slots=True, repr=False)
class Outbox:
    host: str
    exchange: Exchange
    log: list[m.Won] = field(default_factory=list)  # revoked winners stay, and are passed over
    # Beside the log, so that a shipment is a slice and costs no work for each of its outputs.
    standing: list[m.TaskOutput | None] = field(default_factory=list)
    offsets: list[int] = field(default_factory=lambda: [0])  # the bytes before each entry
    cursors: Counter[str] = field(default_factory=Counter)
    wiped: int = 0  # the entries before this were on a disk that the host has lost

    def append(self, won: m.Won) -> int:
        self.log.append(won)
        self.standing.append(m.TaskOutput(won.task, won.attempt, won.produced.digest))
        self.offsets.append(self.offsets[-1] + won.produced.size)
        return len(self.log) - 1

    def strike(self, entry: int) -> None:
        self.standing[entry] = None

    def winners(self, start: int, end: int) -> tuple[m.TaskOutput, ...]:
        return tuple(filter(None, self.standing[start:end]))


@dataclass(eq=False, slots=True, repr=False)
class Exchange:
    spec: m.ShuffleSpec
    producers: int = 0
    consumers: list[Task] = field(default_factory=list)
    shards: dict[str, Shard] = field(default_factory=dict)
    outboxes: dict[str, Outbox] = field(default_factory=dict)
    unfinished: int = 0  # producers without a winner
    logged: int = 0  # entries in all outboxes
    records: int = 0  # from the winners
    size: int = 0  # their bytes
    weight: int = 0  # of all producers
    finished_weight: int = 0
    placed: int = 0  # consumers that have a shard
    changed: dict[str, str] = field(default_factory=dict)  # see Producers
    _sent: m.Tally | None = None

    @property
    def is_placed(self) -> bool:
        return self.placed == len(self.consumers)

    @property
    def expected_size(self) -> float:
        """Its bytes in the end, if the other producers are like those that have finished."""
        return self.size * self.weight / max(1, self.finished_weight)

    @property
    def sent(self) -> m.Tally:
        """Is asked only while every producer has a winner."""
        boxes = self.outboxes.values()
        tallies = (won.produced for box in boxes for won in compress(box.log, box.standing))
        self._sent = self._sent or sum(tallies, m.Tally())
        return self._sent

    def summary(self) -> m.Producers:
        return m.Producers(self.producers, self.sent.digest, dict(self.changed))

    def reconciles(self) -> bool:
        return self.sent == sum((t.winner.consumed for t in self.consumers if t.winner), m.Tally())


class Ledger:
    def __init__(self, work: m.Work, facts: Iterable[m.Fact] = ()) -> None:
        self.epoch = 0
        self.tasks: dict[str, Task] = {}
        self.shards: dict[str, Shard] = {}
        self.disks: dict[str, str] = {}
        self.skipped: dict[int, m.Skipped] = {}
        self.uncollected: dict[str, dict[Task, None]] = defaultdict(dict)  # parts, by host
        self.is_open = work.is_open
        self.takes_offers = work.is_open
        self.offers = 0
        # Tasks without a winner, plus parts not yet collected, plus one while more maps may come.
        self.outstanding = int(work.is_open)
        self.exchanges = [Exchange(spec) for spec in work.shuffles]
        sinks = [*self.exchanges, None]
        self.maps: list[Task] = []
        for index, spec in enumerate(work.maps):
            self._add(Task(m.map_id(index), 0, (index,), sinks[0], spec=spec))
        for stage, source in enumerate(self.exchanges, 1):
            for index in range(source.spec.partitions):
                self._add(Task(f"r{stage}-{index:05}", stage, (index,), sinks[stage], None, source))
        for fact in facts:
            self.apply(fact)

    def parts(self) -> list[Task]:
        return sorted((t for t in self.tasks.values() if t.sink is None), key=lambda t: t.order)

    def files_of(self, task: Task) -> tuple[int, ...]:
        return tuple(f for f in task.spec.files if f not in self.skipped) if task.spec else ()

    def apply(self, fact: m.Fact) -> list[Task]:
        """Returns the tasks whose work so far, finished or running, the fact makes void."""
        void: list[Task] = []
        match fact:
            case m.Delivered():
                shard = self.shards[fact.shard]
                cursors = shard.exchange.outboxes[fact.source].cursors
                shard.delivered += fact.cursor - cursors[shard.id]
                cursors[shard.id] = fact.cursor
                shard.records.update(fact.records)
            case m.Won():
                void = self._win(fact)
            case m.Began():
                self.epoch = fact.epoch
            case m.MapAdded(index=index, spec=spec):
                self.offers += 1
                self._add(Task(m.map_id(index), 0, (index,), None, spec=spec))
            case m.Dropped():
                self._forget(self.tasks[fact.task])
            case m.Closed():
                self.takes_offers = False
                self.outstanding -= 1
            case m.DiskSeen():
                self.disks[fact.host] = fact.disk
                for exchange in self.exchanges:
                    if outbox := exchange.outboxes.get(fact.host):
                        outbox.wiped = len(outbox.log)
            case m.Placed():
                self._place(fact)
            case m.Revoked():
                void = [self.tasks[fact.task]]
            case m.Divided():
                self._divide(self.tasks[fact.task], fact.ranges)
            case m.Coalesced():
                self._coalesce(self.exchanges[fact.stage - 1], fact.tasks)
            case m.Collected() | m.Unverified():
                self._mark_collected(self.tasks[fact.task], isinstance(fact, m.Collected))
            case m.Skipped():
                # Every task of the file is redone, so that no part of the file counts.
                files = set(fact.files)
                self.skipped.update(dict.fromkeys(fact.files, fact))
                void = [t for t in self.maps if t.spec and not files.isdisjoint(t.spec.files)]
        for task in void:
            self._revoke(task)
        return void

    def _add(self, task: Task) -> None:
        self.tasks[task.id] = task
        self.outstanding += 1
        (task.source.consumers if task.source else self.maps).append(task)
        self._count_output(task, 1)

    def _count_output(self, task: Task, sign: int) -> None:
        """Expects the task's output, in its sink or as a part, or with -1 ceases to."""
        if task.sink:
            task.sink.producers += sign
            task.sink.unfinished += sign
            task.sink.weight += sign * task.weight
        else:
            self.outstanding += sign

    def _forget(self, task: Task) -> None:
        self._count_output(self.tasks.pop(task.id), -1)
        self.maps.remove(task)
        self.outstanding -= 1

    def _win(self, won: m.Won) -> list[Task]:
        task = self.tasks[won.task]
        earlier, task.version, task.winner = task.version, won.produced.digest, won
        if self.is_open:
            self._forget(task)
            return []
        self.outstanding -= 1
        if (sink := task.sink) is None:
            self.uncollected[won.host][task] = None
            return []
        if won.host not in sink.outboxes:
            sink.outboxes[won.host] = Outbox(won.host, sink)
        task.entry = sink.outboxes[won.host].append(won)
        sink.logged += 1
        sink.unfinished -= 1
        sink.records += won.produced.records
        sink.size += won.produced.size
        sink.finished_weight += task.weight
        sink._sent = None
        return self._readers_of_other_version(task, earlier)

    def _readers_of_other_version(self, task: Task, earlier: str | None) -> list[Task]:
        # Invariant 7: a mapper that samples or shuffles gives other output on its second run.
        # Reducing some partitions from each run would lose and double records.
        if not (task.sink and task.version) or earlier in (None, task.version):
            return []
        task.sink.changed[task.id] = task.version
        return list(task.sink.consumers)

    def _revoke(self, task: Task) -> None:
        if task.winner is None:
            return
        self.outstanding += 1 + task.collected
        if task.sink:
            task.sink.unfinished += 1
            task.sink.outboxes[task.winner.host].strike(task.entry)  # invariant 3
            task.sink.records -= task.winner.produced.records
            task.sink.size -= task.winner.produced.size
            task.sink.finished_weight -= task.weight
        self.uncollected[task.winner.host].pop(task, None)
        task.winner, task.collected = None, False

    def _mark_collected(self, task: Task, collected: bool) -> None:
        assert task.winner
        if collected:
            del self.uncollected[task.winner.host][task]
        else:
            self.uncollected[task.winner.host][task] = None
        task.collected = collected
        self.outstanding += -1 if collected else 1

    def _place(self, fact: m.Placed) -> None:
        tasks = [self.tasks[name] for name in fact.tasks]
        exchange = tasks[0].source
        assert exchange
        shard = Shard(fact.shard, fact.host, exchange, tasks)
        self.shards[shard.id] = exchange.shards[shard.id] = shard
        for task in tasks:
            if old := task.shard:
                old.tasks.remove(task)
                if not old.tasks:
                    del self.shards[old.id], exchange.shards[old.id]
            else:
                exchange.placed += 1
            task.shard = shard

    def _coalesce(self, exchange: Exchange, count: int) -> None:
        """The first task of each group stays, under its own id, and reads for the whole group."""
        tasks, exchange.consumers = exchange.consumers, []
        for task in tasks:
            self._count_output(self.tasks.pop(task.id), -1)
            self.outstanding -= 1
        for group in range(count):
            start, end = (len(tasks) * n // count for n in (group, group + 1))
            tasks[start].width = end - start
            self._add(tasks[start])

    def _divide(self, task: Task, ranges: int) -> None:
        """The task now only cuts its partition up, and new tasks reduce the ranges."""
        sink = task.sink
        self._count_output(task, -1)
        task.ranges = ranges
        task.sink = cut = Exchange(m.ShuffleSpec(ranges))
        self.exchanges.append(cut)
        self._count_output(task, 1)
        for index in range(ranges):
            self._add(Task(f"{task.id}.{index}", task.stage, (*task.order, index), sink, None, cut))
