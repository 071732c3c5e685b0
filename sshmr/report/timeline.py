"""What ran when, from a job's history, and the geometry of the timeline that shows it.

The clock skips the pause before each resume. Across the page everything is a percentage, so that
it can zoom.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from sshmr.report.wording import describe_event
from sshmr.store.history import AttemptEvent, HistoryEvent, HostEvent, TimedEvent
from sshmr.wording import clock, counted, duration, size

TASKS = ("map", "reduce")
STRAGGLER_RATIO = 2.5  # against the median of its stage
STRAGGLER_SHARE, STRAGGLER_SECONDS = 0.04, 5.0  # it has to be late by one of these, too
PAUSE_SHARE = 0.02  # what is left of a pause
ZOOMS = (1, 4, 16)
BINS = 500
WANTED_HEIGHT = 620
LANE_HEIGHTS = range(2, 25)
COPY_LANES = 3
SEPARATE_COPIES = 4000  # more are drawn as bands, since copies grow with the square of the hosts
MIN_BAR = 0.06


@dataclass
class Span:
    """An event of the history, flattened for drawing. What does not apply to its kind is empty."""

    kind: str  # "map", "reduce", "merge", "copy", "collect" or "down"
    what: str  # for a task, its id
    host: str
    start: float
    end: float
    outcome: str = "done"
    problem: str = ""
    attempt: str = ""
    stage: int = 0
    bytes: int = 0
    copies: int = 0  # where one span stands for several
    straggler: bool = False

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Activity:
    def __init__(
        self, history: Sequence[HistoryEvent], started: float, ended: float | None
    ) -> None:
        timed = [event for event in history if not isinstance(event, HostEvent)]
        changes = [event for event in history if isinstance(event, HostEvent)]
        moments = [event.end for event in timed] + [event.time for event in changes]
        self._started = started
        self._pauses = _pauses(timed)
        self.seconds = max(0.001, self._clock(max([*moments, ended or started])))
        self.resumes = [self._clock(end) for _, end in self._pauses]
        self.spans = [*map(self._span, timed), *self._outages(changes)]
        self.spans.sort(key=lambda span: span.start)
        self.tasks = [span for span in self.spans if span.kind in TASKS]
        late = min(STRAGGLER_SHARE * self.seconds, STRAGGLER_SECONDS)
        for stage in {span.stage for span in self.tasks}:
            peers = [span for span in self.tasks if span.stage == stage]
            if finished := [span.seconds for span in peers if span.outcome == "done"]:
                usual = median(finished)
                for span in peers:
                    span.straggler = span.seconds > max(STRAGGLER_RATIO * usual, usual + late)

    def load(self, kinds: tuple[str, ...], bins: int) -> list[float]:
        """Counts the spans of these kinds under way, on average, in each slice of the time."""
        loads = [0.0] * bins
        for span in self.spans:
            if span.kind in kinds:
                start, end = (bins * t / self.seconds for t in (span.start, span.end))
                for index in range(int(start), min(bins, int(end) + 1)):
                    loads[index] += min(end, index + 1) - max(start, index)
        return loads

    def _clock(self, moment: float) -> float:
        skipped = sum(max(0, min(moment, end) - start) for start, end in self._pauses)
        return max(0, moment - self._started - skipped)

    def _span(self, event: TimedEvent) -> Span:
        start, end = self._clock(event.start), self._clock(max(event.start, event.end))
        kind = str(event.__struct_config__.tag)
        problem = event.problem.message if event.problem else ""
        span = Span(kind, describe_event(event), event.host, start, end, event.outcome, problem)
        span.bytes = getattr(event, "bytes", 0)
        if isinstance(event, AttemptEvent):
            span.kind = "reduce" if event.stage else "map"
            span.attempt, span.stage = event.id, event.stage
        return span

    def _outages(self, changes: Sequence[HostEvent]) -> Iterator[Span]:
        away: dict[str, Span] = {}
        for event in changes:
            if event.state != "up":
                what, start = f"down ({event.reason or 'unreachable'})", self._clock(event.time)
                away.setdefault(event.host, Span("down", what, event.host, start, self.seconds))
            elif outage := away.pop(event.host, None):
                yield replace(outage, end=self._clock(event.time))
        yield from away.values()


def _pauses(timed: Sequence[TimedEvent]) -> list[tuple[float, float]]:
    """Returns the times between one run's last work and the next one's first."""
    runs: dict[int, list[float]] = defaultdict(list)
    for event in timed:
        if event.epoch:
            runs[event.epoch] += event.start, event.end
    bounds = sorted((min(times), max(times)) for times in runs.values())
    margin = PAUSE_SHARE * sum(last - first for first, last in bounds)
    return [(min(first, last + margin), first) for (_, last), (first, _) in pairwise(bounds)]


class Bar(NamedTuple):
    style: str
    x: float
    width: float
    y: float
    height: float
    title: str


class HostRow(NamedTuple):
    name: str
    slots: int
    height: float
    bars: list[Bar]


class Timeline:
    def __init__(self, activity: Activity, slots: Mapping[str, int]) -> None:
        self._activity = activity
        by_host: dict[str, list[Span]] = defaultdict(list)
        for span in activity.spans:
            by_host[span.host].append(span)
        self._banded = sum(span.kind == "copy" for span in activity.spans) > SEPARATE_COPIES
        lanes = {host: _lanes([s for s in by_host[host] if s.kind in TASKS]) for host in slots}
        wanted = WANTED_HEIGHT // max(1, sum(len(found) + 1 for found in lanes.values()))
        self._lane = max(LANE_HEIGHTS[0], min(LANE_HEIGHTS[-1], wanted))
        self.dense = self._lane < 6
        self.rows = [self._row(host, slots[host], lanes[host], by_host[host]) for host in slots]
        self.resumes = list(map(self._across, activity.resumes))
        self.ticks = {zoom: list(self._ticks(zoom)) for zoom in ZOOMS}
        self.styles = {word for row in self.rows for bar in row.bars for word in bar.style.split()}
        self.slots = sum(slots.values())
        maps, tasks = activity.load(("map",), BINS), activity.load(TASKS, BINS)
        copies = activity.load(("copy", "collect"), BINS)
        ceiling = max(self.slots, *tasks, 1)
        self.areas = {"reduce": _area(tasks, ceiling), "map": _area(maps, ceiling)}
        self.copy_area = _area(copies, max(*copies, 1))
        self.bins = BINS

    def _across(self, seconds: float) -> float:
        return round(100 * seconds / self._activity.seconds, 3)

    def _ticks(self, zoom: int) -> Iterator[tuple[float, str]]:
        total = self._activity.seconds
        steps = [m * 10.0**e for e in range(-4, 1) for m in (1, 2, 5)]
        steps += [10, 15, 30, 60, 120, 300, 600, 900, 1800, *(3600 * 2**e for e in range(12))]
        step = next(step for step in steps if total / step <= 9 * zoom)
        for index in range(math.ceil(total * (1 - 0.045 / zoom) / step)):
            at = index * step
            yield self._across(at), clock(at) if total > 90 and step >= 1 else f"{at:g} s"

    def _row(self, host: str, slots: int, lanes: list[list[Span]], spans: list[Span]) -> HostRow:
        gap = 0 if self._lane < 4 else 1 if self.dense else 2
        bars = [
            self._bar(span, 3 + number * self._lane, self._lane - gap)
            for number, lane in enumerate(lanes)
            for span in lane
        ]
        top = 3 + max(1, len(lanes)) * self._lane
        others = [span for span in spans if span.kind in ("copy", "collect", "merge")]
        thin = max(2, self._lane // 4)
        side_lanes = _lanes(_bands(others) if self._banded else others)
        most = 1 if self.dense else COPY_LANES
        for number, lane in enumerate(side_lanes):
            bars += (self._bar(span, top + number % most * (thin + 1), thin) for span in lane)
        height = top + min(most, len(side_lanes)) * (thin + 1) + 2
        outages = [self._bar(span, 0, height) for span in spans if span.kind == "down"]
        return HostRow(host, slots, height, outages + bars)

    def _bar(self, span: Span, y: float, height: float) -> Bar:
        outcome = span.outcome if span.outcome != "done" else "straggler" * span.straggler
        width = max(MIN_BAR, self._across(span.seconds))
        x = round(min(self._across(span.start), 100 - width), 3)
        what = counted(span.copies, "transfer") if span.copies else span.what
        ending = "" if span.outcome == "done" else span.problem or span.outcome
        words = [duration(span.seconds), size(span.bytes) if span.bytes else "", ending]
        title = f"{what}: {', '.join(filter(None, words))}"
        return Bar(f"{span.kind} {outcome}".strip(), x, width, y, height, title)


def _lanes(spans: Sequence[Span]) -> list[list[Span]]:
    """Puts each span in the first lane that is free, since slots have no names."""
    lanes: list[list[Span]] = []
    for span in spans:
        if not (lane := next((one for one in lanes if one[-1].end <= span.start), [])):
            lanes.append(lane)
        lane.append(span)
    return lanes


def _bands(spans: Sequence[Span]) -> list[Span]:
    """Joins the copies that went well wherever they touch. All else stays as it is."""
    joined: list[Span] = []
    band: Span | None = None
    reach = max((span.end for span in spans), default=0) / BINS
    for span in spans:
        if span.kind != "copy" or span.outcome != "done":
            joined.append(span)
            continue
        if band is None or span.start > band.end + reach:
            joined.append(band := Span("copy", span.what, span.host, span.start, 0))
        band.end = max(band.end, span.end)
        band.copies += 1
        band.bytes += span.bytes
    return joined


def _area(loads: Sequence[float], ceiling: float) -> str:
    """Returns an SVG path in a box as wide as the bins and 100 high."""
    steps = "".join(f"V{100 - 100 * load / ceiling:.1f}h1" for load in loads)
    return f"M0 100{steps}V100Z"
