"""What is in flight. None of it is journalled: a resumed job starts with none."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal

from sshmr.scheduler.capacity import Account, Claim
from sshmr.scheduler.ledger import Outbox, Shard, Task
from sshmr.scheduler.messages import Problem, TaskOutput, Won

COPIES_PER_HOST = 4  # well within sshd's default MaxSessions
BATCH_BYTES = 4 << 20  # per shard: enough to be worth a copy of its own
SHIPMENT_BYTES = 128 << 20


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
    def has_room(self) -> bool:
        return self.state == "up" and self.account.admits(self.claim)

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.queue or any(pool.tasks for pool in self.pools))

    @property
    def load(self) -> float:
        return (self.account.used + len(self.queue)) / max(1, self.claim.slots)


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
