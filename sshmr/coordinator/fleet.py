"""One job's view of the hosts: a session on each, prepared for the job and reopened when lost."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from sshmr.coordinator.client import Client
from sshmr.coordinator.concurrency import chunks_in_thread, to_the_end
from sshmr.coordinator.explain import folded
from sshmr.coordinator.nodes import Action, Node, TooSmall, as_error, on_each
from sshmr.errors import HostUnreachable, LoginCutShort, SshmrError, UsageError
from sshmr.inventory import LOCAL
from sshmr.job.payload import Payload
from sshmr.job.plan import HERE
from sshmr.scheduler.capacity import Claim
from sshmr.scheduler.messages import Needs
from sshmr.store.hosts import note_caches
from sshmr.store.record import JobRecord, Status
from sshmr.transport.bootstrap import NoPython, worker_digest
from sshmr.transport.link import Link, cancel_all
from sshmr.transport.session import CallFailed, LinkDown, Request, Session
from sshmr.worker.errors import Failure
from sshmr.worker.host.prepare import prepare, remove_job
from sshmr.worker.host.storage import discard
from sshmr.worker.openssh import pauses
from sshmr.worker.task.program import JobShape

if TYPE_CHECKING:
    from sshmr.coordinator.packages import Packages

T = TypeVar("T")

LOGINS_CUT_SHORT = 2  # fewer than would get the address banned
FAILED_RETURNS = 6  # about ten seconds of tries
LAST_LOGIN_SECONDS = 10
RESTART_SECONDS = 1.5  # enough for an sshd to restart, and short for a dead host
SMALL_PAYLOAD_BYTES = 2 << 20  # travels in the request that unpacks it
BRIEF_SECONDS = 5  # a job this short has written too little for its removal to need a fork
NEAR_SECONDS = 0.02  # a round trip that nobody notices


class Fleet:
    def __init__(self, client: Client, record: JobRecord, earlier: Status | None = None) -> None:
        """`earlier` says how the job's last run ended, where there was one."""
        self.client, self.record, self.job_id = client, record, record.id
        self.job, self.cluster = record.request.job, record.request.cluster
        self.nodes = {h.name: Node(h, i, self.job) for i, h in enumerate(record.request.workers)}
        for name in earlier.unclean if earlier else ():
            self.nodes[name].may_have_folder = True
        self.status = earlier  # for the record in the end. None: it is kept only for leftovers
        # What becomes of the job's data when the hosts are released.
        self.keeps_folders = False
        self.keeps_parts = True
        self.on_set_up: Callable[[], None] = lambda: None
        self.packages: Packages | None = None
        if self.job.packages or self.job.requires_python:
            from sshmr.coordinator import packages

            self.packages = packages.Packages(client, record)

    @cached_property
    def payload(self) -> Payload:
        return Payload(self.job)

    @property
    def unclean(self) -> tuple[str, ...]:
        """The hosts that may still hold the job's folder or key."""
        return tuple(name for name, node in self.nodes.items() if node.may_have_folder)

    def save_status(self, status: Status) -> None:
        self.status = replace(status, unclean=self.unclean)
        self.record.save("status", self.status)
        if not status.resumable:
            self.record.remove_data()

    def kept_folder(self, node: Node) -> str:
        return f"sshmr-output-{self.job_id}-{node.index}"

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Does the work on the client's loop, and then releases the hosts, however it ended."""

        async def borrow() -> T:
            try:
                return await work()
            finally:
                await to_the_end(self.release())

        return self.client.run_on_loop(borrow)

    async def attach(self, node: Node, *actions: Action) -> None:
        """Opens the job's folder. The actions' first calls go out with that request."""
        while True:
            if node.sessions:
                node.session.close()
            try:
                link = await self.client.link_to(node.host, self.job.host_timeout)
            except SshmrError as error:
                node.accepts_login &= isinstance(error, HostUnreachable)
                raise
            node.accepts_login = True
            was_open = link.machine is not None
            try:
                return await self._open(node, link, actions)
            except LinkDown:
                if not link.machine and (stderr := link.channel.stderr_text().strip()):
                    raise NoPython(
                        "the worker did not start",
                        stderr=stderr[-2000:],
                        next="set python in the inventory to one with its whole standard library",
                    ) from None
                # A link from an earlier job may have died unnoticed, as when its host rebooted.
                if not (was_open and link.reason):
                    raise

    async def _open(self, node: Node, link: Link, actions: Iterable[Action]) -> None:
        code = self.record.request.code + worker_digest() if self.job.incremental else ""
        folder = f"sshmr-{self.job_id}-{node.index}"
        spec = self.job.spec(self.job_id, code, node.host, folder)
        node.session = session = Session(link, spec, self.job.task_timeout)
        node.sessions += 1
        node.opened.clear()
        had_folder, node.may_have_folder = node.may_have_folder, True
        others = [asyncio.ensure_future(action(node)) for action in actions]
        try:
            try:
                opened = await session.opened()
            except (CallFailed, LinkDown) as error:
                if isinstance(error, CallFailed) or not link.machine:
                    node.may_have_folder = had_folder
                session.close()
                raise
            node.disk, node.root = opened.disk, opened.root
            node.opened.set()
            for other in others:
                await other
        finally:
            await cancel_all(others)

    async def set_up_all(
        self,
        names: Iterable[str],
        actions: Sequence[Action],
        may_lack: bool,
        can_wait: bool = False,
    ) -> tuple[list[Node], dict[str, SshmrError]]:
        """Returns the hosts that are ready, and why the others are absent, or raises.

        A job that `may_lack` hosts still needs one, unless it `can_wait` for those that are away.
        """
        nodes = [self.nodes[name] for name in names]
        _, absent = await on_each(nodes, lambda node: self.set_up(node, *actions))
        self.on_set_up()
        for name, why in absent.items():
            self.nodes[name].error = why
        if misused := {name: e for name, e in absent.items() if isinstance(e, UsageError)}:
            raise folded(misused)
        present = [node for node in nodes if node.name not in absent]
        small = {name: e for name, e in absent.items() if isinstance(e, TooSmall)}
        if small and len(small) == len(nodes):
            refusal = folded(small)
            raise UsageError(refusal.message, **refusal.details)
        if not self.job.reads_hosts:  # so the others can do all of it
            absent = {name: error for name, error in absent.items() if name not in small}
        is_hopeful = can_wait and any(isinstance(e, HostUnreachable) for e in absent.values())
        if absent and not (may_lack and (present or is_hopeful)):
            raise self.lacking(absent)
        return present, absent

    def lacking(self, absent: Mapping[str, SshmrError]) -> SshmrError:
        """The error of a job that cannot start without these hosts."""
        error = folded(absent)
        if not self.job.allow_partial and absent.keys().isdisjoint([LOCAL, HERE]):
            error.advise("with --allow-partial, a job goes on with the hosts that it can use")
        return error

    async def set_up(self, node: Node, *actions: Action) -> None:
        """Makes a host ready to run tasks. One that drops out meanwhile is waited for."""
        try:
            await self._try_to_set_up(node, actions)
        except LinkDown:
            if not node.session.link.machine:  # it never was up, so a wait is unlikely to help
                raise
            await self.regain(node, actions, self.job.host_timeout)

    async def _try_to_set_up(self, node: Node, actions: Sequence[Action]) -> None:
        node.is_set_up = False
        if self.job.incremental:
            note_caches([node.host])

        async def prepare_host(node: Node) -> None:
            if self.job.cpus or self.job.gpus or self.job.ram:
                await node.equip(self.job, self.client.capacity[node.name], [*self.client.jobs])
            if node.prepared_disk:
                await node.opened.wait()
                if node.prepared_disk == node.disk:
                    return
            node.shape = await self._prepare(node, self.payload)
            await node.opened.wait()
            node.prepared_disk = node.disk

        async def install_first(node: Node) -> None:
            assert self.packages
            await self.packages.install(node)
            for action in (prepare_host, *actions):
                await action(node)

        if self.packages is None:
            await self.attach(node, prepare_host, *actions)
        elif not node.gets_packages:
            await self.attach(node, self.packages.find_engine, prepare_host, *actions)
        else:
            with self.packages.awaiting(node):
                await self.attach(node, install_first)
        node.is_set_up = True

    async def with_retries(self, node: Node, call: Callable[[], Awaitable[T]]) -> T:
        """For work that comes before the scheduler, and may be killed or cut off as a task may."""
        was_ready = node.is_set_up  # otherwise `set_up` waits for the host, and starts over
        for _ in range(self.job.retries):
            try:
                return await call()
            except CallFailed as failure:
                if failure.problem.kind != Failure.kind:
                    raise
            except LinkDown:
                if not was_ready:
                    raise
                async with node.returning:
                    if not node.connected:
                        await self.regain(node, patience=self.job.host_timeout)
        return await call()

    async def ask(self, node: Node, request: Request[T]) -> T:
        """For a request that only reads, and so can be made again."""
        return await self.with_retries(node, lambda: node.session.call(request))

    async def ask_each(self, requests: Mapping[str, Request[T]]) -> dict[str, T]:
        """Asks the hosts that the keys name, all at once. Raises if any cannot answer."""
        nodes = (node for node in self.nodes.values() if node.name in requests)
        answers, errors = await on_each(nodes, lambda node: self.ask(node, requests[node.name]))
        if errors:
            raise folded(errors)
        return answers

    @asynccontextmanager
    async def slot(self, node: Node) -> AsyncIterator[None]:
        """Holds one of the host's slots, for work that comes before the scheduler."""
        await node.opened.wait()
        account, turn = self.client.capacity[node.name], asyncio.Event()
        claim = Claim(f"planning-{id(turn)}", node.slots, Needs())
        self.client.jobs[claim.job] = lambda _: turn.set()
        try:
            async with node.queuing:
                while not account.admits(claim):
                    self.client.wake(account.set_waiting(claim, True), node.name)
                    turn.clear()
                    await turn.wait()
                account.take(claim)
            self.client.wake(account.set_waiting(claim, False), node.name)
            yield
        finally:
            if claim.held:
                account.give_back(claim, ())
            del self.client.jobs[claim.job]
            self.client.wake(account.set_waiting(claim, False), node.name)

    async def _prepare(self, node: Node, payload: Payload) -> JobShape:
        async def send() -> JobShape:
            name, content = f"code-{random.getrandbits(48):x}", None
            project, rest = [
                await self.client.kept[digest](node.name) if digest in self.client.kept else ""
                for digest in (self.job.project, payload.rest_digest)
            ]
            sent = payload.files[: 1 if rest else None]
            if sum(file.size for file in sent) <= SMALL_PAYLOAD_BYTES:
                content = b"".join(payload.chunks(sent)) if rest else payload.content
            else:
                await node.session.upload(f"uploads/{name}", chunks_in_thread(payload.chunks(sent)))
            files = [file[:3] for file in payload.files]
            request = Request(prepare, name, files, content, project, rest)
            return (await node.session.run(request, slot=True)).result

        try:
            return await self.with_retries(node, send)
        except CallFailed as failure:
            if failure.problem.kind == "disk-full":
                raise as_error(failure) from None
            raise UsageError(failure.problem.message, **as_error(failure).details) from None

    async def regain(
        self, node: Node, actions: Sequence[Action] = (), patience: float = math.inf
    ) -> None:
        """Tries until the host is back. A login that was refused is not tried again."""
        cut_short = failures = 0
        reason = node.session.reason if node.sessions else None
        for pause in pauses(patience=patience):
            try:
                with suppress(HostUnreachable, LinkDown):
                    return await self._try_to_set_up(node, actions)
            except LoginCutShort:
                # A host that is restarting does this, but so may one that refuses the login.
                if (cut_short := cut_short + 1) > LOGINS_CUT_SHORT:
                    raise
            except (CallFailed, SshmrError):
                # Whatever wiped the job's folder may still be at work. This costs no login.
                is_logged_in = node.sessions and not node.session.link.reason
                if not is_logged_in or (failures := failures + 1) > FAILED_RETURNS:
                    raise
            await asyncio.sleep(pause)
        node.accepts_login = False  # so that nothing waits for it a second time
        raise LinkDown(reason)

    async def release(self) -> None:
        """Ends the job's work on every host, and removes what is not to be kept."""
        await on_each(self.nodes.values(), self._leave)

    async def _leave(self, node: Node) -> None:
        is_far = node.connected and node.session.round_trip > NEAR_SECONDS
        if is_far and self.client.lasting and not self.job.detach:
            # The caller need not wait: this worker removes the folder even if the link is cut.
            self.client.background.start(self._tidy(node))
            node.may_have_folder = False
            return
        if node.connected:
            with suppress(LinkDown, CallFailed):
                return await self._tidy(node)
        # A job does not wait long for a host that is away with its work done.
        needed = not self.keeps_folders or self.cluster.peer_auth == "job-key"
        if node.may_have_folder and node.accepts_login and needed:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._reattach(node), LAST_LOGIN_SECONDS)
                await self._tidy(node)

    async def _reattach(self, node: Node) -> None:
        for pause in pauses(0.2, 0.5, RESTART_SECONDS):
            with suppress(HostUnreachable, LinkDown):
                return await self.attach(node)
            await asyncio.sleep(pause)
        await self.attach(node)

    async def _tidy(self, node: Node) -> None:
        session = node.session
        session.on_down = lambda: None
        session.stop()
        try:
            if self.cluster.peer_auth == "job-key" and not node.host.is_local:
                from sshmr.coordinator.shuffle.routes import revoke_at

                await revoke_at(session)
            if self.keeps_folders:
                await session.call(Request(discard, []), inline=True)  # answered once all has ended
            else:
                kept = None if self.keeps_parts else self.kept_folder(node)
                is_brief = time.monotonic() - session.began < BRIEF_SECONDS
                inline = is_brief and not self.job.incremental
                await session.call(Request(remove_job, kept), inline=inline, timeout=0)
                node.may_have_folder = False
        finally:
            session.close()
