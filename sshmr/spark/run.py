"""A job on Spark, from its record to its result: a chain of RDDs, and what its tasks report."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from sshmr.coordinator import explain
from sshmr.coordinator.lifecycle import open_job
from sshmr.coordinator.output.manifest import build_manifest, winners_of
from sshmr.coordinator.output.parts import PartStore
from sshmr.coordinator.planned import Consumer
from sshmr.coordinator.planning.splits import splits_on
from sshmr.coordinator.program import finished
from sshmr.errors import Interrupted, JobFailed, UsageError
from sshmr.inventory import LOCAL, Cluster, Host
from sshmr.job.options import Job, job_flags
from sshmr.job.payload import Payload
from sshmr.job.plan import Plan
from sshmr.scheduler import messages as m
from sshmr.scheduler.ledger import Ledger, Task
from sshmr.spark import executor
from sshmr.spark.executor import HOST, AttemptReport, Kit, Order
from sshmr.store.history import AttemptEvent
from sshmr.store.manifest import Manifest
from sshmr.store.record import JobRecord, Status
from sshmr.transport.bootstrap import WORKER_ENVIRONMENT
from sshmr.transport.link import start_thread
from sshmr.worker.shuffle.sorting import choose_boundaries
from sshmr.worker.task.program import JobShape

if TYPE_CHECKING:
    from pyspark import RDD, SparkContext

    from sshmr.spark.map_inputs import MapInput

T = TypeVar("T")
StageFunction = Callable[[Order, Iterable[Any]], Iterable[Any]]
TICK_SECONDS = 0.1
SAMPLED_MAPS = 32
FETCH_BYTES = 32 << 20

_EVERYWHERE = "use --shared-input, with a path or URL that every executor can read"
# Each option, why it cannot work, and what to do instead.
_REFUSED = {
    "input": ("Spark chooses where a task runs, so no host has files of its own", _EVERYWHERE),
    "upload": ("executors read the input themselves", _EVERYWHERE),
    "source": ("Spark chooses where a task runs, so no host has output of its own", _EVERYWHERE),
    "earlier": ("executors read the input themselves", _EVERYWHERE),
    **dict.fromkeys(("since", "until"), ("Spark cuts the files itself", "filter in the mapper")),
    **dict.fromkeys(("cpus", "gpus", "ram"), ("Spark schedules the tasks", "set spark.task.*")),
    "keep_remote": ("an executor's files go when it does", "leave it out"),
    "incremental": ("executors keep no cache between jobs", "leave it out"),
    "allow_partial": ("Spark finishes every task or none", "leave it out"),
    "packages": (
        "Spark gives executors packages in its own way, and reads no PEP 723 header",
        "pack an environment with venv-pack, and set spark.archives and PYSPARK_PYTHON",
    ),
    "slots": ("Spark decides how many tasks run at once", "set its cores, as in 'local[4]'"),
    "speculate": ("Spark schedules the tasks", "set spark.speculation"),
    "host_timeout": ("Spark watches its own executors", "set spark.network.timeout"),
}


def run_on_spark(record: JobRecord, job: Job, master: str, consume: Consumer) -> Manifest:
    """Runs a new job and returns its manifest. Without -o, `consume` gets the result."""
    try:
        _check(job)
    except UsageError:
        record.remove()
        raise
    with open_job(Cluster(()), job, record) as fleet:
        try:
            manifest = _run(record, fleet.payload, master, consume)
        except KeyboardInterrupt:
            fleet.status = Status("interrupted", time.time())
            raise Interrupted() from None
        except BaseException as error:
            fleet.status = Status("failed", time.time(), str(error))
            raise
        fleet.status = Status("done", time.time())
        return manifest


def _check(job: Job) -> None:
    for name, (reason, advice) in _REFUSED.items():
        if getattr(job, name) != getattr(Job(), name):
            option = job_flags()[name].short or job_flags()[name].spelling(name)
            raise UsageError(f"{option} does not go with --spark: {reason}", next=advice)
    if not job.shared_input:
        raise UsageError("the job has no input", next=_EVERYWHERE)
    if find_spec("pyspark") is None:
        advice = "in sshmr's source folder: pip install '.[spark]'"
        raise UsageError("--spark needs PySpark, from the extra sshmr[spark]", next=advice)


def _run(record: JobRecord, payload: Payload, master: str, consume: Consumer) -> Manifest:
    from sshmr.spark import map_inputs, session  # which import PySpark

    job, log, parts = record.request.job, record.folder / "spark.log", PartStore(record)
    paths = map_inputs.list_paths(job)
    parts.open()
    host = Host(HOST, transport=LOCAL if session.is_on_this_machine(master) else "auto")
    kit = Kit(
        job.spec(record.id, payload.digest, host, "job"),
        dict(setting.split("=") for setting in WORKER_ENVIRONMENT),
        [file[:3] for file in payload.files],
        b"".join(payload.chunks()),
        job.retries,
        job.task_timeout,
    )
    with session.spark_context(master, f"sshmr {record.id}", log) as context, ExitStack() as stack:
        stages = Stages(stack, context, record, kit)
        stages.make_plan(partial(map_inputs.plan_input, context, job, paths))
        result = stages.run()
        winners = winners_of(stages.ledger.parts())
        try:
            stages.fetch(result, winners, parts)
        except ConnectionError:
            raise  # Spark's
        except OSError as error:
            raise parts.cannot_write(error) from None
    if not all(parts.is_intact(parts.path(won), won.produced) for won in winners):
        raise _unrepeatable()
    manifest = build_manifest(record, stages.plan, stages.ledger, None)
    if job.output:
        parts.publish(winners, manifest)
    else:
        record.save("manifest", manifest)
        consume(parts.joined(winners))
    return manifest


class Stages:
    """The job as a chain of RDDs."""

    def __init__(
        self, stack: ExitStack, context: SparkContext, record: JobRecord, kit: Kit
    ) -> None:
        """Closing `stack` frees what the job holds in a context that outlives it."""
        from pyspark.accumulators import AddingAccumulatorParam

        self._stack, self._context, self._record = stack, context, record
        self._arrived: deque[AttemptReport] = deque()  # filled by PySpark's thread, as tasks end
        appending: Any = AddingAccumulatorParam[Any]([])
        self._reports = context.accumulator(self._arrived, appending)
        self._kit = context.broadcast(kit)
        stack.callback(self._kit.destroy)
        self._winners: dict[str, m.Won] = {}
        self._problems: dict[str, list[m.Problem]] = defaultdict(list)

    def make_plan(self, plan_input: Callable[[JobShape], tuple[Plan, list[MapInput]]]) -> None:
        """Has an executor load the job, cuts up the input, and samples keys for a total order."""
        kit = self._kit
        loading = self._context.parallelize([0], 1).map(lambda _: executor.load_job(kit.value))
        [reply] = self._await(loading.collect)
        if failure := reply.get("problem"):
            details = {"stderr": explain.tail(reply["log"]), **failure["details"]}
            if "module" in details:
                details["next"] = "ship it with --file, or install it on Spark's executors"
            raise UsageError(failure["message"], **details)
        shape: JobShape = reply["result"]
        self.plan, self._feeds = plan_input(shape)
        self.ledger, shuffles = Ledger(self.plan.work()), self.plan.shuffles
        if shuffles and shape["shuffles"][0]["total_order"] and shuffles[0].partitions > 1:
            samples = self._map(lambda *task: executor.sample(kit.value, *task))
            count = len(self.plan.maps)
            chosen = list(range(0, count, math.ceil(count / SAMPLED_MAPS)))
            found = self._await(lambda: self._context.runJob(samples, iter, chosen))
            keys = choose_boundaries(found, shuffles[0].partitions)
            self.plan = replace(self.plan, boundaries=[key.hex() for key in keys])
        self._record.save("plan", self.plan)

    def run(self) -> RDD[Any]:
        """Runs every task and enters the winners. The result stays in Spark's shuffle files."""
        kit, reports, ledger = self._kit, self._reports, self.ledger

        def work(order: Order, delivered: Iterable[Any]) -> Iterable[Any]:
            return executor.run_task(kit.value, order, delivered, lambda r: reports.add(deque([r])))

        for task in list(ledger.tasks.values()):
            if task.source and task.source.spec.ranges:
                self._decide(m.Divided(task.id, task.source.spec.ranges))
        tasks, rdd = ledger.maps, self._map(work)
        while sink := tasks[0].sink:
            tasks = sink.consumers
            rdd = _each(rdd.partitionBy(len(tasks), int), _orders(self.plan, tasks), work)
        result = rdd.partitionBy(executor.RESULT_PARTITIONS, int)
        self._stack.callback(result.cleanShuffleDependencies, blocking=True)
        self._await(lambda: self._context.runJob(result, lambda _: (), [0]))
        for won in self._winners.values():
            self._decide(won)
        # Spark repeats the tasks whose output it loses. The tallies show if they differed.
        is_finished = all(task.winner for task in ledger.tasks.values())
        if not (is_finished and all(exchange.reconciles() for exchange in ledger.exchanges)):
            raise _unrepeatable()
        return result

    def fetch(self, result: RDD[Any], winners: Iterable[m.Won], parts: PartStore) -> None:
        """Writes the parts to the staging folder, a batch of stripes at a time."""
        sizes: Counter[int] = Counter()
        by_task = {won.task: won for won in winners}
        for won in by_task.values():
            parts.path(won).touch()
            for offset in range(0, won.produced.size, executor.STRIPE_BYTES):
                size = min(executor.STRIPE_BYTES, won.produced.size - offset)
                sizes[executor.result_partition(won.task, offset)] += size
        while sizes:
            batch, room = [], FETCH_BYTES
            while sizes and room > 0:
                partition, size = sizes.popitem()
                batch.append(partition)
                room -= size
            for _, chunk in self._await(partial(self._context.runJob, result, iter, batch)):
                with open(parts.path(by_task[chunk.task]), "r+b") as part:
                    part.seek(chunk.offset)
                    part.write(chunk.data)

    def _decide(self, fact: m.Fact) -> None:
        self._record.write(fact)
        self._record.flush()
        self.ledger.apply(fact)

    def _map(self, work: StageFunction) -> RDD[Any]:
        files, waiting, outputs = self.plan.files, iter(_orders(self.plan, self.ledger.maps)), []
        for delivery, its_maps, rdd in self._feeds:
            own = [
                order._replace(readings=splits_on(HOST, "", files, ranges), delivery=delivery)
                for ranges, order in zip(its_maps, waiting, strict=False)
            ]
            outputs.append(_each(rdd, own, work))
        return outputs[0] if len(outputs) == 1 else self._context.union(outputs)

    def _await(self, action: Callable[[], T]) -> T:
        """Runs an action in a thread, so that Ctrl-C or a failed task cancels this job alone."""
        group = f"sshmr {self._record.id}"

        def act() -> T:
            self._context.setJobGroup(group, group, interruptOnCancel=True)
            return action()

        outcome = start_thread(act)
        try:
            while True:
                done = wait([outcome], TICK_SECONDS).done
                while self._arrived:
                    self._hear(self._arrived.popleft())
                if done:
                    return outcome.result()
        finally:
            while not outcome.done():  # again and again, since it may not be submitted yet
                self._context.cancelJobGroup(group)
                wait([outcome], TICK_SECONDS)

    def _hear(self, heard: AttemptReport) -> None:
        """Records an attempt. Of a task that Spark ran twice, the later run counts."""
        task, stage, outcome = heard.task, self.ledger.tasks[heard.task].stage, heard.outcome
        event = AttemptEvent(id=heard.id, task=task, stage=stage, host=HOST)
        event.start, event.end, event.log = heard.start, heard.end, outcome.get("log", "")
        if failure := outcome.get("problem"):
            details = {**failure["details"], "executor": heard.executor}
            problem = m.Problem(HOST, failure["kind"], failure["message"], details)
            event.outcome, event.problem = "failed", explain.with_stderr(problem, event.log)
            self._problems[task].append(event.problem)
        self._record.remember(event)
        if not failure:
            done = finished(event.id, outcome["result"] | {"counters": outcome["counters"]})
            if "files" in done.report:
                raise JobFailed(
                    "tasks left files in SSHMR_OUTPUT_DIR, which a job on Spark cannot collect",
                    next="write them to storage that the executors share, or run without --spark",
                )
            won = m.Won(task, event.id, HOST, done.produced, done.consumed, done.report)
            self._winners[task] = won
        elif not heard.is_retried:
            abort = m.Abort("task", task, tuple(self._problems[task]), (HOST,))
            error = explain.job_failure(abort, (), {})
            error.advise(f"sshmr logs {self._record.id}")
            raise error


def _unrepeatable() -> JobFailed:
    return JobFailed(
        "what was read is not what was written, so nothing was published",
        cause="Spark ran a task again after losing its output, and the two runs differ",
        next="make the job repeatable, as by seeding its random numbers, or run it anew",
    )


def _each(rdd: RDD[Any], orders: Sequence[Order], work: StageFunction) -> RDD[Any]:
    return rdd.mapPartitionsWithIndex(lambda index, items: work(orders[index], items))


def _orders(plan: Plan, tasks: Sequence[Task]) -> list[Order]:
    stage, sink = tasks[0].stage, tasks[0].sink
    partitioning = plan.partitioning(stage)
    fanout = len(sink.consumers) if sink else 0
    return [Order(t.id, stage, t.partition, partitioning, fanout, t.ranges) for t in tasks]
