"""A client owns the event loop, the connections to a cluster's workers, and their slots."""

import asyncio
import atexit
import os
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TypeVar

from sshmr.coordinator.concurrency import Background, LoopThread
from sshmr.coordinator.explain import folded
from sshmr.errors import SshmrError, UsageError
from sshmr.inventory import Cluster, Host
from sshmr.scheduler.capacity import Capacity
from sshmr.scheduler.messages import Event, SlotFreed
from sshmr.store.record import jobs_folder
from sshmr.transport.bootstrap import reach_python, worker_code
from sshmr.transport.channel import Channel
from sshmr.transport.connector import Connector, allow_descriptors
from sshmr.transport.failures import UnknownKey
from sshmr.transport.link import HEARTBEAT, Link, cancel_all, in_thread

T = TypeVar("T")
MIN_SILENCE_SECONDS, MAX_SILENCE_SECONDS = 8.0, 15.0
BEAT_SECONDS = 3  # a worker waits for twice the silence
MAX_TURNS, QUEUE_SECONDS = 32, 0.1
# The first hosts get bytecode. The others wait to see it arrive quickly, or else get source.
FIRST_HOSTS, QUICK_SECONDS, QUICK_BYTES_PER_SECOND = 3, 0.25, 4 << 20


class Client(AbstractContextManager["Client"]):
    def __init__(
        self, cluster: Cluster, *, accept_new: bool = False, lasting: bool = False
    ) -> None:
        """A `lasting` client serves many jobs. They leave nothing on the hosts to be resumed."""
        self.cluster, self.lasting = cluster, lasting
        self.capacity = Capacity()
        self.jobs: dict[str, Callable[[Event], None]] = {}  # how to reach each running scheduler
        self.background = Background()  # what may go on after its job has returned
        # By digest: sends a host a file that many jobs use if it lacks it, and returns its path.
        self.kept: dict[str, Callable[[str], Awaitable[str]]] = {}
        self.on_close: list[Callable[[], Awaitable[None]]] = []
        self._connector = Connector(jobs_folder().with_name("logins"), accept_new)
        self._queue, self._turns = asyncio.Lock(), asyncio.Semaphore(MAX_TURNS)
        self._first, self._is_quick = threading.Semaphore(FIRST_HOSTS), threading.Event()
        self._links: dict[str, Link] = {}
        self._logins: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._loop = LoopThread()
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, name="sshmr-heartbeats", daemon=True).start()
        self._closed = False
        self._pid = os.getpid()
        if lasting:
            atexit.register(self.close)

    def __exit__(self, *_: object) -> None:
        self.close()

    def run_on_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        """Blocks until the work is done. Any thread may call it."""
        self.check_usable()
        return self._loop.run(work)

    def check_usable(self) -> None:
        if self._closed:
            raise UsageError("the client is closed", next="open another with sshmr.connect")
        if self._pid != os.getpid():  # a fork copies the connections, but not their threads
            raise UsageError(
                "the client belongs to the process that connected, and this is a fork of it",
                next="call sshmr.connect in this process",
            )

    def log_in(self, timeout: float) -> None:
        """Starts the workers ahead of the first job. Each job tries again a host that fails."""
        hosts = self.cluster.hosts
        logins = (self.link_to(host, timeout) for host in hosts)
        outcomes = self.run_on_loop(lambda: asyncio.gather(*logins, return_exceptions=True))
        pairs = zip(hosts, outcomes, strict=True)
        errors = {host.name: one for host, one in pairs if isinstance(one, SshmrError)}
        if len(errors) == len(hosts):
            raise folded(errors)

    def count_slots(self, each: int | None) -> int:
        """Adds up the hosts' slots. One that has not told its cores yet counts as one."""
        cores = {name: link.machine.cores for name, link in self._links.items() if link.machine}
        return sum(each or h.slots or cores.get(h.name, 1) for h in self.cluster.hosts)

    def wake(self, job: str | None, host: str) -> None:
        """Tells the job that its turn has come on the host."""
        if job:
            asyncio.get_running_loop().call_soon(self.jobs[job], SlotFreed(host))

    async def link_to(self, host: Host, timeout: float) -> Link:
        """Returns the host's open link, or else a new one to a new worker."""
        silence = min(max(timeout, MIN_SILENCE_SECONDS), MAX_SILENCE_SECONDS)
        async with self._logins[host.name]:
            if link := self._links.get(host.name):
                if not link.reason:
                    link.silence = silence
                    return link
                await self._close(self._links.pop(host.name))
            reach = partial(in_thread, lambda: self._reach(host, timeout), lambda r: r[0].close())
            channel, is_compiled = await self._in_turn(reach)
            code = worker_code(is_compiled, not host.is_local)
            link = self._links[host.name] = Link(host.name, channel, silence, code)
            due = time.monotonic() + len(code) / QUICK_BYTES_PER_SECOND * (not host.is_local)
            link.on_loaded = lambda: self._is_quick.set() if time.monotonic() < due else None
            return link

    def _reach(self, host: Host, timeout: float) -> tuple[Channel, bool]:
        """Blocks until the host waits for the worker. Tells whether that is to be bytecode."""
        allow_descriptors(len(self.cluster.hosts))
        try:
            channel, runs_bytecode = reach_python(self._connector, host, timeout)
        except UnknownKey as error:
            error.details["next"] += f" {self.cluster.named_by}"
            raise
        is_first = host.is_local or self._first.acquire(blocking=False)
        return channel, runs_bytecode and (is_first or self._is_quick.wait(QUICK_SECONDS))

    async def _close(self, link: Link) -> None:
        await link.hang_up()
        await self._in_turn(partial(in_thread, link.channel.close))

    async def _in_turn(self, work: Callable[[], Awaitable[T]]) -> T:
        """Bounds the logins and logouts under way, each of which takes a thread."""
        has_turn = False
        # The queue moves on even with no turn free, or dead hosts would hold up live ones.
        async with self._queue:
            with suppress(asyncio.TimeoutError):
                has_turn = await asyncio.wait_for(self._turns.acquire(), QUEUE_SECONDS)
        try:
            return await work()
        finally:
            if has_turn:
                self._turns.release()

    def _beat(self) -> None:
        """Sends all the heartbeats. It has a thread, since the loop may be busy."""
        while not self._stopped.wait(BEAT_SECONDS):
            for link in list(self._links.values()):
                link.send(HEARTBEAT)

    def close(self) -> None:
        """Interrupts the jobs that are still running, and ends every worker.

        In a fork it does nothing, since the workers are still the parent's.
        """
        if not self._closed and self._pid == os.getpid():
            self._closed = True
            atexit.unregister(self.close)
            try:
                self._loop.run(self._disconnect)
            finally:
                self._stopped.set()
                self._loop.stop()

    async def _disconnect(self) -> None:
        try:
            await cancel_all(self._loop.running - {asyncio.current_task()})
            await asyncio.gather(*(release() for release in self.on_close))
            await self.background.finish()
        finally:
            await asyncio.gather(*map(self._close, self._links.values()))
