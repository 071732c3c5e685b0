"""The receipt: what was read, what was written, and the sums that show nothing went missing."""

import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from datetime import datetime, timezone
from itertools import groupby
from typing import Literal, cast

from msgspec.structs import asdict

from sshmr.coordinator.explain import listed
from sshmr.coordinator.output.parts import FILES, named_parts
from sshmr.errors import JobFailed
from sshmr.job.plan import Omission, Plan, PlannedFile
from sshmr.scheduler.ledger import Exchange, Ledger, Task
from sshmr.scheduler.messages import Tally, Won
from sshmr.store.history import AttemptEvent, CollectEvent, CopyEvent, HostEvent
from sshmr.store.manifest import Amount, Copies, Located, Manifest, Omitted, ShuffleTotals, Timings
from sshmr.store.record import JobRecord, JobState
from sshmr.wording import counted, one_line
from sshmr.worker.inputs.model import needed_bytes
from sshmr.worker.inputs.reader import LINES_LOCATED

FORMAT = 1
HEAVY_KEYS = 5
SHOWN_RECORDS = 3
SKIPPED = {
    "bad_records": "bad record",
    "empty_rows": "empty row",
    "nul_bytes": "NUL byte",
    "repeated_headers": "repeated header",
    "title_rows": "title row",
    "unfinished_lines": "unfinished line",
}


def final_state(manifest: Manifest) -> JobState:
    return "done" if manifest["complete"] else "partial"


def winners_of(tasks: Iterable[Task]) -> list[Won]:
    return [task.winner for task in tasks if task.winner]


def build_manifest(
    record: JobRecord, plan: Plan, ledger: Ledger, locate: Callable[[Won], str] | None
) -> Manifest:
    """`locate` gives the paths of parts that stay on their hosts."""
    job, started = record.request.job, record.request.started
    omitted = plan.omitted + [
        Omission(*_place(plan.files[number], fact.host), fact.reason)
        for number, fact in ledger.skipped.items()
    ]
    maps = plan.read_early + winners_of(ledger.maps)
    omitted += unparsed_files(plan, maps, job.allow_partial)
    formulas = sum(won.report.get("formulas", 0) for won in winners_of(ledger.parts()))
    asked: Manifest = {} if job.query is None else {"query": job.query}
    if job.since is not None:
        asked["since"] = datetime.fromtimestamp(job.since, timezone.utc).isoformat()
    if job.until is not None:
        asked["until"] = datetime.fromtimestamp(job.until, timezone.utc).isoformat()
    return {
        "format": FORMAT,
        "job": record.id,
        **asked,
        "complete": not omitted,
        "started": datetime.fromtimestamp(started, timezone.utc).isoformat(timespec="seconds"),
        "inputs": inputs_read(plan, maps, ledger.skipped),
        **passed_over(plan, maps),
        "omitted": [cast(Omitted, asdict(one)) for one in dict.fromkeys(omitted)],
        "without_inputs": plan.without_inputs,
        "downloads": plan.downloads,
        "broadcast_bytes": plan.fetched_bytes
        + len(plan.slots) * sum(map(len, plan.job_files.values())),
        "parts": [
            {
                "name": name,
                "host": won.host,
                **({"path": locate(won)} if locate else {}),
                "records": won.produced.records,
                "bytes": won.produced.size,
                "sha256": won.produced.digest,
            }
            for name, won in named_parts(job, winners_of(ledger.parts())).items()
        ],
        "quoted_formulas": plan.header_formulas + formulas,
        **_files_written(winners_of(ledger.tasks.values())),
        **figures_of(record, plan, ledger),
    }


def _files_written(winners: list[Won]) -> Manifest:
    files = (
        Amount(name=f"{FILES}/{f['name']}", bytes=f["bytes"], sha256=f["sha256"], host=won.host)
        for won in winners
        for f in won.report.get("files", ())
    )
    strays = [names for won in winners if (names := won.report.get("strays"))]
    return {
        "output_files": sorted(files, key=lambda file: file["name"]),
        "discarded": {"tasks": len(strays), "examples": strays[0] if strays else []},
    }


def _shuffle(exchange: Exchange, ledger: Ledger) -> ShuffleTotals:
    def amount(tallies: Iterable[Tally]) -> Amount:
        total = sum(tallies, Tally())
        return {"records": total.records, "bytes": total.size, "digest": total.digest}

    senders = winners_of(task for task in ledger.tasks.values() if task.sink is exchange)
    readers = exchange.consumers
    heavy: Counter[str] = Counter()
    for won in senders:
        heavy.update(won.report["heavy"])
    return {
        "sent": amount(won.produced for won in senders),
        "received": amount(won.consumed for won in winners_of(readers)),
        "partitions": [t.winner.consumed.records if t.winner else t.records for t in readers],
        "divided": sum(bool(task.ranges) for task in readers),
        "emitted": sum(won.report["emitted"] for won in senders),
        "heaviest_keys": [
            {"key": key, "estimated_records": n} for key, n in heavy.most_common(HEAVY_KEYS)
        ],
    }


def counters_of(ledger: Ledger) -> dict[str, int]:
    counters: Counter[str] = Counter()
    for won in winners_of(ledger.tasks.values()):
        if won.report["counters"]:  # most have none, and progress asks often
            counters.update(won.report["counters"])
    return dict(sorted(counters.items()))


def figures_of(record: JobRecord, plan: Plan, ledger: Ledger) -> Manifest:
    """Returns the fields that an unfinished job has too. They cover the runs before a resume."""
    started = record.request.started
    outcomes: Counter[str] = Counter()
    copies: dict[tuple[str, str, str], Copies] = {}
    spans: dict[str, list[float]] = defaultdict(lambda: [float("inf"), 0.0])
    slots = dict.fromkeys(plan.downloads, 0) | plan.slots
    names = [host.name for host in record.request.cluster.hosts] or list(slots)
    lost = {name: True for name in names if name not in slots}
    for event in record.history():
        if isinstance(event, HostEvent):
            lost[event.host] = event.state == "lost"
            continue
        phase = "collect" if isinstance(event, CollectEvent) else "shuffle"
        if isinstance(event, AttemptEvent):
            outcomes[event.outcome] += 1
            phase = "reduce" if event.stage else "map"
        elif isinstance(event, CopyEvent) and event.route and event.outcome == "done":
            pair: Copies = {"from": event.source, "to": event.host, "route": event.route}
            blank: Copies = {**pair, "copies": 0, "bytes": 0}
            total = copies.setdefault((event.source, event.host, event.route), blank)
            total["copies"] += 1
            total["bytes"] += event.bytes
            if event.obstacle:
                total["reason"] = event.obstacle
        spans[phase] = [min(spans[phase][0], event.start), max(spans[phase][1], event.end)]
    phases = {
        phase: {"start": round(first - started, 3), "end": round(last - started, 3)}
        for phase, (first, last) in spans.items()
    }
    return {
        "hosts": [{"name": name, "slots": slots[name]} for name in names if name in slots],
        "files": len(plan.files) - len(ledger.skipped),
        "unmatched": plan.unmatched,
        "shuffles": [_shuffle(one, ledger) for one in ledger.exchanges[: len(plan.shuffles)]],
        "counters": counters_of(ledger),
        "tasks": {
            "maps": len(ledger.maps),
            "reduces": len(ledger.tasks) - len(ledger.maps),
            "attempts": outcomes.total(),
            "failed_attempts": outcomes["failed"],
            "cached_maps": sum("cached" in won.report for won in winners_of(ledger.maps)),
        },
        "lost_hosts": [host for host, gone in lost.items() if gone],
        "transfers": [copies[key] for key in sorted(copies)],
        "timings": cast(Timings, {"seconds": round(time.time() - started, 3), **phases}),
    }


def inputs_read(plan: Plan, maps: Sequence[Won], skipped: Container[int]) -> list[Amount]:
    """One entry for each file and each host that read some of it."""
    reads = [(n, won.host, size, count) for won in maps for n, size, count in won.report["read"]]
    reads.sort(reverse=True)
    # As under a query's LIMIT, where the rest of the input cannot change the result.
    cut_short = {n for won in maps if "stopped_early" in won.report for n, *_ in won.report["read"]}
    entries: list[Amount] = []
    for number, file in enumerate(plan.files):
        own = []
        while reads and reads[-1][0] == number:
            own.append(reads.pop())
        read, planned = sum(size for _, _, size, _ in own), needed_bytes(file.first)
        is_enough = number in cut_short and read < planned
        if read != (0 if number in skipped else planned) and not is_enough:
            raise JobFailed(
                "a file was not read exactly once, so nothing was published",
                input=f"{file.first['path']}: {read:,} of {planned:,} bytes",
            )
        for mapper, group in groupby(own, key=lambda entry: entry[1]):
            _, _, sizes, counts = zip(*group, strict=True)
            host, path = _place(file, mapper)
            entries.append(Amount(host=host, path=path, bytes=sum(sizes), records=sum(counts)))
    return entries


def unparsed_files(plan: Plan, maps: Sequence[Won], allow_partial: bool) -> list[Omission]:
    """The files that have only bad records. Those are in another format, not merely flawed."""
    parsed = {n for won in maps for n, _, records in won.report["read"] if records}
    found: dict[int, Omission] = {}
    for won in maps:
        for index, reason in won.report.get("read_notes", {}).get("only_bad", ()):
            if (number := won.report["read"][index][0]) not in parsed:
                place = _place(plan.files[number], won.host)
                found.setdefault(number, Omission(*place, f"no record parses: {reason}"))
    if found and not allow_partial:
        raise JobFailed(
            "a file has only bad records, so it is not skipped",
            input=listed(one_line(f"{o.host}: {o.path}: {o.reason}") for o in found.values()),
            next="check the pattern and the files' format; --allow-partial goes without them",
        )
    return list(found.values())


def passed_over(plan: Plan, maps: Sequence[Won]) -> Manifest:
    """What was left out on purpose, and the records that may be none."""
    noted = [(won, won.report["read_notes"]) for won in maps if "read_notes" in won.report]
    skipped: Counter[str] = Counter()
    lines: dict[int, set[tuple[int, int]]] = defaultdict(set)  # by file: starts and line counts
    for won, notes in noted:
        skipped.update(notes["skipped"])
        for index, start, count in notes["lines"]:
            lines[won.report["read"][index][0]].add((start, count))

    def first(kind: Literal["bad_records", "doubts"]) -> Iterator[Located]:
        found = (
            (won.report["read"][index][0], start, line, reason, won.host)
            for won, notes in noted
            for index, start, line, reason in notes[kind]
        )
        for number, start, line, reason, mapper in sorted(found)[:LINES_LOCATED]:
            line += sum(count for earlier, count in lines[number] if earlier < start)
            host, path = _place(plan.files[number], mapper)
            yield {"host": host, "path": path, "line": line, "reason": reason}

    return {
        "older_files": plan.older_files,
        "older_bytes": sum(file.first.get("skipped", 0) for file in plan.files),
        "pruned_files": plan.pruned_files,
        "skipped": dict(sorted(skipped.items())),
        "bad_records": list(first("bad_records")),
        "doubtful_records": list(first("doubts")),
    }


def _place(file: PlannedFile, mapper: str) -> tuple[str, str]:
    """Returns the host that read the file for a map on the host `mapper`, and its path there."""
    host = file.read_by(mapper)
    return host, file.views.get(host, file.first)["path"]


def _located(manifest: Manifest, records: Sequence[Located]) -> Iterator[str]:
    """Gives the first of the records, each with its place and reason."""
    for entry in records[:SHOWN_RECORDS]:
        host = f"{entry['host']}: " if len(manifest["hosts"]) > 1 else ""
        yield one_line(f"{host}{entry['path']}, line {entry['line']:,}: {entry['reason']}")


def skips(manifest: Manifest) -> Iterator[tuple[str, str]]:
    if skipped := manifest.get("skipped"):
        counts = ", ".join(counted(count, SKIPPED[kind]) for kind, count in skipped.items())
        yield "skipped", "\n".join([counts, *_located(manifest, manifest["bad_records"])])


def cautions(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """What may make a complete result other than its user meant, each with a label."""
    if manifest.get("bad_records"):  # and not just titles, empty rows and the like
        yield from skips(manifest)
    doubts = _located(manifest, manifest.get("doubtful_records", ()))
    if places := [f"{one}; read as a record" for one in doubts]:
        yield "check", "\n".join(places)
    if (discarded := manifest.get("discarded")) and discarded["tasks"]:
        names = ", ".join(map(one_line, discarded["examples"]))
        tasks = counted(discarded["tasks"], "task")
        advice = "write results to $SSHMR_OUTPUT_DIR, and scratch files to $TMPDIR"
        found = f"files that {tasks} left in the current folder, such as {names}"
        yield "discarded", f"{found}\n{advice}"


def warn_of_cautions(manifest: Manifest) -> None:
    """For the library's callers, who see no summary."""
    if not manifest["complete"]:
        warnings.warn("the result is partial; its manifest lists what is missing", stacklevel=2)
    for label, text in cautions(manifest):
        warnings.warn(f"{label}: {text}", stacklevel=2)
