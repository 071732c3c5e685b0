"""What happened in a job, for progress, `sshmr logs` and the report. No answer depends on it."""

from typing import Literal

import msgspec

from sshmr.scheduler.messages import Problem

RouteKind = Literal["local", "direct", "relay"]


class HostEvent(msgspec.Struct, tag="host"):
    host: str
    state: Literal["up", "down", "lost"]
    time: float
    reason: str = ""


class Timed(msgspec.Struct, kw_only=True):
    """Something that took time on a host. It is filled in as it goes, and stored at its end."""

    id: str = ""
    host: str
    epoch: int = 0  # counts the job's runs from 1: the first, and each resume
    start: float = 0
    end: float = 0
    outcome: Literal["done", "failed", "cancelled"] = "done"
    problem: Problem | None = None
    log: str = ""


class AttemptEvent(Timed, tag="attempt", kw_only=True):
    task: str
    stage: int


class CopyEvent(Timed, tag="copy", kw_only=True):
    """`host` is the receiver."""

    source: str
    route: RouteKind | None = None
    bytes: int = 0
    compressed: bool = False
    obstacle: str | None = None  # why scp was wanted, and could not be used


class CollectEvent(Timed, tag="collect", kw_only=True):
    task: str
    bytes: int = 0


class MergeEvent(Timed, tag="merge", kw_only=True):
    """A merge of pieces before their reduce. Only the histories of earlier releases have these."""


TimedEvent = AttemptEvent | CopyEvent | CollectEvent | MergeEvent
HistoryEvent = HostEvent | TimedEvent


def event_from(stored: dict[str, object]) -> HistoryEvent:
    event: HistoryEvent = msgspec.convert(stored, HistoryEvent)
    if isinstance(event, Timed) and event.id and "epoch" not in stored:
        # Format 1 has it only inside the id, as the 2 in m00001-2x7.
        epoch = event.id.rpartition("-")[2].partition("x")[0]
        event.epoch = int(epoch) if epoch.isdecimal() else 0
    return event


class Notes(msgspec.Struct):
    source_logs: list[tuple[str, str]] = []  # hosts, with the stderr of a --source command
    worth_splitting: str | None = None  # a file that is kept whole while cores are idle
