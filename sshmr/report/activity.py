"""What ran when, from a job's history, on a clock that skips the pause before each resume."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from sshmr.report.wording import describe_event
from sshmr.store.history import AttemptEvent, HistoryEvent, HostEvent, TimedEvent

STRAGGLER_RATIO = 2.5  # against the median of its stage
STRAGGLER_SHARE, STRAGGLER_SECONDS = 0.04, 5.0  # it has to be late by one of these, too
PAUSE_SHARE = 0.02  # what is left of a pause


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
        self.spans = [*map(self._span, timed), *self._outages(changes)]
        self.spans.sort(key=lambda span: span.start)
        self.tasks = [span for span in self.spans if span.is_task]
        for stage in {span.stage for span in self.tasks}:
            self._mark_stragglers([span for span in self.tasks if span.stage == stage])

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
        def outage(left: HostEvent, end: float) -> Span:
            what = f"down ({left.reason or 'unreachable'})"
            return Span("down", what, left.host, self._clock(left.time), end)

        away: dict[str, HostEvent] = {}
        for event in changes:
            if event.state != "up":
                away.setdefault(event.host, event)
            elif left := away.pop(event.host, None):
                yield outage(left, self._clock(event.time))
        yield from (outage(left, self.seconds) for left in away.values())

    def _mark_stragglers(self, spans: list[Span]) -> None:
        if finished := [span.seconds for span in spans if span.outcome == "done"]:
            usual, late = median(finished), min(STRAGGLER_SHARE * self.seconds, STRAGGLER_SECONDS)
            for span in spans:
                span.straggler = span.seconds > max(STRAGGLER_RATIO * usual, usual + late)


def _pauses(timed: Sequence[TimedEvent]) -> list[tuple[float, float]]:
    """Returns the times between one run's last work and the next one's first."""
    runs: dict[int, list[float]] = defaultdict(list)
    for event in timed:
        if event.epoch:
            runs[event.epoch] += event.start, event.end
    bounds = sorted((min(times), max(times)) for times in runs.values())
    margin = PAUSE_SHARE * sum(last - first for first, last in bounds)
    return [(min(first, last + margin), first) for (_, last), (first, _) in pairwise(bounds)]
