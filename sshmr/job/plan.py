"""Which bytes each map task reads, and where it may run. Pure functions of the hosts' listings."""

from __future__ import annotations

import math
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from sshmr.errors import BadInputPath, UsageError
from sshmr.inventory import fold_hosts
from sshmr.scheduler.messages import MapSpec, ShuffleSpec, Work
from sshmr.worker.task.program import ShuffleShape, Target

COORDINATOR = ""  # stands for the host of an uploaded file

MAX_TASK_BYTES = 128 << 20
LARGE_TASK_BYTES = 16 << 20
REPEATABLE_TASK_BYTES = 32 << 20
MIN_SPLIT_BYTES = 256 << 10
WORTH_SPLITTING_BYTES = 4 << 20
FILE_COST_BYTES = 64 << 10  # opening a file, and starting a command on it
UNPACKED_RATIO = 5
MAX_DEFAULT_PARTITIONS = 256


class PlannedFile(Struct, frozen=True):
    views: dict[str, dict[str, Any]]  # each holder's own InputFile

    @property
    def first(self) -> dict[str, Any]:
        return next(iter(self.views.values()))

    @property
    def hosts(self) -> tuple[str, ...]:
        return () if COORDINATOR in self.views else tuple(self.views)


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
    files: list[PlannedFile]
    maps: list[list[Range]]
    shuffles: list[ShuffleSpec]
    boundaries: list[str] | None = None  # of the first shuffle's key ranges, in hex
    unmatched: dict[str, list[str]] = {}  # patterns, with the hosts where they matched nothing
    without_inputs: list[str] = []  # hosts that have none, in a job that reads the inventory's
    omitted: list[Omission] = []
    sticky: bool = False  # each task prefers the same host in every run, whose cache has it
    settings: Any = None  # what the job's planner tells its program

    def work(self) -> Work:
        maps = (
            MapSpec(
                files=tuple(dict.fromkeys(part.file for part in ranges)),
                hosts=self.files[ranges[0].file].hosts,
                size=sum(_weight(self.files[part.file], part) for part in ranges),
                preferred=self._usual_host(ranges[0]) if self.sticky else None,
            )
            for ranges in self.maps
        )
        return Work(self.slots, tuple(maps), tuple(self.shuffles))

    def target(self, stage: int) -> Target | None:
        """How a stage's tasks partition their output, or None where they write parts."""
        if stage == len(self.shuffles):
            return None
        boundaries = None if stage else self.boundaries
        return {"partitions": self.shuffles[stage].partitions, "boundaries": boundaries}

    def _usual_host(self, part: Range) -> str:
        file = self.files[part.file]
        hosts = file.hosts or tuple(self.slots)
        return hosts[zlib.crc32(f"{file.first['ends']} {part.start}".encode()) % len(hosts)]


class Sighting(NamedTuple):
    host: str
    file: dict[str, Any]
    name: str | None = None  # for shared input: what other hosts' copies are called


def shared_name(path: str, pattern: str, base: str, home: str) -> str:
    """Hosts with different homes or data folders still agree on a file's place within them."""
    if os.path.isabs(pattern):
        return path
    if pattern.startswith("~"):
        return "~/" + os.path.relpath(path, home)
    return os.path.relpath(path, base)


def distinct_files(shared: Iterable[Sighting], own: Iterable[Sighting]) -> list[PlannedFile]:
    """Each file once. `own` ends with the uploads."""
    groups = _group_copies(shared)
    files = [_shared_file(group) for group in groups]
    taken = {sighting.file["identity"] for group in groups for sighting in group}
    owners: dict[str, Sighting] = {}
    for sighting in own:
        if (identity := sighting.file["identity"]) in taken:
            continue
        first = owners.setdefault(identity, sighting)
        if first is sighting:
            files.append(PlannedFile({sighting.host: sighting.file}))
        elif sighting.host not in (first.host, COORDINATOR):
            raise seen_twice(first, sighting.host)
    return files


def seen_twice(first: Sighting, other_host: str) -> BadInputPath:
    return BadInputPath(
        f"{fold_hosts([first.host, other_host])} see the very same file, "
        "which would be counted twice",
        file=first.file["path"],
        next="use --shared-input in place of -i, so that each file is read once",
    )


def _group_copies(sightings: Iterable[Sighting]) -> list[list[Sighting]]:
    groups: dict[tuple[str, str | None], list[Sighting]] = {}
    for sighting in sightings:
        keys = ("name", sighting.name), ("identity", sighting.file["identity"])
        by_name, by_identity = map(groups.get, keys)
        group = by_name or by_identity or []
        joining = by_identity if by_identity and by_identity is not group else []
        for member in [*joining, sighting]:
            group.append(member)
            groups["name", member.name] = groups["identity", member.file["identity"]] = group
    return list({id(group): group for group in groups.values()}.values())


def _shared_file(group: list[Sighting]) -> PlannedFile:
    smallest = min(group, key=lambda sighting: sighting.file["size"])
    views: dict[str, dict[str, Any]] = {}
    for host, file, _ in group:
        if (file["size"], file["ends"]) == (smallest.file["size"], smallest.file["ends"]):
            views.setdefault(host, file)
        elif file["identity"] != smallest.file["identity"]:  # or else it grew between listings
            raise copies_differ(smallest, host)
    return PlannedFile(views)


def copies_differ(sighting: Sighting, other_host: str) -> UsageError:
    return UsageError(
        f"the shared input {sighting.name} differs between {sighting.host} and {other_host}",
        next="make the copies equal, or use -i to read each host's own file",
    )


def mere_copies(shared: Iterable[Sighting]) -> Iterator[list[Sighting]]:
    """The sets of distinct files that the plan takes for one, as they were planned."""
    for group in _group_copies(shared):
        copies: dict[str, Sighting] = {}
        for sighting in sorted(group, key=lambda sighting: sighting.file["size"]):
            copies.setdefault(sighting.file["identity"], sighting)
        if len(copies) > 1:
            yield list(copies.values())


def _weight(file: PlannedFile, part: Range) -> int:
    ratio = UNPACKED_RATIO if file.first["compressed"] else 1
    return (part.end - part.start) * ratio + FILE_COST_BYTES


def plan_maps(
    files: Sequence[PlannedFile], slots: Mapping[str, int], whole: bool
) -> list[list[Range]]:
    """Invariant 1: the ranges cover each byte of each file once. `whole` forbids any cut."""
    by_hosts: dict[tuple[str, ...], list[Range]] = defaultdict(list)
    for number, file in enumerate(files):
        by_hosts[file.hosts].append(Range(number, 0, file.first["size"]))
    tasks = []
    for hosts, ranges in by_hosts.items():
        per_slot = sum(_weight(files[r.file], r) for r in ranges) / sum(
            slots[host] for host in hosts or slots
        )
        # More tasks even out the finish; fewer let a combiner do more.
        waves = (
            4 if per_slot < 2 * LARGE_TASK_BYTES else max(2, math.ceil(per_slot / MAX_TASK_BYTES))
        )
        target = per_slot / waves
        largest = math.inf if whole else max(target, MIN_SPLIT_BYTES)
        pieces = (piece for part in ranges for piece in _cut(files[part.file], part, largest))
        tasks += _pack(files, pieces, target)
    return tasks


def plan_repeatable_maps(files: Sequence[PlannedFile], whole: bool) -> list[list[Range]]:
    """For --incremental: a file's tasks depend on that file alone, so other files may change."""
    wholes = (Range(number, 0, file.first["size"]) for number, file in enumerate(files))
    largest = math.inf if whole else REPEATABLE_TASK_BYTES
    return [[part] for w in wholes for part in _cut(files[w.file], w, largest)]


def worth_splitting(files: Sequence[PlannedFile], slots: Mapping[str, int]) -> str | None:
    """The path of a file that, read whole, takes much longer than a slot's share of the work."""
    splittable = (file for file in files if file.first["splittable"])
    largest = max(splittable, key=lambda file: file.first["size"], default=None)
    if largest is None or largest.first["size"] <= WORTH_SPLITTING_BYTES:
        return None
    beside = (file for file in files if file.hosts == largest.hosts)
    work = sum(_weight(file, Range(0, 0, file.first["size"])) for file in beside)
    share = work / sum(slots[host] for host in largest.hosts or slots)
    return str(largest.first["path"]) if largest.first["size"] > 1.5 * share else None


def _cut(file: PlannedFile, whole: Range, largest: float) -> Iterator[Range]:
    count = max(1, math.ceil(whole.end / largest)) if file.first["splittable"] else 1
    for index in range(count):
        yield Range(whole.file, whole.end * index // count, whole.end * (index + 1) // count)


def _pack(
    files: Sequence[PlannedFile], pieces: Iterable[Range], target: float
) -> list[list[Range]]:
    tasks: list[list[Range]] = []
    room = 0.0
    for piece in pieces:
        weight = _weight(files[piece.file], piece)
        if room < weight / 2 or piece.start:
            tasks.append([])
            room = target
        tasks[-1].append(piece)
        room -= weight
    return tasks


def plan_shuffles(shapes: Sequence[ShuffleShape], slots: Mapping[str, int]) -> list[ShuffleSpec]:
    default = min(sum(slots.values()), MAX_DEFAULT_PARTITIONS)
    shuffles = []
    for stage, shape in enumerate(shapes):
        partitions, reducer = shape["reducers"] or default, shape["reducer"]
        if shape["total_order"] and stage and partitions > 1:
            # A later step's keys cannot be sampled beforehand, so they are cut where they meet.
            shuffles.append(ShuffleSpec(1, ranges=partitions))
        else:
            may_split = shape["reducers"] is None and reducer != "opaque"
            shuffles.append(ShuffleSpec(partitions, may_split, reducer=reducer))
    return shuffles


def plan_sample(files: Sequence[PlannedFile], points: int = 64, size: int = 1 << 16) -> list[Range]:
    """Short ranges at even steps through all the input. Unsplittable files give their start."""
    step = max(1, sum(file.first["size"] for file in files) // points)
    ranges: list[Range] = []
    offset = step // 2
    for number, file in enumerate(files):
        length = file.first["size"]
        starts = range(offset, length, step)
        if starts and (not file.first["splittable"] or length <= size):
            ranges.append(Range(number, 0, length))
        else:
            ranges += (
                Range(number, start, min(length, start + min(size, step))) for start in starts
            )
        offset = (offset - length) % step
    return ranges
