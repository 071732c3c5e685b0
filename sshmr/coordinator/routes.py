"""Which workers can scp to which. Each pair logs in once, and a refusal is never tried again."""

from __future__ import annotations

import asyncio
import os
import re
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from sshmr.coordinator.fleet import Background, Node
from sshmr.inventory import split_address
from sshmr.transport.link import LinkDown, WorkerFailure
from sshmr.worker.peers import Peer

HANDSHAKES_PER_HOST = 4  # in and out; sshd starts to drop connections at ten
REFUSALS_PER_HOST = 2  # hosts behind one NAT share an address, and a third would get it banned
_SAFE_PATH = re.compile(r"/[\w./-]+", re.ASCII)  # scp's old protocol hands it to a shell


@dataclass(eq=False)
class Route:
    opened: float
    peer: Peer | None = None
    obstacle: str | None = None  # why scp cannot be used
    legacy: bool = False
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Routes:
    def __init__(self, background: Background) -> None:
        self._background = background
        self._routes: dict[tuple[str, int, str, int], Route] = {}
        self._handshakes: dict[tuple[str, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(HANDSHAKES_PER_HOST)
        )
        self._first_contact: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._refusals: Counter[str] = Counter()
        self._refused: dict[tuple[str, str], str] = {}
        self._has_admitted: set[str] = set()
        self._was_admitted: set[str] = set()

    def between(self, source: Node, target: Node) -> Route:
        """Starts to open the route if nothing has yet. Wait for `settled` before using it."""
        key = source.name, source.session, target.name, target.session
        if key not in self._routes:
            route = self._routes[key] = Route(asyncio.get_running_loop().time())
            self._background.start(self._keep_open(key, route, source, target))
        return self._routes[key]

    async def _keep_open(
        self, key: tuple[str, int, str, int], route: Route, source: Node, target: Node
    ) -> None:
        try:
            route.peer, route.obstacle = _describe(target)
            if route.peer and (connection := await self._connect(route, source, target)):
                route.settled.set()
                await connection
                del self._routes[key]  # the connection ended, so the next copy opens another
        finally:
            route.settled.set()

    async def _connect(
        self, route: Route, source: Node, target: Node
    ) -> asyncio.Future[object] | None:
        async with AsyncExitStack() as turn:
            # One at a time, until the target has let somebody in.
            await turn.enter_async_context(self._first_contact[target.name])
            if target.name in self._has_admitted:
                await turn.aclose()
            route.obstacle = self._known_refusal(source.name, target.name)
            if route.obstacle:
                return None
            await turn.enter_async_context(self._handshakes["in", target.name])
            await turn.enter_async_context(self._handshakes["out", source.name])
            connected = asyncio.Event()
            connection: asyncio.Future[object] = asyncio.ensure_future(
                source.link.call(
                    "peers.connect_peer", peer=route.peer, on_progress=lambda _: connected.set()
                )
            )
            self._background.start(connection)
            connection.add_done_callback(lambda _: connected.set())
            await connected.wait()
            try:
                if connection.done():
                    connection.result()
            except (LinkDown, WorkerFailure) as error:
                route.obstacle = str(error)
                if re.search("Permission denied|authentication failures", route.obstacle):
                    route.obstacle = self._refused[source.name, target.name] = (
                        "the login is refused"
                    )
                    self._refusals[target.name] += 1
                return None
        self._has_admitted.add(target.name)
        self._was_admitted.add(source.name)
        return connection

    def _known_refusal(self, source: str, target: str) -> str | None:
        unpromising = source not in self._was_admitted and target not in self._has_admitted
        if unpromising and self._refusals[target] >= REFUSALS_PER_HOST:
            return "the login is refused"
        return self._refused.get((source, target))


def _describe(target: Node) -> tuple[Peer | None, str | None]:
    endpoint = target.link.channel.endpoint
    if endpoint is None or not endpoint.host_keys:
        return None, "the peer's host key is not known"
    if not _SAFE_PATH.fullmatch(target.root):
        return None, "the peer's work_dir has characters that scp cannot be trusted with"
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
