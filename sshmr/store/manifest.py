"""The manifest's fields, which docs/output.md explains. Those of earlier releases lack some."""

from typing import TypedDict


class HostSlots(TypedDict):
    name: str
    slots: int


class Amount(TypedDict, total=False):
    """What was read or written: an input, a part, an output file, or one end of a shuffle."""

    host: str
    name: str
    path: str
    records: int
    bytes: int
    sha256: str
    digest: str
    planned: int  # the input's size, in the report of an unfinished job


class Located(TypedDict):
    host: str
    path: str
    line: int
    reason: str


class Omitted(TypedDict):
    host: str
    path: str | None
    reason: str


class HeavyKey(TypedDict):
    key: str
    estimated_records: int


class ShuffleTotals(TypedDict, total=False):
    sent: Amount
    received: Amount
    partitions: list[int]
    divided: int
    emitted: int
    heaviest_keys: list[HeavyKey]


class Discarded(TypedDict):
    tasks: int
    examples: list[str]


class PackageVersions(TypedDict):
    versions: dict[str, dict[str, list[str]]]  # the hosts, by package and version
    sent_bytes: int


class Timings(TypedDict, total=False):
    """Each phase has a `start` and an `end`."""

    seconds: float
    map: dict[str, float]
    shuffle: dict[str, float]
    reduce: dict[str, float]
    collect: dict[str, float]


Copies = TypedDict(
    "Copies",
    {"from": str, "to": str, "route": str, "copies": int, "bytes": int, "reason": str},
    total=False,
)


class Manifest(TypedDict, total=False):
    format: int
    job: str
    complete: bool
    started: str
    hosts: list[HostSlots]
    files: int
    inputs: list[Amount]
    query: str
    since: str
    until: str
    older_files: int
    older_bytes: int
    pruned_files: int
    skipped: dict[str, int]
    bad_records: list[Located]
    doubtful_records: list[Located]
    omitted: list[Omitted]
    unmatched: dict[str, list[str]]
    without_inputs: list[str]
    shuffles: list[ShuffleTotals]
    downloads: dict[str, int]
    broadcast_bytes: int
    parts: list[Amount]
    quoted_formulas: int
    output_files: list[Amount]
    discarded: Discarded
    counters: dict[str, int]
    tasks: dict[str, int]
    lost_hosts: list[str]
    transfers: list[Copies]
    timings: Timings
    packages: PackageVersions
