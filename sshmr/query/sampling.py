"""Has the hosts look into a table's files, each into its own."""

import asyncio
import os
import tempfile
from collections.abc import Sequence

from sshmr.coordinator.explain import on_hosts
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import as_error
from sshmr.errors import HostError, UnreadableInput
from sshmr.job.plan import COORDINATOR, PlannedFile, Range
from sshmr.transport.link import LinkDown
from sshmr.transport.session import CallFailed
from sshmr.worker.errors import BadInput, Failure
from sshmr.worker.inputs import Split
from sshmr.worker.runtime.calls import Request
from sshmr.worker.sql.inference import by_key
from sshmr.worker.sql.sample import Sample, SampleSpec, sample, sample_on_host


def by_holder(files: Sequence[PlannedFile]) -> list[list[Range]]:
    """Returns the files of each host, whole."""
    wholes = ((next(iter(f.views)), Range(n, 0, f.first["size"])) for n, f in enumerate(files))
    return list(by_key(wholes).values())


async def take_samples(
    fleet: Fleet, spec: SampleSpec, files: Sequence[PlannedFile], groups: Sequence[Sequence[Range]]
) -> list[Sample]:
    """Returns one for each group of ranges, which must all have the same holder."""
    slots: dict[str, asyncio.Semaphore] = {}

    async def take(ranges: Sequence[Range]) -> Sample:
        host = next(iter(files[ranges[0].file].views))
        splits = [Split(file=files[r.file].views[host], start=r.start, end=r.end) for r in ranges]
        count = 1 if host == COORDINATOR else fleet.slots(fleet.nodes[host])
        async with slots.setdefault(host, asyncio.Semaphore(count)):
            if host == COORDINATOR:
                return await asyncio.to_thread(_sample_here, spec, splits, fleet.job.memory)
            return await _sample_there(fleet, host, spec, splits)

    pending = [asyncio.ensure_future(take(ranges)) for ranges in groups]
    try:
        return [await one for one in pending]
    finally:
        for one in pending:
            one.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


def _sample_here(spec: SampleSpec, splits: list[Split], memory: int) -> Sample:
    try:
        with tempfile.TemporaryDirectory(prefix="sshmr-sample-") as folder:
            return sample(spec, splits, folder, memory)
    except Failure as failure:
        raise UnreadableInput(failure.message, **failure.details) from None


async def _sample_there(fleet: Fleet, host: str, spec: SampleSpec, splits: list[Split]) -> Sample:
    async def take() -> Sample:
        request = Request(sample_on_host, f"sample-{os.urandom(6).hex()}", spec, splits)
        return (await fleet.nodes[host].session.run(request, slot=True)).result

    try:
        return await fleet.with_retries(fleet.nodes[host], take)
    except (CallFailed, LinkDown) as failure:
        is_input = isinstance(failure, CallFailed) and failure.problem.kind == BadInput.kind
        error = as_error(failure)
        kind = UnreadableInput if is_input else HostError
        raise kind(error.message + on_hosts([host]), **error.details) from None
