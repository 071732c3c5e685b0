"""The connections between workers: opened for a copy, reused, and closed when idle."""

import asyncio
import os
import re
import time
from collections import defaultdict
from dataclasses import dataclass, field

from sshmr.coordinator.concurrency import Background
from sshmr.coordinator.nodes import Node
from sshmr.coordinator.shuffle import route_failures
from sshmr.coordinator.shuffle.peer_logins import Connection, NoLogin, PeerLogins
from sshmr.coordinator.shuffle.route_failures import RouteFailure, route_failure_of
from sshmr.inventory import Cluster, split_address
from sshmr.transport.session import CallFailed, Session
from sshmr.worker.runtime.calls import Request
from sshmr.worker.shuffle.scp import Peer, copy_to_peer

CONNECTIONS_PER_HOST = 16  # in each direction
IDLE_SECONDS = 10
_SAFE_PATH = re.compile(r"/[\w./-]+", re.ASCII)  # scp's old protocol hands it to a shell


@dataclass(eq=False)
class Route:
    """From one worker to another, for as long as both of them live."""

    source: Session
    target: Session
    peer: Peer | None
    failure: RouteFailure | None
    presumed: bool = False  # the failure is one that other hosts met
    flags: list[str] | None = None  # which scp needs here
    opened: float = 0  # when the latest login was asked for
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # that login is over
    connection: Connection | None = None
    used: float = 0
    awaits_copy: bool = False
    copying: asyncio.Lock = field(default_factory=asyncio.Lock)  # sshd may allow only one session

    @property
    def is_spare(self) -> bool:
        return bool(self.connection) and not self.awaits_copy and not self.copying.locked()


@dataclass
class _Pool:
    """The routes into or out of one host that are open or opening."""

    routes: list[Route] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Routes:
    def __init__(self, background: Background, cluster: Cluster) -> None:
        self._background = background
        self._logins = PeerLogins(background, cluster)
        self._legacy = cluster.peer_auth == "job-key"  # a forced command cannot confine sftp
        self._routes: dict[tuple[Session, Session], Route] = {}
        self._pools: dict[tuple[str, str], _Pool] = defaultdict(_Pool)

    def between(self, source: Node, target: Node) -> Route:
        """Starts to log in for a copy, if the route is closed. `settled` says when that is over."""
        ends = source.session, target.session
        if ends not in self._routes:
            self._routes[ends] = Route(*ends, *_describe(target))
            self._routes[ends].settled.set()
        self._open(route := self._routes[ends])
        return route

    def forget(self, route: Route) -> None:
        """Has the next copy open the route anew, unless its login was refused."""
        if self._routes.get((route.source, route.target)) is route:
            del self._routes[route.source, route.target]
            route.awaits_copy = False
            self._notify(route)

    async def copy(self, route: Route, name: str) -> RouteFailure | None:
        """Sends a file from outbox to inbox. Returns what prevented that."""
        try:
            async with route.copying:
                self._open(route)
                await route.settled.wait()
                if route.failure:
                    return route.failure
                assert route.peer
                request = Request(copy_to_peer, route.peer, name, route.flags, self._legacy)
                route.flags = ["-O"] if await route.source.call(request, timeout=0) else []
                return None
        except CallFailed as failure:
            return route_failure_of(failure.problem)
        finally:
            route.used, route.awaits_copy = time.monotonic(), False
            self._notify(route)

    def _open(self, route: Route) -> None:
        route.used, route.awaits_copy = time.monotonic(), True
        if route.settled.is_set() and not route.connection and not route.failure:
            route.settled.clear()
            route.opened = time.monotonic()
            self._background.start(self._keep_open(route))

    async def _keep_open(self, route: Route) -> None:
        assert route.peer
        try:
            await self._take_place(route)
            login = await self._logins.log_in(route.source, route.target, route.peer)
            if isinstance(login, NoLogin):
                route.failure, route.presumed = login
                return self._close(route)
            route.connection, route.used = login, time.monotonic()
        finally:
            route.settled.set()
        self._notify(route)
        while route.connection is login:
            await asyncio.wait([login], timeout=IDLE_SECONDS / 4)
            is_idle = not route.copying.locked() and time.monotonic() - route.used > IDLE_SECONDS
            if route.connection is login and (login.done() or is_idle):
                self._close(route)

    async def _take_place(self, route: Route) -> None:
        """Waits until both hosts have room, and takes it at both at once, so none can deadlock."""
        pools = self._pools_of(route)
        while full := [pool for pool in pools if len(pool.routes) >= CONNECTIONS_PER_HOST]:
            if spare := [other for other in full[0].routes if other.is_spare]:
                # Copies go round the peers in turn, so the latest is needed last.
                self._close(max(spare, key=lambda other: other.used))
            else:
                full[0].changed.clear()
                await full[0].changed.wait()
        for pool in pools:
            pool.routes.append(route)

    def _close(self, route: Route) -> None:
        if route.connection:
            route.connection.cancel()
            route.connection = None
        for pool in self._pools_of(route):
            pool.routes.remove(route)
        self._notify(route)

    def _notify(self, route: Route) -> None:
        for pool in self._pools_of(route):
            pool.changed.set()

    def _pools_of(self, route: Route) -> tuple[_Pool, _Pool]:
        return self._pools["out", route.source.name], self._pools["in", route.target.name]


def _describe(target: Node) -> tuple[Peer | None, RouteFailure | None]:
    endpoint = target.session.link.channel.endpoint
    if endpoint is None or not endpoint.host_keys:
        return None, route_failures.NO_HOST_KEY
    if not _SAFE_PATH.fullmatch(target.root):
        return None, route_failures.UNSAFE_PATH
    hostname, port = endpoint.hostname, endpoint.port
    if target.host.peer_address:
        hostname, named_port = split_address(target.host.peer_address)
        port = named_port or 22
    peer: Peer = {
        "label": f"p{target.index}-{os.urandom(4).hex()}",
        "hostname": hostname,
        "port": port,
        "user": endpoint.user,
        "host_keys": list(endpoint.host_keys),
        "identity_files": list(endpoint.identity_files),
        "inbox": f"{target.root}/inbox",
    }
    return peer, None
