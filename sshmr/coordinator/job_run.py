"""One run of a job, the first or a resume: connect, plan, run, publish, and leave the hosts."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

from sshmr.coordinator import explain
from sshmr.coordinator.client import Client
from sshmr.coordinator.driver import Driver
from sshmr.coordinator.explain import absent_hosts, folded
from sshmr.coordinator.fleet import Fleet, Node, on_each
from sshmr.coordinator.output.collect import remote_path
from sshmr.coordinator.output.manifest import build_manifest, final_state, winners_of
from sshmr.coordinator.output.parts import (
    PartStore,
    check_output_is_free,
    remove_local_data,
    remove_staging,
)
from sshmr.coordinator.output.results import joined
from sshmr.coordinator.planning.discovery import Discovery, Planner
from sshmr.coordinator.planning.splits import check_unchanged
from sshmr.coordinator.watcher import StopJob, Watcher
from sshmr.errors import HostUnreachable, Interrupted, JobFailed, SshmrError, UsageError
from sshmr.job.payload import Payload
from sshmr.job.plan import Plan
from sshmr.scheduler.ledger import Ledger
from sshmr.store.history import AttemptEvent
from sshmr.store.record import JobRecord, JobState, Status
from sshmr.worker.runtime.protocol import Json

Consumer = Callable[[Iterator[bytes]], None]
PlannerFactory = Callable[[Fleet, JobRecord], Planner]

CHEAP_SECONDS = 5  # work that is quicker to redo than to come back and clean up after


class JobRun:
    def __init__(
        self,
        client: Client,
        record: JobRecord,
        payload: Payload,
        watcher: Watcher | None = None,
        planner: PlannerFactory = Discovery,
        earlier: Status | None = None,
    ) -> None:
        """`earlier` says how the last run ended, where there was one."""
        self._record, self._payload, self._job = record, payload, record.request.job
        self._watcher = watcher or Watcher()
        self._resumed = earlier is not None
        self._fleet = Fleet(client, record.id, record.request)
        self._planner = planner(self._fleet, record)
        self._parts = PartStore(record)
        self._plan = record.plan()
        self._driver: Driver | None = None
        self._published = self._parts.recover()
        self._stopped = False
        for name in earlier.unclean if earlier else ():
            self._fleet.nodes[name].visited = True

    def finish(self, consume: Consumer) -> Json:
        """Returns the manifest. Without -o, `consume` gets the result."""
        try:
            if self._resumed:
                self._record.save("status", Status("running"))
            manifest = self._run_on_hosts()
            if self._job.output is None and self._driver:
                self._record.save("manifest", manifest)
                winners = winners_of(self._driver.scheduler.ledger.parts())
                orders = {won.report.get("order") for won in winners}
                parts = joined([self._parts.path(won) for won in winners], orders)
                heading = self._plan.heading.encode() if self._plan else b""
                consume(chain([heading], parts) if heading else parts)
        except BaseException as error:
            raise self._end_early(error) from None
        self._end(final_state(manifest), None, resumable=False)
        return manifest

    def _run_on_hosts(self) -> Json:
        async def work() -> Json:
            try:
                return await self._run()
            except BaseException as error:
                self._stopped = isinstance(error, StopJob)
                self._fleet.keeps_folders = self._is_resumable() and not self._is_cheap()
                raise
            finally:
                self._fleet.keeps_parts = bool(self._published)
                self._watcher.phase("cleaning")

        return self._fleet.run(work)

    async def _run(self) -> Json:
        self._watcher.phase("installing" if self._job.packages else "connecting")
        fleet = self._fleet
        wanted = [fleet.nodes[name] for name in (self._plan.slots if self._plan else fleet.nodes)]
        if self._published:
            await on_each(wanted, fleet.attach)  # only to remove the job's folders
            return self._published
        check_output_is_free(self._job.output)
        self._parts.open()
        listing = [] if self._plan else [self._planner.list_host]
        _, absent = await on_each(wanted, lambda node: fleet.enlist(node, self._payload, *listing))
        self._watcher.phase("planning")
        plan = await self._settle_plan([node for node in wanted if node.name not in absent], absent)
        self._driver = driver = Driver(self._record, fleet, self._payload, plan, self._watcher)
        self._watcher.phase("running")
        await driver.run(absent)
        ledger = driver.scheduler.ledger
        locate = (lambda won: remote_path(fleet, won)) if self._job.keep_remote else None
        manifest = build_manifest(self._record, plan, ledger, locate)
        if fleet.packages:
            manifest["packages"] = fleet.packages.receipt()
        if self._job.output:
            self._parts.publish(winners_of(ledger.parts()), manifest)
            self._published = manifest
            # Already now, since leaving the hosts may take long.
            self._end(final_state(manifest), None, resumable=False)
        return manifest

    async def _settle_plan(self, present: list[Node], absent: dict[str, SshmrError]) -> Plan:
        if misused := {name: e for name, e in absent.items() if isinstance(e, UsageError)}:
            raise folded(misused)
        if not (present or any(isinstance(e, HostUnreachable) for e in absent.values())):
            raise absent_hosts(absent, self._job.allow_partial)  # no host would be tried again
        if self._plan:
            skipped = Ledger(self._plan.work(), self._record.facts()).skipped
            files = [file for n, file in enumerate(self._plan.files) if n not in skipped]
            # Otherwise a map that needs a changed file finds it so, and all of it is skipped.
            if not self._job.allow_partial:
                await check_unchanged(self._fleet, present, files)
            return self._plan
        # Scattered data can be sent again, so a host that is away takes nothing with it.
        if absent and not (present and (self._job.allow_partial or self._fleet.scattered)):
            raise absent_hosts(absent, self._job.allow_partial)
        plan = await self._planner.plan(present, absent)
        self._record.save("plan", plan)
        self._plan = plan
        return plan

    # How it ends

    def _is_resumable(self) -> bool:
        """Once planned, a job is kept unless a resume could neither save work nor end otherwise."""
        if self._published or self._stopped or not self._job.resumable:
            return False
        if (self._plan is None and not self._resumed) or not self._record.folder.exists():
            return False
        if self._driver is None or (abort := self._driver.abort) is None:
            return True
        if abort.cause == "task" and (kind := abort.problems[-1].kind) != "disk-full":
            tasks = self._driver.scheduler.ledger.tasks.values()
            return kind != "refused" and any(task.version for task in tasks)
        return abort.cause != "mismatch"  # the journal would lead to the same sums again

    def _is_cheap(self) -> bool:
        """Whether a task of a one-liner failed so early that the hosts had better keep nothing."""
        abort = self._driver.abort if self._driver else None
        if self._job.script or not abort or abort.cause != "task":
            return False
        attempts = (event for event in self._record.history() if isinstance(event, AttemptEvent))
        seconds = sum(event.end - event.start for event in attempts if event.outcome == "done")
        assert self._plan
        return seconds < CHEAP_SECONDS * min(4, sum(self._plan.slots.values()))

    def _end(self, state: JobState, error: str | None, resumable: bool) -> None:
        cached = self._job.incremental and self._plan is not None
        cached |= bool(self._fleet.packages and self._fleet.packages.use_cache)
        status = Status(state, time.time(), error, resumable, self._fleet.unclean, cached)
        self._record.save("status", status)
        if not resumable:
            remove_local_data(self._record)
        elif self._is_cheap():
            remove_staging(self._record)

    def _end_early(self, error: BaseException) -> BaseException:
        """Records how the job ended, and returns what the caller is to get."""
        interrupted, resumable = isinstance(error, KeyboardInterrupt), self._is_resumable()
        if not self._record.folder.exists() and not interrupted:
            remove_staging(self._record)
            return explain.record_deleted(self._record.folder, self._fleet)
        if isinstance(error, JobFailed):
            self._advise(error, resumable)
        with suppress(JobFailed):  # a record that cannot be written reads as interrupted
            if self._published:
                self._end(final_state(self._published), None, resumable=False)
            elif interrupted or self._stopped:
                self._end("stopped" if self._stopped else "interrupted", None, resumable)
            else:
                self._end("failed", str(error), resumable)
        if interrupted:
            return Interrupted(self._record.id if resumable else None, self._published)
        return error

    def _advise(self, error: JobFailed, resumable: bool) -> None:
        job_id, kept = self._record.id, resumable and not self._is_cheap()
        if error.task and self._plan and not self._job.in_memory:
            assert self._driver
            is_map = self._driver.scheduler.ledger.tasks[error.task].spec is not None
            if explain.can_rerun(self._plan, job_id) and (is_map or kept):
                error.details["rerun"] = explain.rerun_command(job_id, error.task)
            error.advise(f"sshmr logs {job_id}")
        if kept:
            when = f", {error.resume_when}" if error.resume_when else " tries what is unfinished"
            error.advise(
                f"sshmr resume {job_id}{when}",
                f"sshmr clean {job_id} removes the work kept for that",
            )
