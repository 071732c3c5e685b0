"""One coordinator's turn at a job: connect, plan, run, publish, and leave the hosts."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from sshmr.coordinator.driver import Driver
from sshmr.coordinator.explain import folded
from sshmr.coordinator.fleet import Fleet, Node, on_each
from sshmr.coordinator.loop import run_loop, to_the_end
from sshmr.coordinator.output.manifest import build_manifest, winners_of
from sshmr.coordinator.output.parts import PartStore, check_output_is_free, remove_staging
from sshmr.coordinator.output.results import joined
from sshmr.coordinator.planning import discovery
from sshmr.coordinator.planning.splits import check_unchanged
from sshmr.errors import HostUnreachable, Interrupted, JobFailed, SshmrError, UsageError
from sshmr.job.payload import Payload
from sshmr.job.plan import Plan
from sshmr.scheduler.ledger import Ledger
from sshmr.store.record import JobRecord, Request, State, Status
from sshmr.worker.runtime.protocol import Json

Consumer = Callable[[Iterator[bytes]], None]


class Watcher:
    """Sees a job as it runs, from the thread of its loop. This one shows nothing."""

    def phase(self, name: str) -> None:
        """One of "connecting", "planning", "running" and "cleaning"."""

    def tick(self, driver: Driver) -> None:
        """Ten times a second while tasks run."""


def remove_local_data(record: JobRecord) -> None:
    remove_staging(record)
    shutil.rmtree(record.folder / "input", ignore_errors=True)
    (record.folder / "stdin").unlink(missing_ok=True)


def final_state(manifest: Json) -> State:
    return "done" if manifest["complete"] else "partial"


class JobRun:
    def __init__(
        self,
        record: JobRecord,
        request: Request,
        payload: Payload,
        watcher: Watcher | None,
        may_resume: bool = True,
        earlier: Status | None = None,
    ) -> None:
        """`earlier` says how the last turn ended, where there was one."""
        self._record, self._payload, self._job = record, payload, request.job
        self._watcher = watcher or Watcher()
        self._may_resume, self._resumed = may_resume, earlier is not None
        self._fleet = Fleet(record.id, request)
        self._parts = PartStore(record, self._fleet)
        self._plan = record.plan()
        self._driver: Driver | None = None
        self._published = self._parts.recover()
        self._unclean = tuple(self._fleet.nodes)
        for name in earlier.unclean if earlier else ():
            self._fleet.nodes[name].visited = True

    def finish(self, consume: Consumer) -> Json:
        record = self._record
        try:
            record.save("status", Status("running"))
            manifest = run_loop(self._run_and_release)
            if self._job.output is None and self._driver:
                record.save("manifest", manifest)
                winners = winners_of(self._driver.scheduler.ledger.parts())
                orders = {won.report["order"] for won in winners}
                consume(joined([self._parts.path(won) for won in winners], orders))
        except BaseException as error:
            interrupted, keep = isinstance(error, KeyboardInterrupt), self._worth_resuming()
            with suppress(JobFailed):  # a record that cannot be written reads as interrupted
                if self._published:
                    self._end(final_state(self._published), None, keep=False)
                elif interrupted:
                    self._end("interrupted", None, keep)
                else:
                    self._end("failed", str(error), keep)
            if interrupted:
                raise Interrupted(record.id if keep else None, self._published) from None
            raise
        self._end(final_state(manifest), None, keep=False)
        return manifest

    def _worth_resuming(self) -> bool:
        """Once planned, a job is kept unless a resume could neither save work nor end otherwise."""
        if self._published or not self._may_resume or (self._plan is None and not self._resumed):
            return False
        failure = self._driver.failure if self._driver else None
        if self._driver is None or failure is None:
            return True
        if failure.cause == "task" and failure.problems[-1].kind != "disk-full":
            return any(task.version for task in self._driver.scheduler.ledger.tasks.values())
        return failure.cause != "mismatch"  # the journal would lead to the same sums again

    def _end(self, state: State, error: str | None, keep: bool) -> None:
        cached = self._job.incremental and self._plan is not None
        self._record.save("status", Status(state, time.time(), error, keep, self._unclean, cached))
        if not keep:
            remove_local_data(self._record)

    async def _run_and_release(self) -> Json:
        manifest = None

        async def release() -> None:
            remove = manifest is not None or not self._worth_resuming()
            self._unclean = await self._fleet.release(remove, remove_kept=not self._published)

        try:
            manifest = await self._run()
            return manifest
        finally:
            self._watcher.phase("cleaning")
            await to_the_end(release())

    async def _run(self) -> Json:
        self._watcher.phase("connecting")
        nodes = self._fleet.nodes
        wanted = [nodes[name] for name in (self._plan.slots if self._plan else nodes)]
        if self._published:
            await on_each(wanted, self._fleet.attach)  # only to remove the job's folders
            return self._published
        check_output_is_free(self._job.output)
        self._parts.open()
        _, absent = await on_each(wanted, lambda node: self._fleet.enlist(node, self._payload))
        self._watcher.phase("planning")
        plan = await self._settle_plan([node for node in wanted if node.name not in absent], absent)
        self._driver = driver = Driver(self._record, self._fleet, self._payload, plan, self._parts)
        self._watcher.phase("running")
        await driver.run(absent, self._watcher.tick)
        ledger = driver.scheduler.ledger
        locate = self._parts.remote_path if self._job.keep_remote else None
        manifest = build_manifest(self._record, plan, ledger, locate)
        if self._job.output:
            self._parts.publish(winners_of(ledger.parts()), manifest)
            self._published = manifest
            self._end(final_state(manifest), None, keep=False)  # leaving the hosts may take long
        return manifest

    async def _settle_plan(self, present: list[Node], absent: dict[str, SshmrError]) -> Plan:
        if misused := {name: e for name, e in absent.items() if isinstance(e, UsageError)}:
            raise folded(misused)
        if not (present or any(isinstance(e, HostUnreachable) for e in absent.values())):
            raise folded(absent)  # no host would be tried again
        if self._plan:
            skipped = Ledger(self._plan.work(), self._record.facts()).skipped
            files = [file for n, file in enumerate(self._plan.files) if n not in skipped]
            # Otherwise a map that needs a changed file finds it so, and all of it is skipped.
            if not self._job.allow_partial:
                await check_unchanged(self._fleet, present, files)
            return self._plan
        if absent and not (self._job.allow_partial and present):
            raise folded(absent)
        stdin = str(self._record.folder / "stdin")
        plan = await discovery.Discovery(self._fleet, present, absent).plan(stdin)
        self._record.save("plan", plan)
        self._plan = plan
        return plan
