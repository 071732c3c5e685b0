"""The job's hosts: a worker on each, prepared for the job, and started again when it is lost."""

from __future__ import annotations

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, ValidationError, convert

from sshmr.coordinator.shuffle.job_key import EDIT_SECONDS
from sshmr.errors import HostError, HostUnreachable, LoginCutShort, SshmrError, UsageError
from sshmr.inventory import Host
from sshmr.job.payload import Payload
from sshmr.store.record import Request
from sshmr.transport import Connector
from sshmr.transport.bootstrap import NoPython, start_worker, worker_digest
from sshmr.transport.failures import UnknownKey
from sshmr.transport.link import CallFailed, Link, LinkDown, in_thread

T = TypeVar("T")
LOGINS_CUT_SHORT = 2  # fewer than would get the address banned
LAST_VISIT_SECONDS = 10
RESTART_PAUSES = (0.25, 0.5, 1.0)  # enough for an sshd to restart, and short for a dead host
MIN_SILENCE_SECONDS, MAX_SILENCE_SECONDS = 8.0, 15.0


class Machine(Struct, frozen=True):
    python: tuple[int, int, int]
    cores: Annotated[int, Meta(ge=1, le=1 << 16)]
    memory: int


class JobShape(Struct, frozen=True):
    """The job as a host loaded it. The coordinator never runs the job's code."""

    shuffles: tuple[tuple[int | None, bool], ...]
    maps_by_command: bool


class Node:
    """A host, with its latest connection."""

    link: Link
    machine: Machine
    shape: JobShape

    def __init__(self, host: Host, index: int) -> None:
        self.host = host
        self.name = host.name
        self.index = index
        self.session = 0
        self.disk = self.root = ""
        self.prepared_disk: str | None = None
        self.visited = False  # the job may have a folder there
        self.welcome = False  # a login has worked, and none was refused since

    @property
    def connected(self) -> bool:
        return self.session > 0 and not self.link.reason


async def chunks_in_thread(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
        yield chunk


def understood(reply: object, kind: type[T]) -> T:
    """A worker's reply, once it is seen to have the form that was asked for."""
    try:
        return convert(reply, kind)
    except ValidationError as error:
        raise HostError("the worker sent a malformed reply", reply=str(error)) from None


def as_error(error: LinkDown | CallFailed) -> SshmrError:
    if isinstance(error, LinkDown):
        return HostUnreachable(f"the connection was lost ({error})")
    return HostError(error.fault.message, **{"stderr": error.log[-2000:], **error.fault.details})


async def on_each(
    nodes: Iterable[Node], action: Callable[[Node], Awaitable[T]]
) -> tuple[dict[str, T], dict[str, SshmrError]]:
    """Runs an action on all hosts at once. Returns the results and the errors, by host."""

    async def attempt(node: Node) -> T | SshmrError:
        try:
            return await action(node)
        except (LinkDown, CallFailed) as error:
            return as_error(error)
        except SshmrError as error:
            return error

    named = {node.name: node for node in nodes}
    outcomes = dict(zip(named, await asyncio.gather(*map(attempt, named.values())), strict=True))
    errors = {name: error for name, error in outcomes.items() if isinstance(error, SshmrError)}
    return {
        n: result for n, result in outcomes.items() if not isinstance(result, SshmrError)
    }, errors


class Fleet:
    def __init__(self, job_id: str, request: Request, connector: Connector | None = None) -> None:
        self.job_id = job_id
        self.job = request.job
        self.cluster = request.cluster
        self.nodes = {host.name: Node(host, i) for i, host in enumerate(request.cluster.hosts)}
        self._code = request.code + worker_digest()
        self._connector = connector or Connector()
        self._silence = min(max(self.job.host_timeout, MIN_SILENCE_SECONDS), MAX_SILENCE_SECONDS)

    def slots(self, node: Node) -> int:
        return self.job.slots or node.host.slots or node.machine.cores

    def kept_folder(self, node: Node) -> str:
        return f"sshmr-output-{self.job_id}-{node.index}"

    async def attach(self, node: Node) -> None:
        """Starts a worker and opens the job's folder."""
        if node.session:
            await node.link.close()
        try:
            channel = await in_thread(
                lambda: start_worker(self._connector, node.host), lambda late: late.close()
            )
        except SshmrError as error:
            node.welcome &= isinstance(error, HostUnreachable)
            if isinstance(error, UnknownKey):
                error.details["next"] += f" {self.cluster.named_by}"
            raise
        node.welcome = True
        link = Link(node.name, channel, self._silence)
        try:
            node.machine = understood(await link.hello(), Machine)
        except BaseException as error:
            await link.close()
            if isinstance(error, LinkDown) and (stderr := channel.stderr_text().strip()):
                raise NoPython(
                    "the worker did not start",
                    stderr=stderr[-2000:],
                    next="set python in the inventory to one with its whole standard library",
                ) from None
            raise
        # Only now, so that nobody's call can come before "open".
        node.link, node.session = link, node.session + 1
        visited, node.visited = node.visited, True
        try:
            opened = await link.call(
                "open",
                job=self.job.spec(self.job_id, self._code, local=node.host.is_local),
                work_dir=node.host.work_dir,
                name=f"sshmr-{self.job_id}-{node.index}",
                lease=2 * self._silence,
            )
        except CallFailed:
            node.visited = visited
            await link.close()
            raise
        node.disk, node.root = str(opened.result["disk"]), str(opened.result["root"])

    async def enlist(self, node: Node, payload: Payload) -> None:
        """Makes a host ready to run tasks."""
        await self.attach(node)
        if node.prepared_disk == node.disk:
            return
        needed = self.job.python_version
        if needed and node.machine.python[:2] != needed:
            raise UsageError(
                "functions from Python {}.{} cannot run under Python {}.{}".format(
                    *needed, *node.machine.python[:2]
                ),
                next="put them in a job file, which travels as source, or set python in the "
                "inventory to the same version",
            )
        name = f"code-{random.getrandbits(48):x}"
        if payload.files:
            await node.link.upload(f"uploads/{name}", chunks_in_thread(payload.chunks()))
        files = [file[:3] for file in payload.files]
        try:
            reply = await node.link.call(
                "task.prepare.prepare", name=name, files=files, timeout=self.job.task_timeout
            )
        except CallFailed as failure:
            error = as_error(failure)
            if failure.fault.kind != "disk-full":
                error = UsageError(error.message, **error.details)
            raise error from None
        node.shape, node.prepared_disk = understood(reply.result, JobShape), node.disk

    async def regain(self, node: Node, payload: Payload) -> None:
        """Tries until the host is back. A login that was refused is not tried again."""
        pause, cut_short = 0.1, 0
        while True:
            try:
                with suppress(HostUnreachable, LinkDown):
                    return await self.enlist(node, payload)
            except LoginCutShort:
                # A host that is restarting does this, but so may one that refuses the login.
                if (cut_short := cut_short + 1) > LOGINS_CUT_SHORT:
                    raise
            await asyncio.sleep(random.uniform(pause, 2 * pause))
            pause = min(2 * pause, 2)

    async def release(self, remove: bool, remove_kept: bool = False) -> tuple[str, ...]:
        """Ends every worker. Returns the hosts that may still hold the job's folder or key."""
        keyed = self.cluster.peer_auth == "job-key"

        async def tidy(node: Node) -> None:
            await node.link.call("stop")
            if keyed:
                await node.link.call("shuffle.job_key.revoke", timeout=EDIT_SECONDS)
            if remove:
                kept = self.kept_folder(node) if remove_kept else None
                await node.link.call("task.prepare.remove", kept=kept)
                node.visited = False

        async def revisit(node: Node) -> None:
            for pause in RESTART_PAUSES:
                with suppress(HostUnreachable, LinkDown):
                    return await self.attach(node)
                await asyncio.sleep(pause)
            await self.attach(node)

        async def leave(node: Node) -> None:
            try:
                if node.connected:
                    node.link.on_down = lambda: None
                    with suppress(LinkDown, CallFailed):
                        return await tidy(node)
                # A job does not wait for a host that is away with its work done.
                if node.visited and node.welcome and (remove or keyed):
                    with suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(revisit(node), LAST_VISIT_SECONDS)
                        await tidy(node)
            finally:
                if node.session:
                    await node.link.close()

        await on_each(self.nodes.values(), leave)
        return tuple(name for name, node in self.nodes.items() if node.visited)


class Background:
    """Side work that must not outlive the job, and whose failure on a host matters to nobody."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Future[Any]] = set()

    def start(self, work: Awaitable[object]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Future[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            with suppress(LinkDown, CallFailed):
                task.result()

    async def stop(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
