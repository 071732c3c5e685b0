"""Runs a job while the user watches: a live display in a terminal, and plain lines elsewhere."""

import os
import sys
import termios
import threading
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sshmr.cli.progress import display
from sshmr.cli.summary import conclude
from sshmr.cli.terminal import say, write_results
from sshmr.coordinator.client import Client
from sshmr.coordinator.driver import Watcher
from sshmr.coordinator.lifecycle import Factory, run_job
from sshmr.coordinator.planned import PlannedJob
from sshmr.coordinator.planning.steps import StepsJob
from sshmr.coordinator.program import Program
from sshmr.errors import Interrupted
from sshmr.inventory import Cluster
from sshmr.job.options import Job
from sshmr.report.wording import describe_event
from sshmr.scheduler import Scheduler
from sshmr.store.history import AttemptEvent, CollectEvent, CopyEvent, HistoryEvent, HostEvent
from sshmr.store.manifest import Manifest
from sshmr.store.record import JobRecord
from sshmr.wording import clock, size

if TYPE_CHECKING:
    from sshmr.cli.progress.panel import Panel

FRAME_SECONDS = 0.25
PANEL_AFTER_SECONDS = 0.75
LINGER_SECONDS = 1.0  # the figures stay, so that a quick tidying up causes no flicker
WAIT_NOTICE_SECONDS = 3.0
FIRST_LINE_SECONDS, LONGEST_SILENCE_SECONDS = 5.0, 60.0
WAITS = {
    "connecting": "connecting to the hosts",
    "installing": "connecting to the hosts, and sending the packages that they lack",
    "planning": "looking at the input",
    "running": "starting the tasks",
    "cleaning": "leaving the hosts; Ctrl-C stops waiting for them",
}


def watch(
    where: Client | Cluster,
    job: Job | None,
    make_program: Factory[Manifest],
    quiet: bool = False,
    verbose: bool = False,
    record: JobRecord | None = None,
) -> int:
    """As `run_job`, with the job's progress and summary. Returns the exit status."""
    record = record or JobRecord.create()
    progress = Watcher() if quiet else Progress(record, verbose)
    try:
        manifest = run_job(where, job, make_program, record, progress)
    except Interrupted as interruption:
        if not interruption.manifest:
            raise
        manifest = interruption.manifest
    finally:
        progress.released()
    return conclude(record, manifest, quiet)


def start_job(job: Job, cluster: Cluster, quiet: bool = False, verbose: bool = False) -> int:
    return watch(cluster, job, lambda fleet: StepsJob(fleet, write_results), quiet, verbose)


class Progress(Watcher):
    """Writes from a thread of its own, so that a stopped terminal cannot hold up the job."""

    def __init__(self, record: JobRecord, verbose: bool) -> None:
        self._record, self._verbose = record, verbose
        self._began = time.monotonic()
        self._phase: tuple[str, float] | None = None  # and when it began
        self._snapshot: display.Snapshot | None = None
        self._events: deque[HistoryEvent] = deque()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._report, name="sshmr-progress", daemon=True)
        # The rest is that thread's alone.
        self._panel: Panel | None = None
        self._rates = display.Rates()
        self._absent: set[str] = set()
        self._failures = 0
        self._announced = ""
        self._line_due = FIRST_LINE_SECONDS
        self._thread.start()

    def phase(self, name: str) -> None:
        self._phase = name, time.monotonic()

    def tick(self, program: Program[Any], scheduler: Scheduler) -> None:
        is_due = not self._snapshot or scheduler.now - self._snapshot.now >= FRAME_SECONDS
        if is_due and isinstance(program, PlannedJob):
            self._snapshot = display.snapshot_of(program, scheduler)

    def event(self, event: HistoryEvent) -> None:
        self._events.append(event)

    def released(self) -> None:
        """Stops drawing, since the result may go to the same terminal."""
        self._stopped.set()
        self._thread.join()

    def _report(self) -> None:
        with suppress(OSError):  # the job goes on without its terminal
            try:
                while not self._stopped.wait(FRAME_SECONDS):
                    self._tell_events()
                    if self._phase:
                        self._frame(*self._phase)
                self._tell_events()
            finally:
                self._close_panel()

    def _frame(self, phase: str, since: float) -> None:
        now = time.monotonic()
        seconds = now - self._began
        snapshot = self._snapshot if phase == "running" or now - since < LINGER_SECONDS else None
        rows = self._rates.rows(snapshot) if snapshot else []
        # While hosts connect, the terminal is left to password prompts.
        is_connecting = phase in ("connecting", "installing")
        if not is_connecting and seconds > PANEL_AFTER_SECONDS and _may_draw():
            from sshmr.cli.progress.panel import Panel

            title = f"job {self._record.id}  {clock(seconds)}  {'' if snapshot else WAITS[phase]}"
            self._panel = self._panel or Panel()
            self._panel.show(title.rstrip(), snapshot, rows, self._failures)
            return
        self._close_panel()
        if _is_prompting():
            return
        if snapshot and seconds >= self._line_due:
            say(display.plain_line(seconds, snapshot, rows, self._failures))
            self._line_due = seconds + min(seconds, LONGEST_SILENCE_SECONDS)
        elif not snapshot and self._announced != phase and now - since > WAIT_NOTICE_SECONDS:
            self._announced = phase
            say(f"{clock(seconds)} {WAITS[phase]}")

    def _close_panel(self) -> None:
        if self._panel:
            self._panel.close()
            self._panel = None

    def _tell_events(self) -> None:
        while self._events:
            event = self._events.popleft()
            self._failures += isinstance(event, AttemptEvent) and event.outcome == "failed"
            if line := self._describe(event):
                tell = self._panel.say if self._panel else say
                tell(f"{clock(time.monotonic() - self._began)} {line}")

    def _describe(self, event: HistoryEvent) -> str | None:
        """Words an event. Hosts that go and come back are news at any verbosity."""
        if not isinstance(event, HostEvent):
            if not self._verbose:
                return None
            words = [f"{event.outcome} after {event.end - event.start:.1f} s"]
            words += [size(event.bytes)] if isinstance(event, CopyEvent | CollectEvent) else []
            words += [event.problem.message] if event.problem else []
            return f"{describe_event(event)} on {event.host}: {', '.join(words)}"
        host = event.host
        if event.state == "up" and host not in self._absent:
            return f"{host} is ready" if self._verbose else None
        if event.state == "up":
            self._absent.remove(host)
            return f"{host} is back"
        self._absent.add(host)
        if event.state == "lost":
            return f"gave up waiting for {host}"
        return f"{host} is down: {event.reason or 'the connection was lost'}"


def _may_draw() -> bool:
    """Tells whether stderr is a terminal that can move its cursor, and is not another's."""
    if os.environ.get("TERM", "dumb") in ("dumb", "unknown", "") or os.environ.get("CI"):
        return False
    with suppress(OSError):
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp() and not _is_prompting()
    return False


def _is_prompting() -> bool:
    """Tells whether the echo is off, as at a password prompt or in a pager."""
    with suppress(termios.error):
        return not termios.tcgetattr(sys.stderr)[3] & termios.ECHO
    return False
