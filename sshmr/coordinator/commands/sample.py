"""`--sample`: each host maps a few records, and one host takes them all through the rest."""

import asyncio
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from sshmr.coordinator.concurrency import chunks_in_thread
from sshmr.coordinator.explain import folded
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.lifecycle import open_job
from sshmr.coordinator.nodes import Node, on_each
from sshmr.coordinator.planning.splits import splits_on
from sshmr.coordinator.planning.steps import StepsJob
from sshmr.errors import HostError, SshmrError, failures_as
from sshmr.inventory import Cluster
from sshmr.job.options import Job
from sshmr.job.plan import Plan, Range
from sshmr.transport.link import in_thread
from sshmr.transport.session import Request, Stream
from sshmr.worker import inputs
from sshmr.worker.errors import Failure
from sshmr.worker.runtime import debugger
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.sample import SampleReport, ViewReport, map_sample, reduce_sample

SPARE_FILES = 20  # beyond one for each record, for files that turn out to hold none
READ_AHEAD_BYTES = 2 << 20

# Shows the text, and if told to, waits for a line. It gives nothing at the end of the input.
Terminal = Callable[[str, bool], bytes]


@dataclass
class Rehearsal:
    plan: Plan
    mapped: dict[str, list[ViewReport]] = field(default_factory=dict)  # by host
    reduced: list[ViewReport] = field(default_factory=list)
    logs: list[tuple[str, str]] = field(default_factory=list)  # hosts, with their stderr
    counters: Counter[str] = field(default_factory=Counter)
    error: SshmrError | None = None


def rehearse(job: Job, cluster: Cluster, limit: int, terminal: Terminal) -> Rehearsal:
    """On this machine, `breakpoint()` in the job's code talks to the terminal."""
    is_local = [host.is_local for host in cluster.hosts] == [True]
    if is_local and "PYTHONBREAKPOINT" not in {*os.environ, *job.env}:
        hook = f"{debugger.__name__}.{debugger.set_trace.__name__}"
        job = replace(job, env={**job.env, "PYTHONBREAKPOINT": hook})
    job = replace(job, output=None, keep_remote=False, incremental=False)
    job.check_input(cluster)
    with open_job(cluster, job) as fleet:
        return fleet.run(lambda: _rehearse(fleet, limit, terminal if is_local else None))


async def _rehearse(fleet: Fleet, limit: int, terminal: Terminal | None) -> Rehearsal:
    steps = StepsJob(fleet)
    steps.compares_copies = False  # which would read all the input for the sake of a few records
    rehearsal = Rehearsal(await steps.set_up_and_plan())
    present = [fleet.nodes[name] for name in rehearsal.plan.slots]
    shares = _share_out(rehearsal.plan, limit)
    reducer = present[0]
    runs: list[list[Any]] = []

    async def run(
        node: Node, request: Request[SampleReport], views: list[ViewReport]
    ) -> SampleReport:
        async def answer(prompt: debugger.Prompt) -> None:
            assert terminal
            line = await in_thread(lambda: terminal(prompt["text"], prompt["wants_line"]))
            if prompt["wants_line"]:
                await node.session.call(Request(debugger.give_line, line), inline=True)

        stream = Stream(debugger.Prompt, answer) if terminal else None
        reply = await node.session.run(request, stream=stream)
        views += reply.result["views"]
        rehearsal.counters.update(reply.counters)
        if reply.log:
            rehearsal.logs.append((node.name, reply.log))
        if failure := reply.result["failure"]:
            raise HostError(failure[0], **failure[1])
        return reply.result

    async def map_on(node: Node) -> None:
        splits = await _stage(fleet.job, node, rehearsal.plan, shares[node.name], limit)
        request = Request(map_sample, "sample", splits, limit)
        if written := (await run(node, request, rehearsal.mapped[node.name]))["runs"]:
            path, size = f"inbox/sample-{node.index}", sum(run[1] for run in written)
            async with aclosing(node.session.download("outbox/sample", size)) as data:
                await reducer.session.upload(path, data)
            runs.extend([path, *run] for run in written)

    mappers = [node for node in present if node.name in shares] or [reducer]
    rehearsal.mapped = {node.name: [] for node in mappers}
    _, errors = await on_each(mappers, map_on)
    if not errors and rehearsal.plan.shuffles:
        rest = Request(reduce_sample, "rest", runs)
        _, errors = await on_each([reducer], lambda node: run(node, rest, rehearsal.reduced))
    rehearsal.error = folded(errors) if errors else None
    return rehearsal


def _share_out(plan: Plan, limit: int) -> dict[str, list[int]]:
    """The files whose first records each host takes. No file goes to two."""
    shares: dict[str, list[int]] = defaultdict(list)
    for number, file in enumerate(plan.files):
        if file.first["size"]:
            holders = file.hosts or tuple(plan.slots)
            shares[holders[number % len(holders)]].append(number)
    return defaultdict(list, {host: found[: limit + SPARE_FILES] for host, found in shares.items()})


async def _stage(job: Job, node: Node, plan: Plan, files: list[int], limit: int) -> list[TaskSplit]:
    """Returns a host's splits. Of an upload only the start is sent, even if it cannot be split."""
    ranges = [Range(number, 0, plan.files[number].first["size"]) for number in files]
    readings = splits_on(node.name, "sample", plan.files, ranges)
    for count, reading in enumerate(readings, 1):
        if copy := reading["copy"]:
            records, size = await asyncio.to_thread(_measure, reading["split"], job, limit)
            await node.session.upload(copy, chunks_in_thread(_head(reading["split"], job, size)))
            if (limit := limit - records) <= 0:
                return readings[:count]
    return readings


def _measure(split: inputs.Split, job: Job, limit: int) -> tuple[int, int]:
    """Reads at least `limit` records, and returns how many, with the stored bytes they took."""
    reader = inputs.SplitReader(split, job.input_format)
    # The host meets the same fault, and reports it as the job would.
    with suppress(Failure), closing(reader.blocks()) as blocks:
        for _ in blocks:
            if reader.records >= limit and not reader.format.whole_file:
                break
    return reader.records, reader.bytes_read


def _head(split: inputs.Split, job: Job, size: int) -> Iterator[bytes]:
    left = size + READ_AHEAD_BYTES
    with failures_as(HostError), closing(inputs.export(split, job.input_format)) as chunks:
        for chunk in chunks:
            yield chunk
            if (left := left - len(chunk)) <= 0:
                return
