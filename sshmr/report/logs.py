"""What tasks wrote to stderr and why they failed, from a job's history."""

from collections.abc import Iterable
from dataclasses import dataclass

from sshmr.coordinator.explain import can_rerun, on_hosts, rerun_command
from sshmr.report.wording import describe_event
from sshmr.store.history import (
    AttemptEvent,
    HistoryEvent,
    HostEvent,
    MergeEvent,
)
from sshmr.store.record import JobRecord


@dataclass
class Log:
    """One attempt or copy, or several of the same task that ended alike."""

    what: str
    host: str
    message: str  # empty unless it failed
    details: dict[str, str]
    stderr: str
    rerun: str
    times: int = 0

    @property
    def rows(self) -> list[tuple[str, str]]:
        return [(k, text) for k, text in [*self.details.items(), ("rerun", self.rerun)] if text]

    @property
    def title(self) -> str:
        times = f" {self.times} times" if self.times > 1 else ""
        outcome = f", failed{times}" if self.message else ""
        return self.what + on_hosts([self.host]) + outcome


def gather_logs(record: JobRecord, history: Iterable[HistoryEvent]) -> list[Log]:
    """Returns the logs of these events: failed ones first, and then by host and task."""
    plan = record.plan()
    repeatable = (
        bool(record.request.cluster.hosts) and plan is not None and can_rerun(plan, record.id)
    )
    logs: dict[str, Log] = {}
    for event in history:
        if isinstance(event, HostEvent | MergeEvent) or not (event.problem or event.log):
            continue
        is_failed_task = isinstance(event, AttemptEvent) and event.problem
        what = describe_event(event)
        rerun = rerun_command(record.id, what) if repeatable and is_failed_task else ""
        details = dict(event.problem.details if event.problem else {})
        details.pop("stderr", None)  # the log has all of it
        message = event.problem.message if event.problem else ""
        log = Log(what, event.host, message, details, event.log, rerun)
        logs.setdefault(repr(log), log).times += 1
    return sorted(logs.values(), key=lambda log: (not log.message, log.host, log.what))
