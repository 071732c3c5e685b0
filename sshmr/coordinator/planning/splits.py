"""The planned input as tasks get it: sent where it is an upload, and checked before a resume."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from sshmr.coordinator.concurrency import all_of, chunks_in_thread
from sshmr.coordinator.explain import listed
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Node, on_each
from sshmr.errors import UsageError
from sshmr.job.plan import COORDINATOR, PlannedFile, Range
from sshmr.scheduler.messages import Problem
from sshmr.transport.session import CHUNK_BYTES, CallFailed, Request
from sshmr.worker import inputs
from sshmr.worker.errors import Failure
from sshmr.worker.host.discovery import check_input
from sshmr.worker.host.storage import store_files
from sshmr.worker.spec import TaskSplit

UPLOADS_AT_ONCE = 8
FILE_OVERHEAD_BYTES = 1024  # which bounds how many files one call creates


async def stage_input(
    fleet: Fleet, node: Node, name: str, files: Sequence[PlannedFile], ranges: Sequence[Range]
) -> list[TaskSplit]:
    """Returns a task's splits for one host, once those that are uploads have been sent."""

    def stored_bytes(upload: TaskSplit) -> Iterator[bytes]:
        try:
            yield from inputs.export(upload["split"], fleet.job.input_format)
        except Failure as error:
            problem = Problem(node.name, error.kind, error.message, error.details, upload["file"])
            raise CallFailed(problem) from None

    def contents(batch: dict[str, TaskSplit]) -> list[tuple[str, bytes]]:
        return [(copy, b"".join(stored_bytes(upload))) for copy, upload in batch.items()]

    async def send() -> None:
        for batch in unsent:
            if len(batch) == 1:
                [(copy, upload)] = batch.items()
                await node.session.upload(copy, chunks_in_thread(stored_bytes(upload)))
            else:
                request = Request(store_files, await asyncio.to_thread(contents, batch))
                await node.session.call(request, inline=True)

    task_splits = splits_on(node.name, name, files, ranges)
    unsent = iter(batches := _in_batches(task_splits))
    await all_of(send() for _ in range(min(UPLOADS_AT_ONCE, len(batches))))
    return task_splits


def _in_batches(task_splits: Sequence[TaskSplit]) -> list[dict[str, TaskSplit]]:
    """Groups small uploads, since a round trip for each would take longer than its bytes."""
    batches: list[dict[str, TaskSplit]] = []
    room = 0
    for task_split in task_splits:
        if copy := task_split["copy"]:
            size = task_split["split"]["file"]["size"] + FILE_OVERHEAD_BYTES
            if size > room:
                batches.append({})
                room = CHUNK_BYTES
            batches[-1][copy] = task_split
            room -= size
    return batches


async def send_job_files(node: Node, files: Mapping[str, bytes]) -> None:
    """Sends those that the host lacks. It discards its uploads when it comes back."""
    async with node.sending:
        lacking = {(node.sessions, name) for name in files} - node.job_files
        sent = (chunks_in_thread(iter([files[name]])) for _, name in lacking)
        await asyncio.gather(*map(node.session.upload, [f"uploads/{n}" for _, n in lacking], sent))
        node.job_files |= lacking


def splits_on(
    host: str, name: str, files: Sequence[PlannedFile], ranges: Sequence[Range]
) -> list[TaskSplit]:
    task_splits: list[TaskSplit] = []
    for index, (number, start, end) in enumerate(ranges):
        file = files[number]
        copy = f"uploads/{name}-{index}" if COORDINATOR in file.views else None
        split = file.split(COORDINATOR if copy else host, start, end)
        task_splits.append({"file": number, "split": split, "copy": copy})
    return task_splits


async def check_unchanged(
    fleet: Fleet, nodes: Sequence[Node], files: Sequence[PlannedFile]
) -> None:
    """Before a resume: work on the old input must not be joined to work on new input."""
    by_host: dict[str, list[inputs.InputFile]] = defaultdict(list)
    for file in files:
        for host, view in file.views.items():
            by_host[host].append(view)

    async def check(node: Node) -> list[tuple[str, str]]:
        return await fleet.ask(node, Request(check_input, by_host[node.name]))

    changed, _ = await on_each((node for node in nodes if node.name in by_host), check)
    changed["here"] = await asyncio.to_thread(check_input, None, by_host[COORDINATOR])
    if lines := [f"{host}: {p}: {why}" for host, found in changed.items() for p, why in found]:
        raise UsageError(
            "the input has changed since the job began",
            input=listed(lines),
            next=f"run the job anew, and sshmr clean {fleet.job_id}\n"
            "or resume with --allow-partial, which goes without the files that it still needs",
        )
