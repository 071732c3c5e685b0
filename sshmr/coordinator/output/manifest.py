"""The receipt: what was read, what was written, and the sums that show nothing went missing."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from typing import cast

from sshmr.coordinator.output.files import FILES
from sshmr.coordinator.output.parts import named_parts
from sshmr.coordinator.output.receipts import inputs_read, passed_over, unparsed_files
from sshmr.job.options import Job
from sshmr.job.plan import Omission, Plan
from sshmr.scheduler.ledger import Exchange, Ledger, Task
from sshmr.scheduler.messages import Tally, Won
from sshmr.store.history import AttemptEvent, CollectEvent, CopyEvent, HostEvent
from sshmr.store.manifest import Amount, Copies, Manifest, ShuffleTotals, Timings
from sshmr.store.record import JobRecord, JobState

FORMAT = 1
HEAVY_KEYS = 5


def final_state(manifest: Manifest) -> JobState:
    return "done" if manifest["complete"] else "partial"


def winners_of(tasks: Iterable[Task]) -> list[Won]:
    return [task.winner for task in tasks if task.winner]


def build_manifest(
    record: JobRecord, plan: Plan, ledger: Ledger, locate: Callable[[Won], str] | None
) -> Manifest:
    """`locate` gives the paths of parts that stay on their hosts."""
    omitted = plan.omitted + [
        Omission(fact.host, plan.files[number].first["path"], fact.reason)
        for number, fact in ledger.skipped.items()
    ]
    maps = plan.read_early + winners_of(ledger.maps)
    omitted += unparsed_files(plan, maps, record.request.job.allow_partial)
    formulas = sum(won.report.get("formulas", 0) for won in winners_of(ledger.parts()))
    started = record.request.started
    return {
        "format": FORMAT,
        "job": record.id,
        **_question(record.request.job),
        "complete": not omitted,
        "started": datetime.fromtimestamp(started, timezone.utc).isoformat(timespec="seconds"),
        "inputs": inputs_read(plan, maps, ledger.skipped),
        **passed_over(plan, maps),
        "omitted": [{"host": o.host, "path": o.path, "reason": o.reason} for o in omitted],
        "without_inputs": plan.without_inputs,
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
            for name, won in named_parts(record.request.job, winners_of(ledger.parts())).items()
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


def _question(job: Job) -> Manifest:
    asked: Manifest = {} if job.query is None else {"query": job.query}
    if job.since is not None:
        asked["since"] = datetime.fromtimestamp(job.since, timezone.utc).isoformat()
    if job.until is not None:
        asked["until"] = datetime.fromtimestamp(job.until, timezone.utc).isoformat()
    return asked


def _shuffle(exchange: Exchange) -> ShuffleTotals:
    def amount(tallies: Iterable[Tally]) -> Amount:
        total = sum(tallies, Tally())
        return {"records": total.records, "bytes": total.size, "digest": total.digest}

    senders, readers = winners_of(exchange.producers.values()), exchange.consumers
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
    lost = {host.name: True for host in record.request.cluster.hosts if host.name not in plan.slots}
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
        "hosts": [{"name": name, "slots": slots} for name, slots in plan.slots.items()],
        "files": len(plan.files) - len(ledger.skipped),
        "unmatched": plan.unmatched,
        "shuffles": list(map(_shuffle, ledger.exchanges[: len(plan.shuffles)])),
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
