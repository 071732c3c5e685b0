"""A client owns the event loop, the connections to a cluster's workers, and their slots.

Jobs, checks, rehearsals and clean-ups all borrow them in one way: `lifecycle.open_job` gives each
a `Fleet`, which is its own view of the hosts.
"""

import asyncio
import atexit
import os
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeVar

from sshmr.coordinator.concurrency import Background, LoopThread
from sshmr.coordinator.explain import folded
from sshmr.errors import SshmrError, UsageError
from sshmr.inventory import Cluster, Host
from sshmr.scheduler.capacity import Capacity
from sshmr.scheduler.messages import Event
from sshmr.store.record import jobs_folder
from sshmr.transport.bootstrap import Starter
from sshmr.transport.connector import Connector
from sshmr.transport.failures import UnknownKey
from sshmr.transport.link import Link, Turns

T = TypeVar("T")
MIN_SILENCE_SECONDS, MAX_SILENCE_SECONDS = 8.0, 15.0
BEAT_SECONDS = 0.5


class Client:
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
        self._turns = Turns()
        connector = Connector(jobs_folder().with_name("logins"), accept_new)
        self._starter = Starter(connector, self._turns)
        self._links: dict[str, Link] = {}
        self._logins: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._running: set[asyncio.Task[object]] = set()
        self._loop = LoopThread()
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, name="sshmr-heartbeats", daemon=True).start()
        self._closed = False
        self._pid = os.getpid()
        if lasting:
            atexit.register(self.close)

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run_on_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        """Blocks until the work is done. Any thread may call it."""

        async def tracked() -> T:
            task = asyncio.current_task()
            assert task
            self._running.add(task)
            task.add_done_callback(self._running.remove)
            return await work()

        self.check_usable()
        return self._loop.run(tracked)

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

    async def link_to(self, host: Host, timeout: float) -> Link:
        """Returns the host's open link, or else a new one to a new worker."""
        silence = min(max(timeout, MIN_SILENCE_SECONDS), MAX_SILENCE_SECONDS)
        async with self._logins[host.name]:
            if link := self._links.get(host.name):
                if not link.reason:
                    link.silence = silence
                    return link
                await self._links.pop(host.name).close(self._turns)
            try:
                link = self._links[host.name] = await self._starter.start(host, timeout, silence)
            except UnknownKey as error:
                error.details["next"] += f" {self.cluster.named_by}"
                raise
            return link

    def _beat(self) -> None:
        while not self._stopped.wait(BEAT_SECONDS):
            for link in list(self._links.values()):
                link.beat()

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
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
            await asyncio.gather(*(release() for release in self.on_close))
            await self.background.finish()
        finally:
            await asyncio.gather(*(link.close(self._turns) for link in self._links.values()))
