"""The connections between workers: opened at a safe pace, reused, and closed when idle."""

import asyncio
import os
import re
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from sshmr.coordinator.concurrency import Background
from sshmr.coordinator.nodes import Node
from sshmr.inventory import Cluster, split_address
from sshmr.scheduler.messages import Problem
from sshmr.store.hosts import Refusals
from sshmr.transport.session import CallFailed, LinkDown, Request, Session
from sshmr.worker.shuffle.job_key import admit, revoke
from sshmr.worker.shuffle.scp import Peer, connect_peer, copy_to_peer

CONNECTIONS_PER_HOST = 16  # in each direction
IDLE_SECONDS = 10
REASON_CHARACTERS = 300
_SAFE_PATH = re.compile(r"/[\w./-]+", re.ASCII)  # scp's old protocol hands it to a shell
# Only a new login needs the key, so it is renewed then. What is left of its life is always over
# an hour, which a change of daylight saving time can take away.
LIFETIME_SECONDS = 2 * 3600
RENEWAL_SECONDS = 30 * 60
EDIT_SECONDS = 60

HANDSHAKES_PER_HOST = 4  # in and out; sshd starts to drop connections at ten
# Hosts behind one NAT share an address, which a third refusal would get banned. And behind a
# firewall, every further try would wait out its timeout.
FAILURES_PER_HOST = 2

Connection = asyncio.Future[object]  # the call that holds it open; cancelling that closes it


class RouteFailure(NamedTuple):
    """Why a worker cannot scp to another. It names no host, so that equal ones fold."""

    reason: str
    fix: str


REFUSED = RouteFailure(
    "the login is refused",
    "set peer_auth: job-key in the inventory, or give the workers keys for each other",
)
REFUSED_EARLIER = RouteFailure(
    "the login was refused in an earlier job, and only sshmr check tries it again", REFUSED.fix
)
JOB_KEY_REFUSED = RouteFailure(
    "the job key is refused",
    "it needs OpenSSH 7.7 or later, and an AuthorizedKeysFile that includes .ssh/authorized_keys",
)
UNREACHABLE = RouteFailure(
    "the peer cannot be reached",
    "set peer_address to where other workers find its sshd, or open the firewall between them",
)
NO_HOST_KEY = RouteFailure(
    "the peer's host key is not known", "add its plain key to known_hosts on this machine"
)
UNSAFE_PATH = RouteFailure(
    "the peer's work_dir has characters that scp cannot be trusted with",
    "choose a work_dir of letters, digits, dots, dashes and underscores",
)
SLOW_LOGIN = RouteFailure("the login was slow", UNREACHABLE.fix)
NOT_WHOLE = RouteFailure(
    "scp did not deliver the file whole",
    "check that peer_address leads to that host, and that scp there is OpenSSH's",
)
_WRONG_KEY = RouteFailure(
    "a server with another host key answers",
    "set peer_address to where other workers find this very host",
)
_DROPPED = RouteFailure(
    "the peer drops connections", "raise its MaxStartups, or check peer_address"
)
_BY_CAUSE = {
    "refused": REFUSED,
    "unreachable": UNREACHABLE,
    "unknown-address": UNREACHABLE,
    "changed-key": _WRONG_KEY,
    "unknown-key": _WRONG_KEY,
    "dropped": _DROPPED,
    "silent": _DROPPED,
    "noisy": RouteFailure(
        "the peer's login script prints, which breaks scp",
        "have it print in interactive shells only",
    ),
    "no-scp": RouteFailure(
        "ssh or scp is not installed", "install the OpenSSH client on both hosts"
    ),
}


def failure_of(problem: Problem) -> RouteFailure:
    cause, fix = problem.details.get("cause", ""), "try scp between these hosts by hand"
    if cause == "read-only":
        fix = "make it and the home folder writable, or give the workers keys for each other"
    return _BY_CAUSE.get(cause, RouteFailure(problem.message[:REASON_CHARACTERS], fix))


@dataclass
class _Pool:
    """The routes into or out of one host that are open or opening."""

    routes: list["Route"] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False)
class Route:
    """From one worker to another, for as long as both of them live."""

    source: Session
    target: Session
    pools: tuple[_Pool, _Pool]  # of those out of the source, and of those into the target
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

    def notify(self) -> None:
        """Wakes those that wait for room at either host."""
        for pool in self.pools:
            pool.changed.set()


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
            pools = self._pools["out", source.name], self._pools["in", target.name]
            self._routes[ends] = Route(*ends, pools, *_describe(target))
            self._routes[ends].settled.set()
        self._open(route := self._routes[ends])
        return route

    def forget(self, route: Route) -> None:
        """Has the next copy open the route anew, unless its login was refused."""
        if self._routes.get((route.source, route.target)) is route:
            del self._routes[route.source, route.target]
            route.awaits_copy = False
            route.notify()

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
            return failure_of(failure.problem)
        finally:
            route.used, route.awaits_copy = time.monotonic(), False
            route.notify()

    def _open(self, route: Route) -> None:
        route.used, route.awaits_copy = time.monotonic(), True
        if route.settled.is_set() and not route.connection and not route.failure:
            route.settled.clear()
            route.opened = time.monotonic()
            self._background.start(self._keep_open(route))

    async def _keep_open(self, route: Route) -> None:
        try:
            await self._take_place(route)
            login = await self._logins.log_in(route)
            if isinstance(login, RouteFailure):
                route.failure = login
                return self._close(route)
            route.connection, route.used = login, time.monotonic()
        finally:
            route.settled.set()
        route.notify()
        while route.connection is login:
            await asyncio.wait([login], timeout=IDLE_SECONDS / 4)
            is_idle = not route.copying.locked() and time.monotonic() - route.used > IDLE_SECONDS
            if route.connection is login and (login.done() or is_idle):
                self._close(route)

    async def _take_place(self, route: Route) -> None:
        """Waits until both hosts have room, and takes it at both at once, so none can deadlock."""
        while full := [pool for pool in route.pools if len(pool.routes) >= CONNECTIONS_PER_HOST]:
            unused = (r for r in full[0].routes if not (r.awaits_copy or r.copying.locked()))
            if spare := [other for other in unused if other.connection]:
                # Copies go round the peers in turn, so the latest is needed last.
                self._close(max(spare, key=lambda other: other.used))
            else:
                full[0].changed.clear()
                await full[0].changed.wait()
        for pool in route.pools:
            pool.routes.append(route)

    def _close(self, route: Route) -> None:
        if route.connection:
            route.connection.cancel()
            route.connection = None
        for pool in route.pools:
            pool.routes.remove(route)
        route.notify()


def _describe(target: Node) -> tuple[Peer | None, RouteFailure | None]:
    endpoint = target.session.link.channel.endpoint
    if endpoint is None or not endpoint.host_keys:
        return None, NO_HOST_KEY
    if not _SAFE_PATH.fullmatch(target.root):
        return None, UNSAFE_PATH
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


class JobKey:
    """`peer_auth: job-key`: a key that exists for one run of one job, and is never stored here."""

    def __init__(self) -> None:
        from cryptography.hazmat.primitives import serialization as forms
        from cryptography.hazmat.primitives.asymmetric import ec

        key = ec.generate_private_key(ec.SECP256R1())  # a host in FIPS mode refuses Ed25519
        private_form = forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption()
        public_form = forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH
        self.private = key.private_bytes(*private_form).decode()
        self._public = key.public_key().public_bytes(*public_form).decode()
        self._admitted: dict[Session, float] = {}
        self._locks: dict[Session, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def admit_at(self, target: Session) -> None:
        """Makes sure that the key can log in there now."""
        async with self._locks[target]:
            now = time.time()  # the monotonic clock stops while a laptop sleeps
            if now - self._admitted.get(target, 0) > RENEWAL_SECONDS:
                request = Request(admit, self._public, LIFETIME_SECONDS)
                await target.call(request, timeout=EDIT_SECONDS)
                self._admitted[target] = now


async def revoke_at(target: Session) -> None:
    await target.call(Request(revoke), timeout=EDIT_SECONDS)


class PeerLogins:
    """Paces the logins between workers, and leaves out those that are bound to fail."""

    def __init__(self, background: Background, cluster: Cluster) -> None:
        self._background = background
        self._uses_job_key = cluster.peer_auth == "job-key"
        self._key: JobKey | None = None
        self._handshakes: dict[tuple[str, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(HANDSHAKES_PER_HOST)
        )
        self._first_contact: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._has_admitted: set[str] = set()
        self._was_admitted: set[str] = set()
        # Both by target. That it was not reached is forgotten with its session.
        self._unreached: dict[Session, set[str]] = defaultdict(set)
        self._refused: dict[str, dict[str, RouteFailure]] = defaultdict(dict)
        self._stored = Refusals(cluster)
        for source, target in self._stored.pairs():
            self._refused[target][source] = REFUSED_EARLIER

    async def log_in(self, route: Route) -> Connection | RouteFailure:
        source, target = route.source.name, route.target.name
        async with AsyncExitStack() as held:
            # One at a time, until the target has let somebody in.
            await held.enter_async_context(self._first_contact[target])
            if target in self._has_admitted:
                await held.aclose()
            if source in self._refused[target]:
                return self._refused[target][source]
            if target not in self._has_admitted and (failure := self._presumed_failure(route)):
                route.presumed = True
                return failure
            await held.enter_async_context(self._handshakes["in", target])
            await held.enter_async_context(self._handshakes["out", source])
            try:
                connection = await self._connect(route)
            except LinkDown:
                return UNREACHABLE
            except CallFailed as error:
                failure = failure_of(error.problem)
                if failure == REFUSED:
                    failure = JOB_KEY_REFUSED if self._uses_job_key else failure
                    self._refused[target][source] = failure
                    self._stored.add(source, target)
                elif failure == UNREACHABLE:
                    self._unreached[route.target].add(source)
                return failure
            self._has_admitted.add(target)
            self._was_admitted.add(source)
            return connection

    def _presumed_failure(self, route: Route) -> RouteFailure | None:
        """Returns what other hosts met at the target, if this one would fare no better."""
        refused, unreached = self._refused[route.target.name], self._unreached[route.target]
        # With the job key all sources are alike. Otherwise one that got in elsewhere may here.
        promising = route.source.name in self._was_admitted
        if len(refused) >= FAILURES_PER_HOST and (self._uses_job_key or not promising):
            return next(iter(refused.values()))
        if len(unreached - {route.source.name}) >= FAILURES_PER_HOST and not promising:
            return UNREACHABLE
        return None

    async def _connect(self, route: Route) -> Connection:
        assert route.peer
        if self._uses_job_key:
            self._key = self._key or JobKey()
            await self._key.admit_at(route.target)
        connected = asyncio.Event()
        request = Request(connect_peer, route.peer, self._key.private if self._key else None)
        call = route.source.run(request, timeout=0, on_progress=lambda _: connected.set())
        connection: Connection = asyncio.ensure_future(call)
        self._background.start(connection)
        connection.add_done_callback(lambda _: connected.set())
        await connected.wait()
        if connection.done():
            connection.result()
        return connection
