"""The job as a chain of RDDs, and what its tasks report back."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from sshmr.coordinator import explain
from sshmr.coordinator.planning.splits import splits_on
from sshmr.coordinator.program import finished
from sshmr.errors import JobFailed, UsageError
from sshmr.job.plan import Plan
from sshmr.scheduler import messages as m
from sshmr.scheduler.ledger import Ledger, Task
from sshmr.spark import executor
from sshmr.spark.executor import AttemptReport, Kit, Order, PartChunk
from sshmr.spark.map_inputs import HOST, MapInput
from sshmr.store.history import AttemptEvent
from sshmr.store.record import JobRecord
from sshmr.transport.link import start_thread
from sshmr.worker.shuffle.sorting import choose_boundaries
from sshmr.worker.task.program import JobShape

if TYPE_CHECKING:
    from pyspark import RDD, SparkContext

T = TypeVar("T")
StageFunction = Callable[[Order, Iterable[Any]], Iterable[Any]]
TICK_SECONDS = 0.1
SAMPLED_MAPS = 32
FETCH_BYTES = 32 << 20


class Stages:
    _ledger: Ledger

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

    def load_job(self) -> JobShape:
        """Has an executor load the job, and returns its shape."""
        kit = self._kit
        loading = self._context.parallelize([0], 1).map(lambda _: executor.load_job(kit.value))
        [reply] = self._await(loading.collect)
        if failure := reply.get("problem"):
            details = {"stderr": explain.tail(reply["log"]), **failure["details"]}
            if "module" in details:
                details["next"] = "ship it with --file, or install it on Spark's executors"
            raise UsageError(failure["message"], **details)
        shape: JobShape = reply["result"]
        return shape

    def sample_boundaries(self, plan: Plan, feeds: Sequence[MapInput]) -> list[str]:
        kit, step = self._kit, -(-len(plan.maps) // SAMPLED_MAPS)
        maps = Ledger(plan.work()).maps
        samples = self._map(plan, feeds, maps, lambda *task: executor.sample(kit.value, *task))
        chosen = list(range(0, len(plan.maps), step))
        found = self._await(lambda: self._context.runJob(samples, iter, chosen))
        return [key.hex() for key in choose_boundaries(found, plan.shuffles[0].partitions)]

    def run(self, plan: Plan, feeds: Sequence[MapInput], ledger: Ledger) -> RDD[Any]:
        """Runs every task and enters the winners. The result stays in Spark's shuffle files."""
        kit, reports = self._kit, self._reports

        def work(order: Order, delivered: Iterable[Any]) -> Iterable[Any]:
            return executor.run_task(kit.value, order, delivered, lambda r: reports.add(deque([r])))

        for task in list(ledger.tasks.values()):
            if task.source and task.source.spec.ranges:
                self._decide(ledger, m.Divided(task.id, task.source.spec.ranges))
        self._ledger, tasks = ledger, ledger.maps
        rdd = self._map(plan, feeds, tasks, work)
        while sink := tasks[0].sink:
            tasks = sink.consumers
            rdd = _each(rdd.partitionBy(len(tasks), int), _orders(plan, tasks), work)
        result = rdd.partitionBy(executor.RESULT_PARTITIONS, int)
        self._stack.callback(result.cleanShuffleDependencies, blocking=True)
        self._await(lambda: self._context.runJob(result, lambda _: (), [0]))
        for won in self._winners.values():
            self._decide(ledger, won)
        # Spark repeats the tasks whose output it loses. The tallies show if they differed.
        is_finished = all(task.winner for task in ledger.tasks.values())
        if not (is_finished and all(exchange.reconciles() for exchange in ledger.exchanges)):
            raise unrepeatable()
        return result

    def fetch(self, result: RDD[Any], parts: Iterable[m.Won]) -> Iterator[PartChunk]:
        sizes: Counter[int] = Counter()
        for won in parts:
            for offset in range(0, won.produced.size, executor.STRIPE_BYTES):
                size = min(executor.STRIPE_BYTES, won.produced.size - offset)
                sizes[executor.result_partition(won.task, offset)] += size
        while sizes:
            batch, room = [], FETCH_BYTES
            while sizes and room > 0:
                partition, size = sizes.popitem()
                batch.append(partition)
                room -= size
            items = self._await(partial(self._context.runJob, result, iter, batch))
            yield from (chunk for _, chunk in items)

    def _decide(self, ledger: Ledger, fact: m.Fact) -> None:
        self._record.write(fact)
        self._record.flush()
        ledger.apply(fact)

    def _map(
        self, plan: Plan, feeds: Sequence[MapInput], maps: Sequence[Task], work: StageFunction
    ) -> RDD[Any]:
        waiting, outputs = iter(_orders(plan, maps)), []
        for delivery, its_maps, rdd in feeds:
            own = [
                order._replace(readings=splits_on(HOST, "", plan.files, ranges), delivery=delivery)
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
        task, stage, outcome = heard.task, self._ledger.tasks[heard.task].stage, heard.outcome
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
            won = m.Won(task, event.id, HOST, done.produced, done.consumed, done.report)
            self._winners[task] = won
        elif not heard.is_retried:
            abort = m.Abort("task", task, tuple(self._problems[task]), (HOST,))
            error = explain.job_failure(abort, (), {})
            error.advise(f"sshmr logs {self._record.id}")
            raise error


def unrepeatable() -> JobFailed:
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
