"""Compares what a job's tasks need with what a host has."""

from sshmr.coordinator.nodes import Node
from sshmr.errors import HostError
from sshmr.job.options import Job
from sshmr.scheduler.capacity import Account
from sshmr.wording import counted, size
from sshmr.worker.host.equipment import survey
from sshmr.worker.runtime.calls import Request


class TooSmall(HostError):
    """The host could never run one of the job's tasks."""


async def equip(node: Node, job: Job, account: Account, attended: list[str]) -> None:
    """Notes the GPUs and the memory that the job may use there, or raises TooSmall."""
    found = await node.session.call(Request(survey, bool(job.gpus), attended))
    named, slots = node.host.gpus, job.slots or node.host.slots or node.machine.cores
    usable = [
        g for g in found["gpus"] if (not g["is_taken"] if named is None else g["index"] in named)
    ]
    node.gpus, node.gpu_order = tuple(gpu["id"] for gpu in usable), found["order"]
    if named and not found["knows_gpus"]:
        node.gpus = tuple(map(str, named))
    if not account.ram:  # or the client's own tasks would count as another's
        account.all_ram = node.host.ram or found["free_memory"]
    cpus, gpus, ram = job.cpus or 1, job.gpus or 0, job.ram or 0
    if cpus > slots or gpus > len(node.gpus) or ram > account.all_ram:
        taken = sum(gpu["is_taken"] for gpu in found["gpus"] if gpu not in usable)
        raise TooSmall(
            f"a task needs {_words(cpus, gpus, ram)}, and the host has "
            + _words(slots, len(node.gpus) if gpus else None, account.all_ram * bool(ram)),
            note=f"other users or detached sweeps are on {counted(taken, 'GPU')}" if taken else "",
            next="ask for less, or set slots, gpus or ram in the inventory",
        )


def _words(cpus: int, gpus: int | None, ram: int) -> str:
    parts = counted(cpus, "core"), gpus is not None and counted(gpus, "GPU"), ram and size(ram)
    return ", ".join(str(part) for part in parts if part)
