"""The scheduler's vocabulary: the work it is given, events, commands, and facts for the journal."""

from typing import Literal, NamedTuple

from msgspec import Struct, field

from sshmr.worker.task.report import Figures

DIGEST_MODULUS = 2**256


# Messages hold no cycles, and a large job has so many that the garbage collector would slow it.
class Message(Struct, frozen=True, tag=True, omit_defaults=True, gc=False):
    pass


class Tally(Struct, frozen=True, array_like=True, gc=False):
    """An acknowledgement. The digest is the sum of its pieces' digests, so tallies add up."""

    records: int = 0
    size: int = 0
    digest: str = "0" * 64

    def __add__(self, other: "Tally") -> "Tally":
        digest = (int(self.digest, 16) + int(other.digest, 16)) % DIGEST_MODULUS
        return Tally(self.records + other.records, self.size + other.size, f"{digest:064x}")


class Problem(Struct, frozen=True, omit_defaults=True):
    host: str
    kind: str  # "error", "refused", "bad-input", "damaged" or "disk-full"
    message: str
    details: dict[str, str] = {}
    file: int | None = None  # the input file at fault
    attempt: str | None = None  # the attempt whose stored output is at fault


# The work


class MapSpec(Struct, frozen=True, gc=False):
    files: tuple[int, ...]
    hosts: tuple[str, ...]  # those that can read the input; empty where any can
    size: int
    preferred: str | None = None


def map_id(index: int) -> str:
    return f"m{index:05}"


class ShuffleSpec(Struct, frozen=True):
    partitions: int
    may_split: bool = False  # cut a partition by key range where it outgrows the others
    ranges: int = 0  # always cut each partition into this many key ranges
    reducer: str = "command"  # or "function", "built-in" or "opaque"; see ShuffleShape
    adaptive: bool = False  # its size decides how many hosts and tasks reduce it


class Needs(NamedTuple):
    """What one task takes. A core is a slot."""

    cpus: int = 1
    gpus: int = 0
    ram: int = 0


class Work(Struct, frozen=True):
    """Closed work has all its tasks from the start.

    Open work is offered its maps as it goes, until NoMoreMaps. It has no shuffle and no parts, and
    its tasks are forgotten as they end, so it can go on for ever and cannot be resumed.
    """

    slots: dict[str, int]  # 0 for a host that joins later, with HostUp or HostAbsent
    maps: tuple[MapSpec, ...] = ()
    shuffles: tuple[ShuffleSpec, ...] = ()
    is_open: bool = False
    needs: Needs = Needs()
    gpus: dict[str, tuple[str, ...]] = {}  # that it may use, by host


class Policy(Struct, frozen=True):
    retries: int = 2
    host_timeout: float = 120.0
    allow_partial: bool = False
    speculate: bool = False
    keep_remote: bool = False  # a collected part stays on its host
    shuffle: str = "direct"  # or "relay" or "auto", as in the inventory
    detached: bool = False  # its tasks only attend work that goes on without a connection

    @property
    def gives_up(self) -> bool:
        """Whether a host that keeps dropping out is ever lost. Work without an end waits for it."""
        return self.host_timeout < float("inf")


# Events: what happened


class Event(Message, frozen=True):
    pass


class Tick(Event, frozen=True):
    now: float


class HostUp(Event, frozen=True):
    host: str
    session: int  # counts the host's connections from 1
    disk: str  # changes when the job's folder on the host was lost
    slots: int = 0  # of a host that joins with this


class HostAbsent(Event, frozen=True):
    """A host that was to join cannot."""

    host: str


class HostShunned(Event, frozen=True):
    """Whether the host is from now on only the last resort."""

    host: str
    is_shunned: bool


class HostDown(Event, frozen=True):
    host: str
    session: int


class TaskFinished(Event, frozen=True):
    attempt: str
    produced: Tally
    consumed: Tally = Tally()
    report: Figures = field(default_factory=Figures)  # kept for the manifest, and not read here


class TaskFailed(Event, frozen=True):
    attempt: str
    problem: Problem


class Shipped(Event, frozen=True):
    """The receiver has checked the size and digest of every piece."""

    transfer: str
    records: dict[int, int] = {}  # by partition


class PartCollected(Event, frozen=True):
    transfer: str


class TransferFailed(Event, frozen=True):
    transfer: str
    problem: Problem


class SlotFreed(Event, frozen=True):
    """Another job's Wake has named this one."""

    host: str


class MapOffered(Event, frozen=True):
    index: int  # counts the offers from 0
    spec: MapSpec = MapSpec((), (), 0)


class NoMoreMaps(Event, frozen=True):
    pass


# Facts: commands to write the journal, from which a later scheduler continues.
# A fact's tag is stored there, so one that is renamed must keep its tag.


class Began(Message, frozen=True):
    epoch: int  # part of every id, so that no run reuses an earlier run's


class DiskSeen(Message, frozen=True):
    host: str
    disk: str


class Placed(Message, frozen=True):
    shard: str
    host: str
    tasks: tuple[str, ...]


class Won(Message, frozen=True):
    task: str
    attempt: str
    host: str
    produced: Tally
    consumed: Tally
    report: Figures


class Revoked(Message, frozen=True):
    task: str


class Delivered(Message, frozen=True):
    shard: str
    source: str
    cursor: int
    records: dict[int, int] = {}


class Divided(Message, frozen=True):
    task: str
    ranges: int


class Coalesced(Message, frozen=True):
    """The stage's partitions are reduced by this many tasks, each taking some neighbours."""

    stage: int
    tasks: int


class Collected(Message, frozen=True):
    task: str


class Unverified(Message, frozen=True, tag="Doubted"):
    """The task's part has to be collected again."""

    task: str


class Skipped(Message, frozen=True):
    files: tuple[int, ...]
    host: str
    reason: str


class MapAdded(Message, frozen=True):
    index: int
    spec: MapSpec


class Dropped(Message, frozen=True):
    """A map of open work cannot be done. The rest of the work goes on."""

    task: str
    index: int
    problem: Problem | None  # the last attempt's; None where its hosts were lost


class Closed(Message, frozen=True):
    """Open work has all its maps."""


TaskFact = Won | Revoked | Divided | Coalesced | Collected | Unverified | Skipped
OpenWorkFact = MapAdded | Dropped | Closed
Fact = Began | DiskSeen | Placed | Delivered | TaskFact | OpenWorkFact


# Commands: what to do, in order


class RunMap(Message, frozen=True):
    attempt: str
    task: str
    host: str
    index: int
    files: tuple[int, ...]  # the task's files, less those skipped
    gpus: tuple[str, ...] = ()


class Producers(NamedTuple):
    """Names one piece from every producer, in a size that does not grow with their number."""

    number: int
    digest: str  # the sum of their versions
    changed: dict[str, str]  # the version to read, of each that has had more than one


class RunReduce(Message, frozen=True):
    attempt: str
    task: str
    host: str
    stage: int
    shard: str
    partitions: tuple[int, ...]
    producers: Producers
    ranges: int  # above 0: do not reduce, but cut the partition into this many key ranges
    gpus: tuple[str, ...] = ()


class TaskOutput(Struct, frozen=True, gc=False):
    task: str
    attempt: str
    version: str


class Ship(Message, frozen=True):
    transfer: str
    source: str
    destination: str
    shard: str
    partitions: tuple[int, ...]
    outputs: tuple[TaskOutput, ...]  # the source gets their attempts, and the receiver a digest
    size: int  # the bytes of those outputs, over all their partitions
    direct: bool  # by scp if that works, and not over the coordinator's connections
    whole: bool  # the shard takes every partition


class Collect(Message, frozen=True):
    transfer: str
    host: str
    task: str
    attempt: str
    produced: Tally


class Cancel(Message, frozen=True):
    work: str  # an attempt or a transfer


class DropShard(Message, frozen=True):
    host: str
    shard: str


class Abandon(Message, frozen=True):
    """Stop reconnecting."""

    host: str


class Wake(Message, frozen=True):
    """Tell another job of the client that it is its turn on the host."""

    job: str
    host: str


class Finish(Message, frozen=True):
    pass


class Abort(Message, frozen=True):
    cause: Literal["task", "transfer", "lost-input", "no-hosts", "mismatch"]
    task: str | None = None
    problems: tuple[Problem, ...] = ()  # oldest first
    hosts: tuple[str, ...] = ()
    files: tuple[int, ...] = ()


Order = RunMap | RunReduce
Command = Fact | Order | Ship | Collect | Cancel | DropShard | Abandon | Wake | Finish | Abort
