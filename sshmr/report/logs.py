"""What tasks wrote to stderr and why they failed, from a job's history."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sshmr.coordinator.explain import can_rerun, on_hosts, rerun_command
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
        outcome = ", failed" + f" {self.times} times" * (self.times > 1) if self.message else ""
        return self.what + on_hosts([self.host]) + outcome


def gather_logs(record: JobRecord, history: Iterable[dict[str, Any]]) -> list[Log]:
    """Failed ones first, and then by host and task."""
    plan = record.plan()
    repeatable = (
        bool(record.request.cluster.hosts) and plan is not None and can_rerun(plan, record.id)
    )
    logs: dict[str, Log] = {}
    for entry in history:
        problem = entry.get("problem") or {}
        if not (problem or entry.get("log")):
            continue
        kind, task = entry["type"], entry.get("task", "")
        what = {"attempt": task, "copy": f"a copy from {entry.get('source')}"}
        details = dict(problem.get("details", {}))
        details.pop("stderr", None)  # the log has all of it
        rerun = rerun_command(record.id, task) if repeatable and kind == "attempt" else ""
        log = Log(
            what.get(kind, f"fetching the part of {task}"),
            entry["host"],
            problem.get("message", ""),
            details,
            entry.get("log", ""),
            rerun if problem else "",
        )
        logs.setdefault(repr(log), log).times += 1
    return sorted(logs.values(), key=lambda log: (not log.message, log.host, log.what))
