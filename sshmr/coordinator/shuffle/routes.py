"""Which workers can scp to which. Each pair logs in once, and a refusal is never tried again."""

from __future__ import annotations

import asyncio
import os
import re
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from sshmr.coordinator.concurrency import Background
from sshmr.coordinator.fleet import Node
from sshmr.coordinator.shuffle import route_failures
from sshmr.coordinator.shuffle.job_key import JobKey
from sshmr.coordinator.shuffle.route_failures import RouteFailure, route_failure_of
from sshmr.inventory import split_address
from sshmr.transport.link import LinkDown
from sshmr.transport.session import CallFailed, Session
from sshmr.worker.runtime.calls import Request
from sshmr.worker.shuffle.scp import Peer, connect_peer, copy_to_peer

HANDSHAKES_PER_HOST = 4  # in and out; sshd starts to drop connections at ten
# Hosts behind one NAT share an address, which a third refusal would get banned. And behind a
# firewall, every further try would wait out its timeout.
FAILURES_PER_HOST = 2
_REFUSALS = (route_failures.REFUSED, route_failures.JOB_KEY_REFUSED)
_SAFE_PATH = re.compile(r"/[\w./-]+", re.ASCII)  # scp's old protocol hands it to a shell


@dataclass(eq=False)
class Route:
    """From one worker to another, for as long as both of them live."""

    source: Session
    target: Session
    opened: float
    peer: Peer | None = None
    obstacle: RouteFailure | None = None
    presumed: bool = False  # the obstacle is one that other hosts met
    flags: list[str] | None = None  # which scp needs here
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # sshd may allow only one session


class Routes:
    def __init__(self, background: Background, peer_auth: str) -> None:
        self._background = background
        self._key = JobKey() if peer_auth == "job-key" else None
        self._routes: dict[tuple[Session, Session], Route] = {}
        self._handshakes: dict[tuple[str, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(HANDSHAKES_PER_HOST)
        )
        self._first_contact: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._refused: dict[str, dict[str, RouteFailure]] = defaultdict(
            dict
        )  # by target and source
        self._unreached: dict[Session, set[str]] = defaultdict(
            set
        )  # forgotten if the target returns
        self._has_admitted: set[str] = set()
        self._was_admitted: set[str] = set()

    def between(self, source: Node, target: Node) -> Route:
        """Starts to open the route if nothing has yet. Wait for `settled` before using it."""
        ends = source.session, target.session
        if ends not in self._routes:
            route = self._routes[ends] = Route(*ends, asyncio.get_running_loop().time())
            route.peer, route.obstacle = _describe(target)
            self._background.start(self._keep_open(route))
        return self._routes[ends]

    def forget(self, route: Route) -> None:
        """Has the next copy open the route anew, unless its login was refused."""
        if self._routes.get((route.source, route.target)) is route:
            del self._routes[route.source, route.target]

    async def copy(self, route: Route, name: str) -> RouteFailure | None:
        """Sends a file from outbox to inbox over an open route. Returns what prevented that."""
        async with route.turn:
            if route.obstacle:
                return route.obstacle
            assert route.peer
            legacy = self._key is not None  # a forced command cannot confine sftp
            request = Request(copy_to_peer, route.peer, name, route.flags, legacy)
            try:
                flags = await route.source.call(request, timeout=0)
            except CallFailed as failure:
                return route_failure_of(failure.problem)
            route.flags = ["-O"] if flags else []
            return None

    async def _keep_open(self, route: Route) -> None:
        try:
            connection = None if route.obstacle else await self._connect(route)
        finally:
            route.settled.set()
        if connection:
            await asyncio.wait([connection])
            self.forget(route)

    async def _connect(self, route: Route) -> asyncio.Future[object] | None:
        source, target = route.source.name, route.target.name
        async with AsyncExitStack() as turn:
            # One at a time, until the target has let somebody in.
            await turn.enter_async_context(self._first_contact[target])
            if target in self._has_admitted:
                await turn.aclose()
            if self._is_hopeless(route):
                return None
            await turn.enter_async_context(self._handshakes["in", target])
            await turn.enter_async_context(self._handshakes["out", source])
            try:
                connection = await self._log_in(route)
            except LinkDown:
                route.obstacle = route_failures.UNREACHABLE
                return None
            except CallFailed as failure:
                self._note_failure(route, route_failure_of(failure.problem))
                return None
            self._has_admitted.add(target)
            self._was_admitted.add(source)
            return connection

    async def _log_in(self, route: Route) -> asyncio.Future[object]:
        """Returns the call that holds the connection open."""
        if self._key:
            await self._key.admit_at(route.target)
        connected = asyncio.Event()
        assert route.peer
        request = Request(connect_peer, route.peer, self._key.private if self._key else None)
        connection: asyncio.Future[object] = asyncio.ensure_future(
            route.source.run(request, timeout=0, on_progress=lambda _: connected.set())
        )
        self._background.start(connection)
        connection.add_done_callback(lambda _: connected.set())
        await connected.wait()
        if connection.done():
            connection.result()
        return connection

    def _note_failure(self, route: Route, obstacle: RouteFailure) -> None:
        if obstacle == route_failures.REFUSED and self._key:
            obstacle = route_failures.JOB_KEY_REFUSED
        if obstacle in _REFUSALS:
            self._refused[route.target.name][route.source.name] = obstacle
        elif obstacle == route_failures.UNREACHABLE:
            self._unreached[route.target].add(route.source.name)
        route.obstacle = obstacle

    def _is_hopeless(self, route: Route) -> bool:
        """Sets the route's obstacle where earlier logins have shown it."""
        source, target = route.source.name, route.target.name
        refused = self._refused[target]
        route.obstacle = refused.get(source)
        # With the job key all sources are alike. Otherwise one that got in elsewhere may here.
        promising = source in self._was_admitted
        if not route.obstacle and target not in self._has_admitted:
            if len(refused) >= FAILURES_PER_HOST and (self._key or not promising):
                route.obstacle = next(iter(refused.values()))
            elif len(self._unreached[route.target] - {source}) >= FAILURES_PER_HOST:
                route.obstacle = None if promising else route_failures.UNREACHABLE
            route.presumed = route.obstacle is not None
        return route.obstacle is not None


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
