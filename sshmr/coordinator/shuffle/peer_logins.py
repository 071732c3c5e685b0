"""Paces the logins between workers, and leaves out those that are bound to fail."""

import asyncio
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from typing import NamedTuple

from sshmr.coordinator.concurrency import Background
from sshmr.coordinator.shuffle import route_failures
from sshmr.coordinator.shuffle.route_failures import RouteFailure, route_failure_of
from sshmr.inventory import Cluster
from sshmr.store.refusals import Refusals
from sshmr.transport.link import LinkDown
from sshmr.transport.session import CallFailed, Session
from sshmr.worker.runtime.calls import Request
from sshmr.worker.shuffle.job_key import admit, revoke
from sshmr.worker.shuffle.scp import Peer, connect_peer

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


class JobKey:
    """`peer_auth: job-key`: a key that exists for one run of one job, and is never stored here."""

    def __init__(self) -> None:
        from cryptography.hazmat.primitives import serialization as forms
        from cryptography.hazmat.primitives.asymmetric import ec

        key = ec.generate_private_key(ec.SECP256R1())  # a host in FIPS mode refuses Ed25519
        self.private = key.private_bytes(
            forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption()
        ).decode()
        self._public = (
            key.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH)
        ).decode()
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


class NoLogin(NamedTuple):
    failure: RouteFailure
    presumed: bool = False  # from what other hosts met


class PeerLogins:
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
            self._refused[target][source] = route_failures.REFUSED_EARLIER

    async def log_in(self, source: Session, target: Session, peer: Peer) -> Connection | NoLogin:
        async with AsyncExitStack() as held:
            # One at a time, until the target has let somebody in.
            await held.enter_async_context(self._first_contact[target.name])
            if target.name in self._has_admitted:
                await held.aclose()
            if foreseen := self.foreseen_failure(source, target):
                return foreseen
            await held.enter_async_context(self._handshakes["in", target.name])
            await held.enter_async_context(self._handshakes["out", source.name])
            try:
                connection = await self._connect(source, target, peer)
            except LinkDown:
                return NoLogin(route_failures.UNREACHABLE)
            except CallFailed as error:
                return NoLogin(self._note(source, target, route_failure_of(error.problem)))
            self._has_admitted.add(target.name)
            self._was_admitted.add(source.name)
            return connection

    def foreseen_failure(self, source: Session, target: Session) -> NoLogin | None:
        refused = self._refused[target.name]
        if source.name in refused:
            return NoLogin(refused[source.name])
        if target.name in self._has_admitted:
            return None
        # With the job key all sources are alike. Otherwise one that got in elsewhere may here.
        promising = source.name in self._was_admitted
        if len(refused) >= FAILURES_PER_HOST and (self._uses_job_key or not promising):
            return NoLogin(next(iter(refused.values())), presumed=True)
        if len(self._unreached[target] - {source.name}) >= FAILURES_PER_HOST and not promising:
            return NoLogin(route_failures.UNREACHABLE, presumed=True)
        return None

    async def _connect(self, source: Session, target: Session, peer: Peer) -> Connection:
        if self._uses_job_key:
            self._key = self._key or JobKey()
            await self._key.admit_at(target)
        connected = asyncio.Event()
        request = Request(connect_peer, peer, self._key.private if self._key else None)
        connection: Connection = asyncio.ensure_future(
            source.run(request, timeout=0, on_progress=lambda _: connected.set())
        )
        self._background.start(connection)
        connection.add_done_callback(lambda _: connected.set())
        await connected.wait()
        if connection.done():
            connection.result()
        return connection

    def _note(self, source: Session, target: Session, failure: RouteFailure) -> RouteFailure:
        if failure == route_failures.REFUSED:
            if self._uses_job_key:
                failure = route_failures.JOB_KEY_REFUSED
            self._refused[target.name][source.name] = failure
            self._stored.add(source.name, target.name)
        elif failure == route_failures.UNREACHABLE:
            self._unreached[target].add(source.name)
        return failure
