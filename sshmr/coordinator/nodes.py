"""A host as one job sees it, and a way to act on many at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from sshmr.errors import HostError, HostUnreachable, SshmrError
from sshmr.inventory import Host
from sshmr.job.options import Job
from sshmr.scheduler.capacity import Account
from sshmr.transport.link import Machine
from sshmr.transport.session import CallFailed, LinkDown, Request, Session
from sshmr.wording import counted, size
from sshmr.worker.host.equipment import survey
from sshmr.worker.task.program import JobShape

T = TypeVar("T")
HOST_FAULTS = (LinkDown, CallFailed, SshmrError)


class TooSmall(HostError):
    """The host could never run one of the job's tasks."""


class Node:
    """A host, with the job's latest session there."""

    session: Session
    shape: JobShape

    def __init__(self, host: Host, index: int, job: Job) -> None:
        self.host, self.name, self.index, self._job = host, host.name, index, job
        self.sessions = 0  # how many were opened
        self.disk = self.root = ""
        self.error: SshmrError | None = None  # why it cannot be used now
        self.prepared_disk: str | None = None
        self.job_files: set[tuple[int, str]] = set()  # that it was sent, each with its session
        self.sending = asyncio.Lock()  # held while those are sent
        self.returning = asyncio.Lock()  # held while it is waited for, before the scheduler runs
        self.queuing = asyncio.Lock()  # held while such earlier work waits for a slot
        self.opened = asyncio.Event()  # `machine`, `disk` and `root` are this session's
        self.gpus: tuple[str, ...] = ()  # that the job may use
        self.gpu_order = ""
        self.held_cpus = 0  # by detached sweeps that the client does not attend
        self.is_set_up = False
        self.gets_packages = True  # a new query sends its DuckDB only where that pays
        self.may_have_folder = False
        self.accepts_login = False  # one has worked, and none was refused since

    @property
    def machine(self) -> Machine:
        assert self.session.link.machine
        return self.session.link.machine

    @property
    def slots(self) -> int:
        return (self._job.slots or self.host.slots or self.machine.cores) - self.held_cpus

    def variables_for(self, gpus: tuple[str, ...]) -> dict[str, str]:
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "CUDA_DEVICE_ORDER": self.gpu_order}
        return variables if gpus else {}

    @property
    def connected(self) -> bool:
        return self.sessions > 0 and not self.session.reason

    async def equip(self, job: Job, account: Account, attended: list[str]) -> None:
        """Notes the GPUs and the memory that the job may use here, or raises TooSmall."""
        found = await self.session.call(Request(survey, bool(job.gpus), attended))
        self.held_cpus, held_ram, held_gpus = found["detached"]
        named, slots = self.host.gpus, max(0, self.slots)
        free = [gpu for gpu in found["gpus"] if not gpu["is_taken"]]
        usable = free if named is None else [gpu for gpu in found["gpus"] if gpu["index"] in named]
        ids = [gpu["id"] for gpu in usable] if found["knows_gpus"] else map(str, named or ())
        self.gpus = tuple(one for one in ids if one not in held_gpus)
        self.gpu_order = found["order"]
        if not account.ram:  # or the client's own tasks would count as another's
            left = self.host.ram - held_ram if self.host.ram else found["free_memory"]
            account.all_ram = max(0, left)
        cpus, gpus, ram = job.cpus or 1, job.gpus or 0, job.ram or 0
        if cpus > slots or gpus > len(self.gpus) or ram > account.all_ram:
            taken = sum(gpu["is_taken"] for gpu in found["gpus"] if gpu not in usable)
            note = f"other users or detached sweeps are on {counted(taken, 'GPU')}" if taken else ""
            raise TooSmall(
                f"a task needs {_words(cpus, gpus, ram)}, and the host has "
                + _words(slots, len(self.gpus) if gpus else None, account.all_ram * bool(ram)),
                note=note,
                detached="a sweep holds part of it, until sshmr clean" if self.held_cpus else "",
                next="ask for less, or set slots, gpus or ram in the inventory",
            )


def _words(cpus: int, gpus: int | None, ram: int) -> str:
    parts = counted(cpus, "core"), gpus is not None and counted(gpus, "GPU"), ram and size(ram)
    return ", ".join(str(part) for part in parts if part)


Action = Callable[[Node], Awaitable[object]]


def as_error(error: LinkDown | CallFailed | SshmrError) -> SshmrError:
    if isinstance(error, LinkDown):
        return HostUnreachable(f"the connection was lost ({error})")
    if isinstance(error, CallFailed):
        details = {"stderr": error.log[-2000:], **error.problem.details}
        return HostError(error.problem.message, **details)
    return error


async def on_each(
    nodes: Iterable[Node], action: Callable[[Node], Awaitable[T]]
) -> tuple[dict[str, T], dict[str, SshmrError]]:
    """Runs an action on all hosts at once. Returns the results and the errors, by host."""

    async def attempt(node: Node) -> tuple[str, T | SshmrError]:
        try:
            return node.name, await action(node)
        except HOST_FAULTS as error:
            return node.name, as_error(error)

    outcomes = await asyncio.gather(*map(attempt, nodes))
    errors = {name: one for name, one in outcomes if isinstance(one, SshmrError)}
    return {name: one for name, one in outcomes if not isinstance(one, SshmrError)}, errors
