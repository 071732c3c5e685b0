"""One sentence on what limited a job. Each slice of its time is put down to one cause."""

from bisect import bisect_left, bisect_right
from collections import Counter
from statistics import mean, median

from sshmr.coordinator.explain import on_hosts
from sshmr.coordinator.output.manifest import winners_of
from sshmr.inventory import fold_hosts
from sshmr.report.activity import Activity, Span
from sshmr.report.wording import describe_skew
from sshmr.scheduler.ledger import Ledger
from sshmr.scheduler.policy import SLOW_RATIO
from sshmr.store.manifest import Manifest
from sshmr.wording import counted, duration

BINS = 400
BUSY_SHARE = 0.5  # of the slots; below it, the job waits for a few tasks
HEAVY_SHARE = 0.25
WAITING_SHARE = 0.5  # of a task's time on a processor; below it, something else held it up
KINDS = ("map", "reduce", "copy", "collect", "down")


def verdict(activity: Activity, slots: int, ledger: Ledger, figures: Manifest) -> str:
    loads = zip(*(activity.load((kind,), BINS) for kind in KINDS), strict=True)
    first = min((span.start for span in activity.tasks), default=activity.seconds)
    begun = BINS * first / activity.seconds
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
    winners = [won for won in winners_of(ledger.tasks.values()) if won.attempt in spans]
    timed = [won for won in winners if "cached" not in won.report]
    seconds = sum(spans[won.attempt].seconds for won in timed)
    own = sum(won.report.get("cpu", 0) for won in timed)
    commands = sum(won.report.get("command_cpu", 0) for won in timed)
    if own + commands < WAITING_SHARE * seconds:
        used = (own + commands) / seconds
        return f"but mostly waited: each used only {used:.0%} of a core"
    if commands > own:
        return "mostly computing in the job's commands, so more cores would help"
    return "mostly computing, so more cores would help"


def _holdup(spans: list[Span], moments: list[float], slots: int, figures: Manifest) -> str:
    """Names what ran at the moments when little else did."""

    def cover(span: Span) -> int:
        return bisect_right(moments, span.end) - bisect_left(moments, span.start)

    culprit = max(spans, key=cover)
    task = f"{culprit.what}{on_hosts([culprit.host])} ({duration(culprit.seconds)})"
    if stage := culprit.stage:
        shuffle = figures["shuffles"][stage - 1]
        skew, sizes = describe_skew(shuffle, HEAVY_SHARE), shuffle["partitions"]
        if skew and max(sizes) > 1.5 * mean(sizes):
            return f"waiting for {task}: {skew}"
    peers = [span for span in spans if span.stage == stage]
    tasks = len({span.what for span in peers})
    if tasks <= BUSY_SHARE * slots:
        return f"with only {counted(tasks, culprit.kind + ' task')} for {counted(slots, 'slot')}"
    if cover(culprit) >= len(moments) / 2:
        return f"waiting for {task}"
    by_host: Counter[str] = Counter()
    for span in peers:
        by_host[span.host] += cover(span)
    host, covered = by_host.most_common(1)[0]
    others = [span.seconds for span in peers if span.host != host]
    if not others or covered < by_host.total() / 2:
        return f"waiting for the last few {culprit.kind} tasks"
    ratio = median(span.seconds for span in peers if span.host == host) / max(median(others), 1e-3)
    if ratio >= SLOW_RATIO:
        return f"waiting for {host}, whose tasks took {ratio:.1f} times as long as the others'"
    return f"waiting for {host}, which had work left when the others were done"
