"""What ran when, from a job's history, on a clock that skips the pause before each resume."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from sshmr.store.history import (
    AttemptEvent,
    CollectEvent,
    CopyEvent,
    HistoryEvent,
    HostEvent,
    TimedEvent,
)

STRAGGLER_RATIO = 2.5  # against the median of its stage
STRAGGLER_SHARE, STRAGGLER_SECONDS = 0.04, 5.0  # it has to be late by one of these, too
PAUSE_SHARE = 0.02  # what is left of a pause


@dataclass
class Span:
    """An event of the history, flattened for drawing. What does not apply to its kind is empty."""

    kind: str  # "map", "reduce", "merge", "copy", "collect" or "down"
    host: str
    start: float
    end: float
    outcome: str = "done"
    note: str = ""  # why it failed, why the host was down, or why a copy was relayed
    attempt: str = ""
    task: str = ""
    stage: int = 0
    source: str = ""
    route: str = ""
    bytes: int = 0
    copies: int = 0  # where one span stands for several
    straggler: bool = False

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def is_task(self) -> bool:
        return self.kind in ("map", "reduce")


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
        self.spans = sorted(
            [*map(self._span, timed), *self._outages(changes)], key=lambda span: span.start
        )
        self.tasks = [span for span in self.spans if span.is_task]
        self._mark_stragglers()

    def load(self, kinds: tuple[str, ...], bins: int) -> list[float]:
        """How many spans of these kinds were under way, on average, in each slice of the time."""
        loads, steps = [0.0] * (bins + 1), [0] * (bins + 2)
        for span in self.spans:
            if span.kind in kinds:
                start, end = (bins * min(1, t / self.seconds) for t in (span.start, span.end))
                first, last = int(start), int(end)
                steps[first] += 1
                steps[last] -= 1
                loads[first] -= start - first
                loads[last] += end - last
        level = 0
        for index in range(bins):
            level += steps[index]
            loads[index] = max(0, loads[index] + level)
        return loads[:bins]

    def _clock(self, moment: float) -> float:
        skipped = sum(max(0, min(moment, end) - start) for start, end in self._pauses)
        return max(0, moment - self._started - skipped)

    def _span(self, event: TimedEvent) -> Span:
        start = self._clock(event.start)
        span = Span("merge", event.host, start, max(start, self._clock(event.end)), event.outcome)
        match event:
            case AttemptEvent():
                span.kind = "reduce" if event.stage else "map"
                span.attempt, span.task, span.stage = event.id, event.task, event.stage
            case CopyEvent():
                span.kind, span.source, span.bytes = "copy", event.source, event.bytes
                span.route, span.note = event.route or "", event.obstacle or ""
            case CollectEvent():
                span.kind, span.task, span.bytes = "collect", event.task, event.bytes
        if event.problem:
            span.note = event.problem.message
        return span

    def _outages(self, changes: Sequence[HostEvent]) -> Iterator[Span]:
        away: dict[str, HostEvent] = {}
        for event in changes:
            if event.state != "up":
                away.setdefault(event.host, event)
            elif left := away.pop(event.host, None):
                times = self._clock(left.time), self._clock(event.time)
                yield Span("down", event.host, *times, note=left.reason)
        for host, left in away.items():
            yield Span("down", host, self._clock(left.time), self.seconds, note=left.reason)

    def _mark_stragglers(self) -> None:
        stages: dict[int, list[Span]] = defaultdict(list)
        for span in self.tasks:
            stages[span.stage].append(span)
        for spans in stages.values():
            if finished := [span.seconds for span in spans if span.outcome == "done"]:
                usual = median(finished)
                late = min(STRAGGLER_SHARE * self.seconds, STRAGGLER_SECONDS)
                limit = max(STRAGGLER_RATIO * usual, usual + late)
                for span in spans:
                    span.straggler = span.seconds > limit


def _pauses(timed: Sequence[TimedEvent]) -> list[tuple[float, float]]:
    """The times between one run's last work and the next one's first."""
    runs: dict[int, list[float]] = defaultdict(list)
    for event in timed:
        if event.epoch:
            runs[event.epoch] += event.start, event.end
    bounds = sorted((min(times), max(times)) for times in runs.values())
    margin = PAUSE_SHARE * sum(last - first for first, last in bounds)
    return [(min(first, last + margin), first) for (_, last), (first, _) in pairwise(bounds)]
