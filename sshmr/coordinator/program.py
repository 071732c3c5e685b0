"""A program supplies a job's tasks and consumes their results. The driver runs any of them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from sshmr.coordinator import explain
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Action, Node
from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m
from sshmr.store.history import CollectEvent, CopyEvent
from sshmr.transport.session import CallFailed, Reply, Request, Stream
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.program import Partitioning
from sshmr.worker.task.report import Report
from sshmr.worker.task.tasks import AttemptSpec, run_map, run_reduce

R = TypeVar("R")


class Program(Generic[R]):
    """All methods but `result` and `explain` are called on the client's loop."""

    set_up_actions: Sequence[Action] = ()  # for each host as soon as it is reached, as a listing
    lost_parts: Sequence[str] = ()  # tasks whose collected parts `begin` found to be gone

    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.job, self.record = fleet, fleet.job, fleet.record
        self.progress: dict[str, int] = {}  # bytes done by each running attempt
        self.on_change: Callable[[], object] = lambda: None  # any thread: it has news to offer

    async def begin(self) -> Scheduler:
        """Sets up the hosts that it must wait for. The driver sets up those that are to join."""
        raise NotImplementedError

    def schedule(
        self, work: m.Work, facts: Iterable[m.Fact] = (), host_timeout: float | None = None
    ) -> Scheduler:
        job, fleet = self.job, self.fleet
        patience = job.host_timeout if host_timeout is None else host_timeout
        switches = job.allow_partial, job.speculate, job.keep_remote
        rules = m.Policy(job.retries, patience, *switches, fleet.cluster.shuffle, job.detach)
        needs = m.Needs(job.cpus or work.needs.cpus, job.gpus or 0, job.ram or 0)
        work = replace(work, needs=needs, gpus={n: node.gpus for n, node in fleet.nodes.items()})
        return Scheduler(work, rules, facts, fleet.client.capacity, self.record.id)

    async def on_return(self, node: Node) -> None:
        """Is called when a host is back, before it gets any work."""

    def offers(self, scheduler: Scheduler) -> Iterable[m.Event]:
        """More maps for open work. It is asked after every event, and ten times a second."""
        return ()

    @property
    def wants_to_stop(self) -> bool:
        """Whether the job is to end now, whatever is unfinished."""
        return False

    async def run(self, order: m.Order) -> Reply[Report]:
        """Runs one attempt, by way of `call_task`."""
        raise NotImplementedError

    async def transfer(self, order: m.Ship | m.Collect, entry: CopyEvent | CollectEvent) -> m.Event:
        """Moves a winner's output, and fills in the history's entry."""
        raise NotImplementedError

    def note(self, commands: Sequence[m.Command]) -> None:
        """Sees each event's commands, facts included, before the driver carries them out."""

    def failure(self, abort: m.Abort) -> Exception | None:
        """What the job fails with. None: it ends with what it has."""
        return explain.job_failure(abort, (), self.fleet.nodes)

    async def end(self, error: BaseException | None) -> None:
        """Is called once nothing runs any more, before the hosts are released."""

    def result(self) -> R:
        """Is called in the caller's thread, once the hosts are released."""
        raise NotImplementedError

    def explain(self, error: BaseException) -> BaseException:
        """What the caller gets in place of the result."""
        return error

    async def call_task(
        self,
        order: m.Order,
        settings: object,
        splits: Sequence[TaskSplit] = (),
        stream: Stream[Any] | None = None,
        partitioning: Partitioning | None = None,
        return_small: bool = False,
    ) -> Reply[Report]:
        """Asks the worker for a map or a reduce. `settings` go to the worker's program."""
        attempt = AttemptSpec(
            id=order.attempt,
            task=order.task,
            index=order.index if isinstance(order, m.RunMap) else order.partitions[0],
            partitioning=partitioning,
            settings=settings,
            return_small=return_small,
        )
        if isinstance(order, m.RunMap):
            request = Request(run_map, attempt, list(splits))
        else:
            shard = order.shard, list(order.partitions), order.producers
            request = Request(run_reduce, attempt, order.stage, *shard, order.ranges)

        node = self.fleet.nodes[order.host]
        on_progress = partial(self.progress.__setitem__, order.attempt)
        variables = node.variables_for(order.gpus)
        try:
            reply = await node.session.run(
                request, slot=True, on_progress=on_progress, stream=stream, variables=variables
            )
        except CallFailed as failure:
            # Otherwise a host could have another's file left out.
            if failure.problem.file not in {split["file"] for split in splits}:
                failure.problem = replace(failure.problem, file=None)
            raise
        finally:
            self.progress.pop(order.attempt, None)
        reply.result["counters"] = {**reply.result.get("counters", {}), **reply.counters}
        return reply


def finished(attempt: str, report: Report) -> m.TaskFinished:
    produced, consumed = m.Tally(*report["produced"]), m.Tally(*report.get("consumed", ()))
    figures: Any = {k: v for k, v in report.items() if k not in ("produced", "consumed")}
    return m.TaskFinished(attempt, produced, consumed, figures)
