"""The program of a job with a plan. It has a journal, parts and a manifest, and can be resumed."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain

from sshmr.coordinator import explain
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Node, on_each
from sshmr.coordinator.output.manifest import build_manifest, final_state, winners_of
from sshmr.coordinator.output.parts import PartStore, collect, remote_path
from sshmr.coordinator.planning.splits import check_unchanged, send_job_files, stage_input
from sshmr.coordinator.program import Program
from sshmr.coordinator.shuffle.transfer import Transfers
from sshmr.errors import Interrupted, JobFailed, SshmrError
from sshmr.job.plan import HERE, Plan, Range
from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m
from sshmr.store.history import AttemptEvent, CollectEvent, CopyEvent
from sshmr.store.manifest import Manifest
from sshmr.store.record import JobState, Status
from sshmr.transport.session import CallFailed, LinkDown, Reply, Request
from sshmr.worker.host import storage
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task import cache
from sshmr.worker.task.report import Report

Consumer = Callable[[Iterator[bytes]], None]

CHEAP_SECONDS = 5  # work that is quicker to redo than to come back and clean up after


class PlannedJob(Program[Manifest]):
    """A subclass makes the plan. A resume finds it in the record."""

    plan: Plan
    _scheduler: Scheduler

    def __init__(self, fleet: Fleet, consume: Consumer = lambda blocks: None) -> None:
        """Without -o, `consume` gets the result."""
        super().__init__(fleet)
        self._consume, self._parts = consume, PartStore(fleet.record)
        self._is_resumed = fleet.status is not None
        self._stored_plan = self.record.plan() if self._is_resumed else None
        self._manifest = self._published = self._parts.recover()
        self._transfers = Transfers(fleet)
        self._has_begun = False  # the scheduler has the plan, and may write the journal
        self._abort: m.Abort | None = None
        self.may_lack_hosts = self.job.allow_partial

    async def list_host(self, node: Node) -> None:
        """Runs on each host as soon as it is reached, while its code is being prepared."""

    async def make_plan(self, nodes: Sequence[Node], absent: Mapping[str, SshmrError]) -> Plan:
        """`nodes` are ready for tasks, and the `absent` hosts are not."""
        raise NotImplementedError

    async def set_up_and_plan(self) -> Plan:
        fleet = self.fleet
        names = [host.name for host in fleet.cluster.hosts]
        hosts = await fleet.set_up_all(names, [self.list_host], self.may_lack_hosts)
        return await self.make_plan(*hosts)

    async def begin(self) -> Scheduler:
        if self._published:  # only the job's folders are left to remove
            await on_each(self.fleet.nodes.values(), self.fleet.attach)
            return self.schedule(m.Work({}))
        self.job.check_output_is_free()
        self._parts.open()
        if self._stored_plan:
            self.plan = self._stored_plan
            present, _ = await self.fleet.set_up_all(self.plan.slots, (), True, can_wait=True)
            # Those that only gave their records have no tasks, and are still to be tidied.
            idle = {*self.plan.downloads, HERE}.difference(self.plan.slots) & {*self.fleet.unclean}
            await on_each(map(self.fleet.nodes.__getitem__, idle), self.fleet.attach)
        else:
            self.plan, present = await self.set_up_and_plan(), []
            self.record.save("plan", self.plan)
            self._stored_plan = self.plan
        facts = self.record.facts(repair=True)
        self._scheduler = scheduler = self.schedule(self.plan.work(), facts)
        # With --allow-partial, a map that needs a changed file finds it so, and it is skipped.
        if present and not self.job.allow_partial:
            skipped = scheduler.ledger.skipped
            files = [file for n, file in enumerate(self.plan.files) if n not in skipped]
            await check_unchanged(self.fleet, present, files)
        self._has_begun = True
        await on_each(present, self.on_return)
        if self._is_resumed:
            self.lost_parts = await asyncio.to_thread(self._parts.missing, scheduler.ledger)
        return scheduler

    async def on_return(self, node: Node) -> None:
        """Frees what the work that was cut short left behind, before any new work starts."""
        ledger = self._scheduler.ledger
        # Revoked outputs stay too, since a shard on the same host may read them where they are.
        boxes = (exchange.outboxes.get(node.name) for exchange in ledger.exchanges)
        wins = [won for box in boxes if box for won in box.log] + winners_of(ledger.parts())
        outputs = [won.attempt for won in wins if won.host == node.name]
        shards = [shard.id for shard in ledger.shards.values() if shard.host == node.name]
        self.record.flush(durably=True)  # invariant 9
        with suppress(LinkDown, CallFailed):  # the driver looks at the session
            await node.session.call(Request(storage.keep_only, outputs, shards), timeout=0)

    def note(self, commands: Sequence[m.Command]) -> None:
        if not self._has_begun:
            return
        for command in commands:
            if isinstance(command, m.DropShard):
                self.record.flush(durably=True)  # invariant 9
                session = self.fleet.nodes[command.host].session
                discard = Request(storage.discard, [f"shards/{command.shard}"])
                self._transfers.background.start(session.call(discard))
            elif isinstance(command, m.Fact):
                self.record.write(command)
                if isinstance(command, m.Began):
                    self.record.flush(durably=True)  # invariant 2
        self.record.flush()

    # Tasks and transfers

    async def stage_input(self, node: Node, name: str, ranges: Sequence[Range]) -> list[TaskSplit]:
        return await stage_input(self.fleet, node, name, self.plan.files, ranges)

    async def compute(self, order: m.Order, return_small: bool = False) -> Reply[Report]:
        """Sends what the task needs, and runs it."""
        plan, node, stage, splits = self.plan, self.fleet.nodes[order.host], 0, []
        await send_job_files(node, plan.job_files)
        if isinstance(order, m.RunMap):
            files = set(order.files)
            ranges = [part for part in plan.maps[order.index] if part.file in files]
            splits = await self.stage_input(node, order.attempt, ranges)
        else:
            stage = order.stage
        partitioning = plan.partitioning(stage)
        return await self.call_task(order, plan.settings, splits, None, partitioning, return_small)

    async def run(self, order: m.Order) -> Reply[Report]:
        session = self.fleet.nodes[order.host].session
        wanted = self._transfers.wants_content(order, self._scheduler)
        reply = await self.compute(order, wanted)
        report = reply.result
        content = report.pop("content", None)
        if key := report.pop("cache_key", None):
            # Not by the task itself, which never sees what its commands write to stderr.
            await session.call(Request(cache.store, key, order.attempt, report, reply.log))
        if "files" in report:
            await self._parts.files.fetch(session, order, report["files"])
        if wanted and content is not None:
            self._transfers.hold(order.attempt, content)
        return reply

    async def transfer(self, order: m.Ship | m.Collect, entry: CopyEvent | CollectEvent) -> m.Event:
        if isinstance(order, m.Collect):
            await collect(self.fleet, self._parts, order, self._transfers.take_held(order.attempt))
            entry.bytes = order.produced.size
            return m.PartCollected(order.transfer)
        assert isinstance(entry, CopyEvent)
        records = (await self._transfers.ship(order, entry))["records"]
        return m.Shipped(order.transfer, {p: records.get(p, 0) for p in order.partitions})

    # How it ends

    def failure(self, abort: m.Abort) -> Exception:
        self._abort = abort
        return explain.job_failure(abort, self.plan.files, self.fleet.nodes)

    async def end(self, error: BaseException | None) -> None:
        fleet = self.fleet
        fleet.keeps_folders = bool(error) and self._is_resumable() and not self._is_cheap()
        fleet.keeps_parts = bool(self._published)
        if not self._has_begun:
            return
        await self._transfers.background.stop()
        if self.record.folder.exists():
            self.record.flush(durably=True)
        if error:
            return
        ledger = self._scheduler.ledger
        locate = (lambda won: remote_path(fleet, won)) if self.job.keep_remote else None
        self._manifest = manifest = build_manifest(self.record, self.plan, ledger, locate)
        if fleet.packages:
            manifest["packages"] = fleet.packages.receipt()
        if self.job.output:
            heading = self.plan.heading if self.plan.has_one_part else None
            self._parts.publish(winners_of(ledger.parts()), manifest, heading)
            self._published, fleet.keeps_parts = manifest, True
            # Already now, since leaving the hosts may take long.
            fleet.save_status(Status(final_state(manifest), time.time()))

    def result(self) -> Manifest:
        assert self._manifest
        if self.job.output is None:
            self.record.save("manifest", self._manifest)
            parts = self._parts.joined(winners_of(self._scheduler.ledger.parts()))
            heading = self.plan.heading.encode()
            self._consume(chain([heading], parts) if heading else parts)
        self.fleet.save_status(Status(final_state(self._manifest), time.time()))
        return self._manifest

    def explain(self, error: BaseException) -> BaseException:
        interrupted, resumable = isinstance(error, KeyboardInterrupt), self._is_resumable()
        if not self.record.folder.exists() and not interrupted:
            self.record.remove_staging()
            nodes = (self.fleet.nodes[name] for name in self.fleet.unclean)
            left = explain.listed(f"{node.name}: {node.root}" for node in nodes if node.root)
            return JobFailed(
                "the job's record was deleted while it ran",
                record=str(self.record.folder),
                left=left,
                next="remove those folders by hand, and run it again" if left else "run it again",
            )
        if isinstance(error, JobFailed):
            self._advise(error, resumable)
        if resumable and self._is_cheap():
            self.record.remove_staging()
        state: JobState = "interrupted" if interrupted else "failed"
        state = final_state(self._published) if self._published else state
        reason = str(error) if state == "failed" else None
        self.fleet.status = Status(state, time.time(), reason, resumable)
        if interrupted:
            return Interrupted(self.record.id if resumable else None, self._published)
        return error

    def _is_resumable(self) -> bool:
        """Once planned, a job is kept unless a resume could neither save work nor end otherwise."""
        if self._published or not self.job.resumable or not self.record.folder.exists():
            return False
        if (abort := self._abort) is None:
            return self._is_resumed or self._stored_plan is not None
        if abort.cause == "task" and (kind := abort.problems[-1].kind) != "disk-full":
            tasks = self._scheduler.ledger.tasks.values()
            return kind != "refused" and any(task.version for task in tasks)
        return abort.cause != "mismatch"  # the journal would lead to the same sums again

    def _is_cheap(self) -> bool:
        """Whether a task of a one-liner failed so early that the hosts had better keep nothing."""
        if self.job.script or not self._abort or self._abort.cause != "task":
            return False
        attempts = (event for event in self.record.history() if isinstance(event, AttemptEvent))
        seconds = sum(event.end - event.start for event in attempts if event.outcome == "done")
        return seconds < CHEAP_SECONDS * min(4, sum(self.plan.slots.values()))

    def _advise(self, error: JobFailed, resumable: bool) -> None:
        job_id, kept = self.record.id, resumable and not self._is_cheap()
        if error.task and not self.job.in_memory:
            is_map = self._scheduler.ledger.tasks[error.task].spec is not None
            if explain.can_rerun(self.plan, job_id) and (is_map or kept):
                error.details["rerun"] = f"sshmr rerun {job_id} {error.task}"
            error.advise(f"sshmr logs {job_id}")
        if kept:
            when = f", {error.resume_when}" if error.resume_when else " tries what is unfinished"
            clean = f"sshmr clean {job_id} removes the work kept for that"
            error.advise(f"sshmr resume {job_id}{when}", clean)
