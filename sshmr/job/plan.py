"""Which bytes each map task reads, and where it may run. Pure functions of the hosts' listings."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

from msgspec import Struct, convert
from msgspec.structs import astuple

from sshmr.scheduler.messages import MapSpec, Needs, ShuffleSpec, Won, Work
from sshmr.worker.inputs import InputFile, InputFormat, Split
from sshmr.worker.inputs.model import Download, PagedList, needed_bytes
from sshmr.worker.spec import HadoopRules
from sshmr.worker.sql.model import Query
from sshmr.worker.task.program import DEFAULT_WAVES, Partitioning, ShuffleShape

COORDINATOR = ""  # stands for the host of an uploaded file
HERE = "this machine"  # as a host, which computes a query for those without DuckDB

MAX_TASK_BYTES = 128 << 20
LARGE_TASK_BYTES = 16 << 20
SMALL_SHARE_BYTES = 4 << 20  # of a slot: too little for combining to matter
REPEATABLE_TASK_BYTES = 32 << 20
MIN_SPLIT_BYTES = 256 << 10
WORTH_SPLITTING_BYTES = 4 << 20
FILE_COST_BYTES = 64 << 10  # opening a file, and starting a command on it
UNPACKED_RATIO = 5
FEW_PARTITIONS, MAX_DEFAULT_PARTITIONS = 16, 256
HDFS_BLOCK_BYTES = 128 << 20
HADOOP_MIN_SPLIT_BYTES = 4 << 20  # a program can tell where a split starts
HADOOP_SLACK = 0.1  # a split may be this much too long, rather than leave a short one


class PlannedFile(Struct, frozen=True):
    views: dict[str, InputFile]  # as each holder sees it
    format: InputFormat | None = None  # in place of the job's
    mapped_on: tuple[str, ...] = ()  # in place of its holders, where some lack DuckDB
    download: Download | None = None

    @property
    def first(self) -> InputFile:
        return next(iter(self.views.values()))

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(self.mapped_on or (() if COORDINATOR in self.views else self.views))

    @property
    def is_packed(self) -> bool:
        is_parquet = self.format is not None and self.format["name"] == "bytes"
        return self.first["compressed"] or is_parquet

    @property
    def group(self) -> tuple[tuple[str, ...], str | None]:
        """Is equal for files that one task may read, which has one time zone."""
        return self.hosts, self.download and self.download["clock"]

    def read_by(self, host: str) -> str:
        """Returns the host that read the file for a map on `host`."""
        return self.download["host"] if self.download else host

    def split(self, host: str, start: int, end: int) -> Split:
        split = Split(file=self.views[self.read_by(host)], start=start, end=end)
        if self.format:
            split["format"] = self.format
        if self.download:
            split["download"] = self.download
        return split


class FileTable(Sequence[PlannedFile]):
    """A plan's files, compressed, since a job may have hundreds of thousands."""

    def __init__(self, files: Iterable[PlannedFile] = ()) -> None:
        self._rows = PagedList(map(astuple, files))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return PlannedFile(*self._rows[index])

    def stored(self) -> object:
        return {"pages": self._rows.pages, "rest": self._rows.rest}

    @classmethod
    def from_stored(cls, stored: Any) -> "FileTable":
        if isinstance(stored, list):  # as earlier releases wrote a short one
            return cls(PlannedFile(**file) for file in stored)
        table = cls()
        table._rows = PagedList(stored["rest"], convert(stored["pages"], list[bytes]))
        return table


class Range(NamedTuple):
    file: int
    start: int
    end: int


class Omission(Struct, frozen=True):
    """Input that --allow-partial went without."""

    host: str
    path: str | None  # None: whatever the host holds
    reason: str


class Plan(Struct, frozen=True):
    slots: dict[str, int]
    files: Sequence[PlannedFile]
    maps: list[list[Range]]
    shuffles: list[ShuffleSpec]
    boundaries: list[str] | None = None  # of the first shuffle's key ranges, in hex
    unmatched: dict[str, list[str]] = {}  # patterns, with the hosts where they matched nothing
    without_inputs: list[str] = []  # hosts that have none, in a job that reads the inventory's
    omitted: list[Omission] = []
    older_files: int = 0  # left out by --modified-since
    sticky: bool = False  # each task prefers the same host in every run, whose cache has it
    preferred: list[str] = []  # each map's host, where its input is already there
    settings: Query | None = None  # for the worker's program
    job_files: dict[str, bytes] = {}  # made by the planner, and sent to each host once
    read_early: list[Won] = []  # the maps that the planner ran, of files that no other map reads
    fetched_bytes: int = 0  # that the planner's maps sent to the coordinator
    downloads: dict[str, int] = {}  # the bytes from each host that goes without DuckDB
    pruned_files: int = 0  # left out since their paths fail the query's conditions
    cpus: int = 1  # the slots that each task takes
    has_one_part: bool = False  # the parts are joined, behind the heading, also under -o
    heading: str = ""  # goes before the parts, where they are joined into one stream
    header_formulas: int = 0  # names in a CSV's header that stand behind an apostrophe

    def work(self) -> Work:
        maps = (
            MapSpec(
                files=tuple(dict.fromkeys(part.file for part in ranges)),
                hosts=self.files[ranges[0].file].hosts,
                size=sum(weight(self.files[part.file], part.end - part.start) for part in ranges),
                preferred=self._usual_host(ranges[0]) if self.sticky else preferred,
            )
            for ranges, preferred in zip_longest(self.maps, self.preferred)
        )
        return Work(self.slots, tuple(maps), tuple(self.shuffles), needs=Needs(self.cpus))

    def partitioning(self, stage: int) -> Partitioning | None:
        """How a stage's tasks partition their output, or None where they write parts."""
        if stage == len(self.shuffles):
            return None
        boundaries = None if stage else self.boundaries
        return {"partitions": self.shuffles[stage].partitions, "boundaries": boundaries}

    def _usual_host(self, part: Range) -> str:
        file = self.files[part.file]
        hosts = file.hosts or tuple(self.slots)
        return hosts[zlib.crc32(f"{file.first['ends']} {part.start}".encode()) % len(hosts)]


def weight(file: PlannedFile, size: int | None = None) -> int:
    """About the bytes of text that the file, or `size` bytes of it, stand for."""
    ratio = UNPACKED_RATIO if file.is_packed else 1
    return (needed_bytes(file.first) if size is None else size) * ratio + FILE_COST_BYTES


def in_waves(total: int, slots: int, waves: int = DEFAULT_WAVES) -> int:
    """How many maps a job of steps gets for so much input."""
    if total / slots >= 2 * LARGE_TASK_BYTES:
        return slots * max(2, math.ceil(total / slots / MAX_TASK_BYTES))
    return slots * (waves if total / slots >= SMALL_SHARE_BYTES else DEFAULT_WAVES)


def plan_maps(
    files: Sequence[PlannedFile],
    slots: Mapping[str, int],
    whole: bool = False,
    count: Callable[[int, int], int] = in_waves,
) -> list[list[Range]]:
    """Makes tasks of equal weight, in the files' order. `whole` forbids any cut.

    `count` says how many, from the weight of the files that some hosts hold, and their slots.
    Invariant 1: the ranges cover each byte of each file once.
    """
    groups: dict[tuple[tuple[str, ...], str | None], list[tuple[int, int]]] = defaultdict(list)
    for number, file in enumerate(files):
        groups[file.group].append((number, weight(file)))
    tasks: list[list[Range]] = []
    for (hosts, _), weights in groups.items():
        total = sum(heft for _, heft in weights)
        target = total / count(total, sum(slots[host] for host in hosts or slots))
        shares: dict[int, list[Range]] = defaultdict(list)
        before = 0
        for number, heft in weights:
            size, edges = needed_bytes(files[number].first), [0, heft]
            skipped = files[number].first["size"] - size
            if files[number].first["splittable"] and not whole:
                edges[1:1] = _cuts(before, heft, max(target, MIN_SPLIT_BYTES))
            for low, high in pairwise(edges):  # each goes to the task in which its middle falls
                part = Range(number, skipped + size * low // heft, skipped + size * high // heft)
                shares[int((before + (low + high) / 2) / target)].append(part)
            before += heft
        tasks += shares.values()
    return tasks


def _cuts(before: int, heft: int, step: float) -> Iterator[int]:
    """Where the multiples of `step` fall within a file, unless too near its ends to be worth it."""
    margin = max(step / 16, MIN_SPLIT_BYTES / 2)
    for n in range(math.ceil((before + margin) / step), math.ceil((before + heft - margin) / step)):
        yield round(n * step - before)


def plan_repeatable_maps(files: Sequence[PlannedFile], whole: bool) -> list[list[Range]]:
    """For --incremental: a file's tasks depend on that file alone, so other files may change."""
    return _each_file_apart(files, math.inf if whole else REPEATABLE_TASK_BYTES)


def plan_hadoop_maps(files: Sequence[PlannedFile], rules: HadoopRules) -> list[list[Range]]:
    """Makes a task for each file, and cuts one only where Hadoop would cut it too.

    Programs count on this when they skip a header, or make ids from their task's number.
    """
    share = sum(file.first["size"] for file in files) / rules["maps"]
    target = max(min(share, HDFS_BLOCK_BYTES), rules["least_split"], HADOOP_MIN_SPLIT_BYTES)
    return _each_file_apart(files, target, HADOOP_SLACK)


def _each_file_apart(
    files: Sequence[PlannedFile], target: float, slack: float = 0
) -> list[list[Range]]:
    """Cuts each file into equal tasks of at most `target` bytes, but for `slack` of one in all."""
    tasks = []
    for number, file in enumerate(files):
        size = file.first["size"]
        count = max(1, math.ceil(size / target - slack)) if file.first["splittable"] else 1
        tasks += [[Range(number, size * n // count, size * (n + 1) // count)] for n in range(count)]
    return tasks


def worth_splitting(files: Sequence[PlannedFile], slots: Mapping[str, int]) -> str | None:
    """The path of a file that, read whole, takes much longer than a slot's share of the work."""
    splittable = (file for file in files if file.first["splittable"])
    largest = max(splittable, key=lambda file: needed_bytes(file.first), default=None)
    if largest is None or needed_bytes(largest.first) <= WORTH_SPLITTING_BYTES:
        return None
    beside = (file for file in files if file.hosts == largest.hosts)
    work = sum(map(weight, beside))
    share = work / sum(slots[host] for host in largest.hosts or slots)
    return str(largest.first["path"]) if needed_bytes(largest.first) > 1.5 * share else None


def plan_shuffles(
    shapes: Sequence[ShuffleShape], slots: Mapping[str, int], total: float = math.inf
) -> list[ShuffleSpec]:
    """Each map pays for each partition, so a built-in reducer gets only what `total` bytes fill."""
    most = min(sum(slots.values()), MAX_DEFAULT_PARTITIONS)
    filled = int(min(most, max(FEW_PARTITIONS, total / LARGE_TASK_BYTES)))
    shuffles = []
    for stage, shape in enumerate(shapes):
        reducer = shape["reducer"]
        partitions = shape["reducers"] or (filled if reducer == "built-in" else most)
        if shape["total_order"] and stage and partitions > 1:
            # A later step's keys cannot be sampled beforehand, so they are cut where they meet.
            shuffles.append(ShuffleSpec(1, ranges=partitions))
        else:
            is_open = shape["reducers"] is None
            may_split = is_open and reducer in ("function", "built-in")
            adaptive = is_open or partitions == 1
            shuffles.append(ShuffleSpec(partitions, may_split, 0, reducer, adaptive))
    return shuffles


def plan_sample(
    files: Sequence[PlannedFile],
    within: Sequence[Range] = (),
    points: int = 64,
    size: int = 1 << 16,
) -> list[Range]:
    """Short ranges at even steps, by default through all input. Unsplittable files are whole."""
    within = within or [Range(number, 0, file.first["size"]) for number, file in enumerate(files)]
    step = max(1, sum(high - low for _, low, high in within) // points)
    ranges: list[Range] = []
    offset = step // 2
    for number, low, high in within:
        starts = range(low + offset, high, step)
        if starts and (not files[number].first["splittable"] or high - low <= size):
            ranges.append(Range(number, low, high))
        else:
            ranges += (Range(number, start, min(high, start + min(size, step))) for start in starts)
        offset = (offset - (high - low)) % step
    return ranges
