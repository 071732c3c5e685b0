"""Has a host run a --source command, whose output is then one of its own files."""

from __future__ import annotations

from sshmr.coordinator.explain import tail
from sshmr.coordinator.fleet import Fleet, Node
from sshmr.transport.session import CallFailed, Reply
from sshmr.worker.inputs import InputFile, InputFormat
from sshmr.worker.runtime.calls import Request


async def read_source(
    fleet: Fleet, node: Node, command: str, input_format: InputFormat | None = None
) -> Reply[InputFile]:
    """Raises CallFailed, with the command's stderr. The format is the job's unless given."""
    from sshmr.worker.host.sources import run_source

    job = fleet.job
    data_dir = job.directory if node.host.is_local else node.host.data_dir
    return await node.session.run(
        Request(run_source, command, data_dir, input_format or job.input_format)
    )


def failure_reason(failure: CallFailed) -> str:
    """In one line, for a job that goes on without the command's output."""
    problem = failure.problem
    causes = problem.message, problem.details.get("status"), tail(failure.log).replace("\n", " ")
    return ": ".join(filter(None, causes))
