"""What ran when, from a job's history, on a clock that skips the pause before each resume."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

STRAGGLER_RATIO = 2.5  # against the median of its stage
STRAGGLER_SHARE, STRAGGLER_SECONDS = 0.04, 5.0  # it has to be late by one of these, too
PAUSE_SHARE = 0.02  # what is left of a pause

Entry = dict[str, Any]


@dataclass
class Span:
    kind: str  # "map", "reduce", "merge", "copy", "collect" or "down"
    host: str
    start: float
    end: float
    entry: Entry
    straggler: bool = False

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def outcome(self) -> str:
        return str(self.entry.get("outcome", "done"))

    @property
    def is_task(self) -> bool:
        return self.kind in ("map", "reduce")


class Activity:
    def __init__(self, history: Sequence[Entry], started: float, ended: float | None) -> None:
        timed = [entry for entry in history if "start" in entry and "end" in entry]
        moments = [entry["end"] for entry in timed] + [e["time"] for e in history if "time" in e]
        self._started = started
        self._pauses = _pauses(timed)
        self.seconds = max(0.001, self._clock(max([*moments, ended or started])))
        self.resumes = [self._clock(end) for _, end in self._pauses]
        self.spans = sorted(
            [*map(self._span, timed), *self._outages(history)], key=lambda span: span.start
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

    def _span(self, entry: Entry) -> Span:
        kind = entry["type"]
        if kind == "attempt":
            kind = "reduce" if entry["stage"] else "map"
        start = self._clock(entry["start"])
        return Span(kind, entry["host"], start, max(start, self._clock(entry["end"])), entry)

    def _outages(self, history: Sequence[Entry]) -> Iterator[Span]:
        away: dict[str, Entry] = {}
        for entry in history:
            if entry["type"] == "host" and entry["state"] != "up":
                away.setdefault(entry["host"], entry)
            elif entry["type"] == "host" and (left := away.pop(entry["host"], None)):
                times = self._clock(left["time"]), self._clock(entry["time"])
                yield Span("down", entry["host"], *times, left)
        for host, left in away.items():
            yield Span("down", host, self._clock(left["time"]), self.seconds, left)

    def _mark_stragglers(self) -> None:
        stages: dict[int, list[Span]] = defaultdict(list)
        for span in self.tasks:
            stages[span.entry["stage"]].append(span)
        for spans in stages.values():
            if finished := [span.seconds for span in spans if span.outcome == "done"]:
                usual = median(finished)
                late = min(STRAGGLER_SHARE * self.seconds, STRAGGLER_SECONDS)
                limit = max(STRAGGLER_RATIO * usual, usual + late)
                for span in spans:
                    span.straggler = span.seconds > limit


def _pauses(timed: Sequence[Entry]) -> list[tuple[float, float]]:
    """The times between one coordinator's last work and the next one's first."""
    runs: dict[str, list[float]] = defaultdict(list)
    for entry in timed:
        if "id" in entry:  # which ends in the run's number, an x and a serial number
            runs[entry["id"].rpartition("-")[2].partition("x")[0]] += entry["start"], entry["end"]
    bounds = sorted((min(times), max(times)) for times in runs.values())
    margin = PAUSE_SHARE * sum(last - first for first, last in bounds)
    return [(min(first, last + margin), first) for (_, last), (first, _) in pairwise(bounds)]
