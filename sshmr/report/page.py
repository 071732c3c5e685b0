"""Gathers what a job's record holds, and fills in the template."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from statistics import mean, median

import jinja2

from sshmr.coordinator.explain import on_hosts
from sshmr.coordinator.output.manifest import figures_of, winners_of
from sshmr.inventory import fold_hosts
from sshmr.job.plan import Plan
from sshmr.report import wording
from sshmr.report.timeline import Activity, Span, Timeline
from sshmr.scheduler.ledger import Ledger
from sshmr.scheduler.policy import SLOW_RATIO
from sshmr.store.manifest import Amount, Copies, Manifest
from sshmr.store.record import JobRecord, Status
from sshmr.wording import counted, duration, one_line, printable, size

SIGNATURE = '<meta name="generator" content="sshmr">'
LONGEST_TASKS = 5
MATRIX_SIDE = 40
PARTITION_BARS = 256

BINS = 400
BUSY_SHARE = 0.5  # of the slots; below it, the job waits for a few tasks
HEAVY_SHARE = 0.25
WAITING_SHARE = 0.5  # of a task's time on a processor; below it, something else held it up
KINDS = ("map", "reduce", "copy", "collect", "down")


def render_report(record: JobRecord) -> str:
    request, status, manifest = record.request, record.status(), record.manifest()
    plan = record.plan() or Plan({}, [], [], [])
    ledger = Ledger(plan.work(), record.facts() if plan.slots else ())
    history = list(record.history())
    figures = manifest or _figures_so_far(record, plan, ledger)
    # Of a job that was cut short, the history's last entry tells the end best.
    is_timed = manifest or status.state == "running"
    seconds = figures["timings"]["seconds"]
    activity = Activity(history, request.started, request.started + seconds if is_timed else None)
    matrix = _matrix(figures["transfers"], list(plan.slots))
    return _PAGES.get_template("page.html").render(
        signature=SIGNATURE,
        id=record.id,
        status=status,
        job=request.job,
        work=wording.describe_work(request.job),
        source=wording.describe_input(request.job),
        started=datetime.fromtimestamp(request.started, timezone.utc),
        seconds=seconds if manifest and not activity.resumes else activity.seconds,
        headline=_headline(status, activity, sum(plan.slots.values()), ledger, figures),
        figures=figures,
        tasks=(len(winners_of(ledger.tasks.values())), len(ledger.tasks)) if plan.slots else None,
        timeline=Timeline(activity, plan.slots) if activity.spans else None,
        longest=sorted(activity.tasks, key=lambda span: -span.seconds)[:LONGEST_TASKS],
        matrix=matrix,
        most_bytes=max((cell.total() for row in matrix.values() for cell in row), default=0),
        routes=wording.bytes_by_route(figures["transfers"]),
        relays=wording.describe_relays(figures["transfers"]),
        logs=wording.gather_logs(record, history),
    )


def _figures_so_far(record: JobRecord, plan: Plan, ledger: Ledger) -> Manifest:
    """Returns an unfinished job's totals from its journal, in the manifest's own shape."""
    inputs = [Amount(bytes=0, records=0, planned=file.first["size"]) for file in plan.files]
    for entry, file in zip(inputs, plan.files, strict=True):
        entry["host"], entry["path"] = fold_hosts(file.hosts), file.first["path"]
    for won in winners_of(ledger.maps):
        for number, read, records in won.report["read"]:
            inputs[number]["bytes"] += read
            inputs[number]["records"] += records
    return {"inputs": inputs, **figures_of(record, plan, ledger)}


def _matrix(transfers: Iterable[Copies], hosts: Sequence[str]) -> dict[str, list[Counter[str]]]:
    """Sums the bytes from host to host by route. Of many hosts, neighbours share a cell."""
    step = max(1, math.ceil(len(hosts) / MATRIX_SIDE))
    names = [fold_hosts(hosts[at : at + step]) for at in range(0, len(hosts), step)]
    place = {host: index // step for index, host in enumerate(hosts)}
    rows: dict[str, list[Counter[str]]] = {name: [Counter() for _ in names] for name in names}
    for copies in transfers:
        rows[names[place[copies["from"]]]][place[copies["to"]]][copies["route"]] += copies["bytes"]
    return rows


def _bars(records: Sequence[int]) -> Iterable[tuple[int, int]]:
    """Numbers the partitions' sizes. Of too many, each bar is the largest of its neighbours."""
    step = max(1, math.ceil(len(records) / PARTITION_BARS))
    numbered = list(enumerate(records))
    starts = range(0, len(records), step)
    return [max(numbered[at : at + step], key=lambda pair: pair[1]) for at in starts]


def _headline(
    status: Status, activity: Activity, slots: int, ledger: Ledger, figures: Manifest
) -> str:
    """Says how the job ended, or what limited it. Each slice of its time is given one cause."""
    if status.state == "failed":
        return f"The job failed: {(status.error or 'no reason was kept').splitlines()[0]}."
    if status.state in ("interrupted", "stopped"):
        return f"The job was {status.state}."
    if status.state == "running":
        return "The job is still running. Each task appears here once it has ended."
    if not activity.tasks:
        return "The job finished, and its record holds no task's times."
    loads = zip(*(activity.load((kind,), BINS) for kind in KINDS), strict=True)
    begun = BINS * activity.tasks[0].start / activity.seconds
    causes = [
        "start" if index < begun else _cause(dict(zip(KINDS, load, strict=True)), slots)
        for index, load in enumerate(loads)
    ]
    cause, bins = Counter(causes).most_common(1)[0]
    share = f"{bins / BINS:.0%} of the time"
    if cause in ("map", "reduce"):
        busy = f"{cause.capitalize()} tasks kept the slots busy for {share}"
        return f"{busy}, {_processor_use(cause, activity, ledger)}."
    if cause.startswith("few"):
        moments = [(i + 0.5) * activity.seconds / BINS for i, c in enumerate(causes) if c == cause]
        spans = [span for span in activity.tasks if span.kind == cause.split()[1]]
        return f"Most slots stood idle for {share}, {_holdup(spans, moments, slots, figures)}."
    away = fold_hosts({span.host for span in activity.spans if span.kind == "down"})
    relayed = any(transfer["route"] == "relay" for transfer in figures["transfers"])
    route = "by relay through the coordinator" if relayed else "between hosts"
    return {
        "start": f"Connecting and planning took {share}; the work itself was short.",
        "down": f"Waiting for {away}, which was down, took {share}.",
        "copy": f"The shuffle limited the job: for {share} it only copied data {route}.",
        "collect": f"Fetching the result took {share}; --keep-remote leaves it on the hosts.",
        "idle": f"Checking and writing the result and leaving the hosts took {share}.",
    }[cause]


def _cause(load: dict[str, float], slots: int) -> str:
    tasks = load["map"] + load["reduce"]
    kind = "map" if load["map"] >= load["reduce"] else "reduce"
    if tasks > BUSY_SHARE * slots:
        return kind
    if tasks >= 0.5 and load["copy"] <= 2 * tasks:
        return f"few {kind}"
    return next((kind for kind in ("copy", "collect", "down") if load[kind] >= 0.5), "idle")


def _processor_use(kind: str, activity: Activity, ledger: Ledger) -> str:
    spans = {span.attempt: span for span in activity.tasks if span.kind == kind}
    winners = winners_of(ledger.tasks.values())
    timed = [won for won in winners if won.attempt in spans and "cached" not in won.report]
    seconds = sum(spans[won.attempt].seconds for won in timed)
    own = sum(won.report.get("cpu", 0) for won in timed)
    commands = sum(won.report.get("command_cpu", 0) for won in timed)
    if own + commands < WAITING_SHARE * seconds:
        return f"but mostly waited: each used only {(own + commands) / seconds:.0%} of a core"
    place = " in the job's commands" if commands > own else ""
    return f"mostly computing{place}, so more cores would help"


def _holdup(spans: list[Span], moments: list[float], slots: int, figures: Manifest) -> str:
    """Names what ran at the moments when little else did."""

    def cover(span: Span) -> int:
        return bisect_right(moments, span.end) - bisect_left(moments, span.start)

    culprit = max(spans, key=cover)
    task = f"{culprit.what}{on_hosts([culprit.host])} ({duration(culprit.seconds)})"
    if stage := culprit.stage:
        shuffle = figures["shuffles"][stage - 1]
        skew, sizes = wording.describe_skew(shuffle, HEAVY_SHARE), shuffle["partitions"]
        if skew and max(sizes) > 1.5 * mean(sizes):
            return f"waiting for {task}: {skew}"
    peers = [span for span in spans if span.stage == stage]
    tasks = len({span.what for span in peers})
    if tasks <= BUSY_SHARE * slots:
        return f"with only {counted(tasks, culprit.kind + ' task')} for {counted(slots, 'slot')}"
    by_host: Counter[str] = Counter()
    for span in peers:
        by_host[span.host] += cover(span)
    host, covered = by_host.most_common(1)[0]
    others = [span.seconds for span in peers if span.host != host]
    if cover(culprit) >= len(moments) / 2:
        return f"waiting for {task}"
    if not others or covered < by_host.total() / 2:
        return f"waiting for the last few {culprit.kind} tasks"
    ratio = median(span.seconds for span in peers if span.host == host) / max(median(others), 1e-3)
    if ratio >= SLOW_RATIO:
        return f"waiting for {host}, whose tasks took {ratio:.1f} times as long as the others'"
    return f"waiting for {host}, which had work left when the others were done"


_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("sshmr.report"),
    autoescape=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
    trim_blocks=True,
    lstrip_blocks=True,
)
_PAGES.filters |= {function.__name__: function for function in (size, duration, counted, one_line)}
_PAGES.filters.update(fold=fold_hosts, partition_bars=_bars, number="{:,}".format)
