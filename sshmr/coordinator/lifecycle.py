"""A job from its record to its result: connect, plan, run, publish, and leave the hosts clean."""

from __future__ import annotations

import asyncio
import shutil
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from sshmr import journal
from sshmr.coordinator import survey
from sshmr.coordinator.driver import Driver
from sshmr.coordinator.explain import folded
from sshmr.coordinator.fleet import Fleet, Node, on_each
from sshmr.coordinator.manifest import Json, build_manifest, winners_of
from sshmr.coordinator.parts import PartStore, check_output_is_free, staging_folder
from sshmr.coordinator.results import joined
from sshmr.errors import HostError, Interrupted, SshmrError, UsageError
from sshmr.inventory import Cluster
from sshmr.job import Job
from sshmr.journal import Record, Request, Status
from sshmr.payload import Payload
from sshmr.plan import Omission, Plan
from sshmr.scheduler.ledger import Ledger

T = TypeVar("T")
Consumer = Callable[[Iterator[bytes]], None]


class Watcher:
    """Sees a job as it runs, from the thread of its loop. This one shows nothing."""

    def phase(self, name: str) -> None:
        """One of "connecting", "planning", "running" and "cleaning"."""

    def tick(self, driver: Driver) -> None:
        """Ten times a second while tasks run."""


def run_loop(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """In a thread, since a notebook has a loop of its own. The first Ctrl-C lets it tidy up."""
    outcome: Future[T] = Future()
    cancel: Future[Callable[[], object]] = Future()

    async def main() -> T:
        task, loop = asyncio.ensure_future(work()), asyncio.get_running_loop()
        cancel.set_result(lambda: loop.call_soon_threadsafe(task.cancel))
        return await task

    def run() -> None:
        try:
            outcome.set_result(asyncio.run(main()))
        except asyncio.CancelledError:
            outcome.set_exception(Interrupted())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="sshmr-loop", daemon=True)
    thread.start()
    try:
        outcome.exception()
    except KeyboardInterrupt:
        with suppress(RuntimeError):  # the loop has just closed
            cancel.result()()
        outcome.exception()
    thread.join()
    return outcome.result()


def submit(record: Record, job: Job, cluster: Cluster) -> Payload:
    """Checks what can be checked here, and writes the request into a new record."""
    try:
        if not (
            job.input or job.shared_input or job.upload or any(h.inputs for h in cluster.hosts)
        ):
            raise UsageError(
                "the job has no input",
                next="name the hosts' files with -i, or send some with --upload (- for stdin)",
            )
        check_output_is_free(job.output)
        payload = Payload(job)
        if "-" in job.upload:
            with open(record.folder / "stdin", "xb") as spool:  # a retry has to read it again
                shutil.copyfileobj(sys.stdin.buffer, spool)
        record.save("job", Request(journal.FORMAT, time.time(), job, cluster, payload.digest))
    except BaseException:
        record.remove()
        raise
    Record.remove_old()
    return payload


def start(
    record: Record,
    job: Job,
    cluster: Cluster,
    consume: Consumer,
    watcher: Watcher | None = None,
    resumable: bool = True,
) -> Json:
    """Runs a new job and returns its manifest. Without -o, `consume` gets the result."""
    with record.locked():
        payload = submit(record, job, cluster)
        return _Run(record, record.request, payload, watcher, resumable).finish(consume)


def resume(
    record: Record, consume: Consumer, watcher: Watcher | None = None, allow_partial: bool = False
) -> Json:
    status = record.status()
    with record.locked():
        if status.state != "running" and not status.resumable:
            finished = status.state in ("done", "partial")
            raise UsageError(
                f"the job {record.id} "
                + ("has finished" if finished else "left nothing to resume"),
                next="start it anew with sshmr run",
            )
        request = record.request
        payload = Payload(request.job)
        if payload.digest != request.code:
            raise UsageError(
                "the job file or a shipped file has changed since the job began",
                next=f"restore it, or run the job anew and sshmr clean {record.id}",
            )
        if allow_partial:
            request = replace(request, job=replace(request.job, allow_partial=True))
        return _Run(record, request, payload, watcher, resumable=True).finish(consume)


def clean(record: Record) -> dict[str, SshmrError]:
    """Removes what a job left on its hosts. Returns the errors of those it could not clean."""
    status = record.status()
    with record.locked():
        fleet = Fleet(record.id, record.request)
        nodes = [fleet.nodes[name] for name in (fleet.nodes if status.cached else status.unclean)]
        finished = status.state in ("done", "partial")
        # First, so that a job that is half removed is never resumed.
        record.save("status", status := replace(status, resumable=False, ended=time.time()))
        _remove_local_data(record)

        async def enter(node: Node) -> None:
            await fleet.attach(node)
            if status.cached:
                await node.link.call("cache.clear")

        async def visit() -> dict[str, SshmrError]:
            for node in nodes:
                node.visited = True
            try:
                _, errors = await on_each(nodes, enter)
            finally:
                left = await fleet.release(remove=True, remove_kept=not finished)
                record.save(
                    "status", replace(status, unclean=left, cached=status.cached and bool(left))
                )
            return {name: errors.get(name, HostError("the folder is still there")) for name in left}

        return run_loop(visit)


def _remove_local_data(record: Record) -> None:
    shutil.rmtree(staging_folder(record), ignore_errors=True)
    shutil.rmtree(record.folder / "input", ignore_errors=True)
    (record.folder / "stdin").unlink(missing_ok=True)


class _Run:
    """One coordinator's turn at a job."""

    def __init__(
        self,
        record: Record,
        request: Request,
        payload: Payload,
        watcher: Watcher | None,
        resumable: bool,
    ) -> None:
        self._record, self._payload, self._job = record, payload, request.job
        self._watcher = watcher or Watcher()
        self._may_resume = resumable
        self._fleet = Fleet(record.id, request)
        self._parts = PartStore(record, self._fleet)
        self._plan = record.plan()
        self._ledger: Ledger | None = None
        self._unclean = tuple(self._fleet.nodes)
        self._keep = self._plan is not None  # whether there is work worth resuming

    def finish(self, consume: Consumer) -> Json:
        record = self._record
        record.save("status", Status("running"))
        try:
            manifest = run_loop(self._run_and_release)
            record.save("manifest", manifest)
            if self._job.output is None and self._ledger:
                winners = winners_of(self._ledger.parts())
                orders = {won.report["order"] for won in winners}
                consume(joined([self._parts.path(won) for won in winners], orders))
        except BaseException as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            self._end(
                "interrupted" if interrupted else "failed", None if interrupted else str(error)
            )
            if interrupted:
                raise Interrupted(record.id if self._keep else None) from None
            raise
        self._keep = False
        self._end("done" if manifest["complete"] else "partial", None)
        return manifest

    def _end(self, state: journal.State, error: str | None) -> None:
        cached = self._job.incremental and self._plan is not None
        status = Status(state, time.time(), error, self._keep, self._unclean, cached)
        self._record.save("status", status)
        if not self._keep:
            _remove_local_data(self._record)

    async def _run_and_release(self) -> Json:
        manifest = None
        try:
            manifest = await self._run()
        except asyncio.CancelledError:
            self._keep = self._may_resume and self._plan is not None
            raise
        except BaseException as error:
            # A failure before any task has finished leaves nothing worth keeping.
            tasks = self._ledger.tasks.values() if self._ledger else ()
            advises_resume = "sshmr resume" in str(error) and self._plan is not None
            self._keep = self._may_resume and (
                self._keep or advises_resume or any(task.version for task in tasks)
            )
            raise
        finally:
            self._watcher.phase("cleaning")
            remove = manifest is not None or not self._keep
            self._unclean = await self._fleet.release(remove, remove_kept=manifest is None)
        self._keep = self._may_resume  # until the result is handed over
        return manifest

    async def _run(self) -> Json:
        self._watcher.phase("connecting")
        nodes = self._fleet.nodes
        wanted = [nodes[name] for name in (self._plan.slots if self._plan else nodes)]
        for node in wanted:
            node.visited = self._plan is not None
        published = self._parts.published() if self._plan else None
        if not published:
            check_output_is_free(self._job.output)
            self._parts.open()
        _, absent = await on_each(wanted, lambda node: self._fleet.enlist(node, self._payload))
        if published:
            return published
        self._watcher.phase("planning")
        plan = await self._settle_plan([node for node in wanted if node.name not in absent], absent)
        driver = Driver(self._record, self._fleet, self._payload, plan, self._parts)
        self._ledger = ledger = driver.scheduler.ledger
        self._watcher.phase("running")
        await driver.run(absent, self._watcher.tick)
        locate = self._parts.remote_path if self._job.keep_remote else None
        manifest = build_manifest(self._record, plan, ledger, locate)
        if self._job.output:
            self._parts.publish(winners_of(ledger.parts()), manifest)
        return manifest

    async def _settle_plan(self, present: list[Node], absent: dict[str, SshmrError]) -> Plan:
        if misused := {name: e for name, e in absent.items() if isinstance(e, UsageError)}:
            raise folded(misused)
        if self._plan:
            skipped = Ledger(self._plan.work(), self._record.facts()).skipped
            files = [file for n, file in enumerate(self._plan.files) if n not in skipped]
            await survey.check_unchanged(self._fleet, present, files)
            return self._plan
        if absent and not (self._job.allow_partial and present):
            raise folded(absent)
        omitted = [Omission(name, None, error.message) for name, error in absent.items()]
        stdin = str(self._record.folder / "stdin")
        plan = await survey.Survey(self._fleet, present, omitted).plan(stdin)
        self._record.save("plan", plan)
        self._plan = plan
        return plan
