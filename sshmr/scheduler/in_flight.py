"""What is in flight. None of it is journalled: a resumed job starts with none.

A client has one account of each host, from which all of its jobs draw slots, GPUs and memory.
A job that finds a host full waits in that host's line. It may take only what leaves enough for a
task of each job that holds fewer slots, or as many and has waited longer. So jobs take turns, and
none is starved.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Literal

from sshmr.scheduler.ledger import Outbox, Shard, Task
from sshmr.scheduler.messages import Needs, Problem, TaskOutput, Won

COPIES_PER_HOST = 4  # well within sshd's default MaxSessions
BATCH_BYTES = 4 << 20  # per shard: enough to be worth a copy of its own
SHIPMENT_BYTES = 128 << 20


@dataclass(eq=False, slots=True, repr=False)
class Claim:
    """One job's use of one host."""

    job: str
    slots: int  # the most that the job may hold there at once
    needs: Needs
    gpus: tuple[str, ...] = ()  # that it may use
    held: int = 0

    @property
    def may_grow(self) -> bool:
        return self.held + self.needs.cpus <= self.slots


@dataclass(eq=False, slots=True, repr=False)
class Account:
    """What one host has given out. It has as many slots as the job on it with the most."""

    used: int = 0
    ram: int = 0
    all_ram: int = 0
    gpus: set[str] = field(default_factory=set)
    holders: dict[Claim, None] = field(default_factory=dict)
    line: dict[Claim, None] = field(default_factory=dict)

    def admits(self, claim: Claim) -> bool:
        """Whether the job could start a task now."""
        order = sorted({**self.line, claim: None}, key=lambda one: one.held)
        due = [one.needs for one in order[: order.index(claim) + 1]]
        cpus, gpus, ram = map(sum, zip(*due, strict=True))
        return (
            claim.may_grow
            and any(self.used + cpus <= one.slots for one in (claim, *self.holders))
            and not (claim.needs.ram and self.ram + ram > self.all_ram)
            and not (claim.needs.gpus and gpus > len(set(claim.gpus) - self.gpus))
        )

    def take(self, claim: Claim) -> tuple[str, ...]:
        """Returns the task's GPUs."""
        self.line.pop(claim, None)
        self.holders[claim] = None
        gpus = tuple(gpu for gpu in claim.gpus if gpu not in self.gpus)[: claim.needs.gpus]
        self.gpus.update(gpus)
        self._count(claim, 1)
        return gpus

    def give_back(self, claim: Claim, gpus: tuple[str, ...]) -> None:
        self.gpus.difference_update(gpus)
        self._count(claim, -1)
        if not claim.held:
            del self.holders[claim]

    def _count(self, claim: Claim, tasks: int) -> None:
        self.used += tasks * claim.needs.cpus
        claim.held += tasks * claim.needs.cpus
        self.ram += tasks * claim.needs.ram

    def set_waiting(self, claim: Claim, is_waiting: bool) -> str | None:
        """Joins or leaves the line. Returns the job whose turn it now is, if there is room."""
        if is_waiting and claim.may_grow:
            self.line[claim] = None
        else:
            self.line.pop(claim, None)
        return next((one.job for one in self.line if self.admits(one)), None)


class Capacity(defaultdict[str, Account]):
    """By host."""

    def __init__(self) -> None:
        super().__init__(Account)


@dataclass(eq=False, slots=True, repr=False)
class HostState:
    name: str
    rank: int
    account: Account  # shared with the client's other jobs
    claim: Claim
    state: Literal["joining", "up", "down", "lost"]
    session: int = 0
    drops: int = 0  # connections lost since the host last got something done
    wipes: int = 0  # times it came back without the job's folder
    full: bool = False  # its disk is, or it is shunned: it gets only what no other can do
    outrun: bool = False  # a backup beat one of its tasks
    queue: deque[Task] = field(default_factory=deque)
    pools: list[Pool] = field(default_factory=list)
    running: dict[str, Attempt] = field(default_factory=dict)
    transfers: dict[str, Shipment | Collection] = field(default_factory=dict)  # in and out
    sending: int = 0
    send_queues: dict[Outbox, SendQueue] = field(default_factory=dict)
    retired: list[Shard] = field(default_factory=list)  # without tasks, and not yet deleted

    @property
    def slots(self) -> int:
        return self.claim.slots

    @property
    def has_room(self) -> bool:
        return self.state == "up" and self.account.admits(self.claim)

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.queue or any(pool.tasks for pool in self.pools))

    @property
    def load(self) -> float:
        return (self.account.used + len(self.queue)) / max(1, self.slots)


@dataclass(eq=False, slots=True, repr=False)
class Pool:
    """Maps that several hosts can read, and take as they become free."""

    readers: list[HostState]
    tasks: deque[Task]


@dataclass(eq=False, slots=True, repr=False)
class Attempt:
    id: str
    task: Task
    host: HostState
    started: float
    shard: Shard | None  # the one that it reads, even after the task has moved
    gpus: tuple[str, ...]


@dataclass(eq=False, slots=True, repr=False)
class TaskAttempts:
    """One task's attempts in this run."""

    running: list[Attempt] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    data_losses: list[str] = field(default_factory=list)  # where its input or output was damaged
    backups: int = 0
    wants_backup: bool = False
    collection: Collection | None = None


@dataclass(eq=False, slots=True, repr=False)
class SendQueue:
    """The shards that an outbox has yet to serve in this round."""

    outbox: Outbox
    waiting: deque[Shard] = field(default_factory=deque)
    busy: set[Shard] = field(default_factory=set)  # being served, or pausing after a failure
    failures: Counter[str] = field(default_factory=Counter)
    released: int = 0  # the length of the log when the round began
    held_bytes: int = 0

    def begin_round(self, rank: int) -> None:
        self.waiting = deque(self.outbox.exchange.shards.values())
        self.waiting.rotate(-rank)  # so that hosts do not all call the same peer first
        self.released, self.held_bytes = len(self.outbox.log), 0

    def round_is_due(self) -> bool:
        """Small outputs wait until they double the log, so copies grow slower than maps."""
        shards = len(self.outbox.exchange.shards)
        return len(self.outbox.log) >= 2 * self.released or self.held_bytes >= BATCH_BYTES * shards

    def end_of_batch(self, start: int) -> int:
        """Where in the log a shipment that begins at `start` ends."""
        offsets = self.outbox.offsets
        room = SHIPMENT_BYTES * len(self.outbox.exchange.shards)
        return bisect_left(offsets, offsets[start] + room, start, len(offsets) - 1)


@dataclass(eq=False, slots=True, repr=False)
class Shipment:
    id: str
    send_queue: SendQueue
    shard: Shard
    outputs: tuple[TaskOutput, ...]
    cursor: int


@dataclass(eq=False, slots=True, repr=False)
class Collection:
    id: str
    task: Task
    won: Won
