"""The program of a sweep: it offers a map for each batch of items, and takes in their results.

The scheduler places the tasks, and deals with lost hosts and full disks. A failure of one item is
no failure of its task, unless the item is alone there and is to be tried again.
"""

import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from tempfile import TemporaryFile, gettempdir

import msgspec

from sshmr.coordinator import explain
from sshmr.coordinator.concurrency import chunks_in_thread
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.program import Program
from sshmr.errors import JobFailed, UsageError, os_errors_as
from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m
from sshmr.store.record import Status
from sshmr.sweep.batches import Batch, Batcher
from sshmr.sweep.health import Health
from sshmr.sweep.items import Items, ItemSource
from sshmr.sweep.options import SweepOptions
from sshmr.sweep.outcomes import ItemProblem, Outcomes
from sshmr.transport.link import in_thread
from sshmr.transport.session import CallFailed, Reply, Stream
from sshmr.wording import one_line, printable
from sshmr.worker import errors
from sshmr.worker.codec.ranges import FileRange
from sshmr.worker.codec.values import decode_value
from sshmr.worker.runtime.tasklog import Throttle
from sshmr.worker.task import sweep
from sshmr.worker.task.report import Report
from sshmr.worker.task.sweep import RESULT

INLINE_BYTES = 1 << 20  # of items that travel in the request
OUTPUT_BYTES_PER_SECOND = 32 << 10  # from all hosts
LARGE_BYTES = 16 << 20  # of a result that waits in a file
KEPT_LOGS = 1000
COPY_SPEEDUP = 32  # how much quicker it is to copy what items share than to send it


class Delivery:
    """What one attempt has sent so far. A large result stays out of memory until it is decoded."""

    def __init__(self, host: str, batch: Batch, positions: list[int]) -> None:
        self.host, self.batch, self.positions = host, batch, positions
        self.received, self.log = 0, ""
        self.to_retry: ItemProblem | None = None
        self._unfinished = bytearray()
        self._large: FileRange | None = None

    def lines_of(self, data: bytes) -> list[bytes | FileRange]:
        """The lines that the data completes. A large result comes in a file, without its mark."""
        *whole, rest = data.split(b"\n")
        lines: list[bytes | FileRange] = [*whole]
        if whole:
            self._add(whole[0])
            lines[0] = self._large or bytes(self._unfinished)
            self._unfinished, self._large = bytearray(), None
        self._add(rest)
        return lines

    def _add(self, data: bytes) -> None:
        self._unfinished += data
        is_large = len(self._unfinished) > LARGE_BYTES and self._unfinished.startswith(RESULT)
        if not is_large and self._large is None:
            return
        fix = "set TMPDIR to a folder with room"
        with os_errors_as(JobFailed, f"cannot keep a large result in {gettempdir()}", next=fix):
            if self._large is None:
                file = TemporaryFile()  # noqa: SIM115 (it goes with its range)
                self._large = FileRange(file, len(RESULT), -len(RESULT))
                weakref.finalize(self._large, file.close)
            self._large.size += self._large.file.write(self._unfinished)
            self._large.file.flush()
            self._unfinished.clear()


class SweepJob(Program[None]):
    _batcher: Batcher
    _has_strays = False

    def __init__(
        self, fleet: Fleet, items: ItemSource, outcomes: Outcomes, options: SweepOptions
    ) -> None:
        super().__init__(fleet)
        self._items, self._outcomes = items, outcomes
        self._retries_errors = options.retries_errors
        self._batches: dict[str, Batch] = {}  # by their task
        self._has_no_end = not isinstance(items, Items)
        self._throttle, self._logs = Throttle(OUTPUT_BYTES_PER_SECOND), 0
        self._health, self._shunned = Health(self._report, self._warn), set[str]()
        self._began = time.monotonic()
        outcomes.on_change = lambda: self.on_change()

    async def begin(self) -> Scheduler:
        nodes, absent = await self.fleet.set_up_all(self.fleet.nodes, (), self.job.allow_partial)
        versions = self.fleet.packages.digests() if self.fleet.packages else {}
        self._batcher = await in_thread(partial(self._items.look_up, versions, self._outcomes))
        if absent:
            self._warn(f"going on without {explain.folded(absent).message}")
        slots = {node.name: node.slots for node in nodes}
        self._slots = sum(count // (self.job.cpus or 1) for count in slots.values())
        return self.schedule(m.Work(slots, is_open=True))

    def offers(self, scheduler: Scheduler) -> Iterator[m.Event]:
        batcher, is_open = self._batcher, self._items.is_open
        self._outcomes.is_job_awake = False
        if not all(host.session for host in scheduler.hosts.values()):
            return  # they are all about to be up, and the first must not take everything
        if self._has_no_end:
            batcher.grow(len(self._items))
        yield from self._review(scheduler, batcher.next_waiting is None)
        while self._health.reruns and self._items.has_room(len(self._batches)):
            failed, suspect = self._health.reruns.pop()
            batch = Batch([failed], careful=True, seconds=0)
            if suspect is None:
                batcher.give_back(batch, [failed])
            else:
                self._batches[m.map_id(index := scheduler.ledger.offers)] = batch
                others = tuple(h for h in scheduler.hosts if not self._health.is_shunned(h))
                yield m.MapOffered(index, m.MapSpec((0,), others, 0))
        while (position := batcher.next_waiting) is not None:
            is_wanted = scheduler.wants_map and self._outcomes.wants(position)
            if not (is_wanted and self._items.has_room(len(self._batches))):
                return
            index, elapsed = scheduler.ledger.offers, time.monotonic() - self._began
            self._batches[m.map_id(index)] = batcher.take(self._slots, elapsed)
            yield m.MapOffered(index)
        if not (batcher.unsettled or is_open):
            yield m.NoMoreMaps()

    def _review(self, scheduler: Scheduler, is_all_taken: bool) -> Iterator[m.Event]:
        """Has the held failures judged, and tells the scheduler which hosts to shun."""
        hosts, health = scheduler.hosts, self._health
        usable = [name for name, host in hosts.items() if host.state != "lost"]
        health.review(usable, lambda name: is_all_taken and hosts[name].is_idle, time.monotonic())
        for name in self._shunned ^ (now := set(filter(health.is_shunned, hosts))):
            yield m.HostShunned(name, name in now)
        self._shunned = now

    def _report(self, position: int, failure: ItemProblem) -> None:
        if self._batcher.settle(position):
            self._outcomes.put([(position, failure)])

    def _warn(self, text: str) -> None:
        self._outcomes.notices.append(one_line(text))
        self._outcomes.lost_a_host = min(self._outcomes.lost_a_host, time.monotonic())

    @property
    def wants_to_stop(self) -> bool:
        return self._outcomes.is_abandoned

    def note(self, commands: Sequence[m.Command]) -> None:
        for command in commands:
            if isinstance(command, m.Won):
                del self._batches[command.task]
            elif isinstance(command, m.Abandon):
                self._warn(f"going on without {command.host}, which is lost")
            elif isinstance(command, m.Dropped) and not command.problem:  # a trial, without hosts
                self._batcher.give_back(batch := self._batches.pop(command.task), batch.held)
            elif isinstance(command, m.Dropped) and (problem := command.problem):
                where = explain.on_hosts([problem.host])
                raise JobFailed(problem.message + where, **problem.details)

    async def end(self, error: BaseException | None) -> None:
        """Keeps the record where `sshmr logs` has something to show."""
        if self._logs:
            self.fleet.status = Status("failed" if self._outcomes.failures else "done", time.time())

    def result(self) -> None:
        """The outcomes have all been passed on."""

    async def run(self, order: m.Order) -> Reply[Report]:
        batch = self._batches[order.task]
        for position in self._batcher.open_items(batch):
            if not self._items.start(position):
                self._report(position, ItemProblem("", "it was cancelled", {}))
        attempt = Delivery(order.host, batch, self._batcher.open_items(batch))
        try:
            await self._run_batch(order, attempt)
        except CallFailed as failure:
            if failure.problem.kind not in (errors.Failure.kind, errors.BadInput.kind):
                raise
            attempt.log = failure.log
            self._blame(attempt, explain.with_stderr(failure.problem, failure.log))
        if (retry := attempt.to_retry) and len(batch.held) == 1:
            raise CallFailed(m.Problem(retry.host, "error", retry.message, retry.details))
        self._batcher.give_back(batch, batch.held)
        self._logs += bool(attempt.log)
        log = attempt.log if self._logs <= KEPT_LOGS else ""
        return Reply({"produced": (0, 0, m.Tally().digest)}, log, {})

    async def _run_batch(self, order: m.Order, attempt: Delivery) -> None:
        session = self.fleet.nodes[order.host].session
        content, copied = self._dump(attempt)
        self._batcher.note_size(len(attempt.positions), max(len(content), copied // COPY_SPEEDUP))
        files, needed = self.fleet.client.kept, self._items.kept_files(attempt.positions)
        settings: sweep.BatchSpec = {
            "kept": {digest: await files[digest](order.host) for digest in needed},
            "items": content,
            "tells_files": self._items.checkpoint is not None,
            "careful": attempt.batch.careful,
            "patience": 2 * attempt.batch.seconds,
        }
        if len(content) > INLINE_BYTES:
            settings["items"] = path = f"uploads/{order.attempt}-items"
            await session.upload(path, chunks_in_thread(iter([content])))
        stream = Stream(bytes | sweep.BatchNews, partial(self._receive, attempt))
        reply = await self.call_task(order, settings, stream=stream)
        attempt.log = reply.log
        if (strays := reply.result.get("strays")) and not self._has_strays:
            self._has_strays = True
            self._outcomes.notices.append(
                f"files such as {strays[0]!r} were discarded with their tasks' folders: "
                "return their contents, or write to an absolute path"
            )

    def _dump(self, attempt: Delivery) -> tuple[bytes, int]:
        """An item that cannot be pickled fails, and the others go without it."""
        try:
            return self._items.dump(attempt.positions)
        except UsageError:
            for position in attempt.positions:
                try:
                    self._items.dump([position])
                except UsageError as error:
                    problem = ItemProblem("", error.message, error.details)
                    self._fail(attempt, position, problem, retries=False)
        attempt.positions = self._batcher.open_items(attempt.batch)
        return self._items.dump(attempt.positions)

    async def _receive(self, attempt: Delivery, message: bytes | sweep.BatchNews) -> None:
        if isinstance(message, bytes):
            try:
                return self._receive_lines(attempt, message)
            except (msgspec.ValidationError, errors.Failure, IndexError):
                raise JobFailed(f"the worker on {attempt.host} sent a malformed result") from None
        if "output" in message:
            await self._show(attempt.host, message["output"])
        if self._items.checkpoint and "files" in message:
            self._items.checkpoint.add_code(message["files"])
        if "kept" in message:
            self._batcher.note_pace(kept := message["kept"], message.get("seconds", 0))
            if given_up := attempt.positions[kept:]:
                del attempt.positions[kept:]
                self._batcher.give_back(attempt.batch, given_up)
                self.on_change()

    async def _show(self, host: str, output: bytes) -> None:
        lines = self._throttle.admit(output).decode(errors="backslashreplace").split("\n")[:-1]
        # Of a progress bar, the last state.
        shown = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
        if text := "".join(f"{host}: {printable(line)}\n" for line in shown):
            with suppress(OSError, ValueError):  # a closed stderr fails no item
                await in_thread(lambda: print(text, end="", file=sys.stderr, flush=True))

    def _receive_lines(self, attempt: Delivery, data: bytes) -> None:
        results = []
        for line in attempt.lines_of(data):
            position = attempt.positions[attempt.received]
            attempt.received += 1
            if isinstance(line, bytes) and not line.startswith(RESULT):
                parts = msgspec.convert(decode_value(line[1:]), tuple[str, dict[str, str], bytes])
                failure = ItemProblem(attempt.host, *parts)
                self._fail(attempt, position, failure, self._retries_errors)
            elif self._batcher.settle(position):
                results.append((position, line[1:] if isinstance(line, bytes) else line))
        self._items.save(results)  # first, so that whatever the caller has seen is on disk
        if results:
            self._health.succeeded(attempt.host, [position for position, _ in results])
        self._outcomes.put(results)

    def _blame(self, attempt: Delivery, problem: m.Problem) -> None:
        """The process has ended, stalled, or failed to load its items."""
        lost = attempt.positions[attempt.received :]
        unloadable = problem.kind == errors.BadInput.kind
        if len(lost) > 1 and unloadable:
            self._batcher.isolate(lost)
        elif len(lost) > 1 and not attempt.batch.careful:
            self._batcher.suspect(lost)
        elif lost:
            failure = ItemProblem(attempt.host, problem.message, problem.details)
            self._fail(attempt, lost[0], failure, self._retries_errors or not unloadable)

    def _fail(self, attempt: Delivery, position: int, failure: ItemProblem, retries: bool) -> None:
        if retries and self._batcher.failures[position] < self.job.retries:
            self._batcher.failures[position] += 1
            attempt.to_retry = failure
        elif not failure.host:
            self._report(position, failure)
        elif position in attempt.batch.held:
            attempt.batch.held.remove(position)
            self._health.failed(position, failure, time.monotonic())
            self._outcomes.wake_job()
