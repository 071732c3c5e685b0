"""Takes pieces to their shard: by scp where the scheduler asks for it, or through this process."""

import asyncio
import time
from collections import Counter, defaultdict
from contextlib import aclosing, suppress

from msgspec.structs import replace

from sshmr.coordinator.concurrency import Background
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Node
from sshmr.coordinator.shuffle.routes import NOT_WHOLE, SLOW_LOGIN, Route, RouteFailure, Routes
from sshmr.job.plan import HERE
from sshmr.scheduler import Scheduler
from sshmr.scheduler.messages import Order, Problem, Ship, TaskOutput
from sshmr.store.history import CopyEvent
from sshmr.transport.session import CallFailed, Request
from sshmr.worker.host.storage import check_space, discard
from sshmr.worker.shuffle import pieces
from sshmr.worker.shuffle.pieces import Acknowledgement

MEASURABLE_BYTES = 2 << 20
MEASURABLE_SECONDS = 1.0  # a quicker copy is mostly the starting of scp
SLOW_LINK_BYTES_PER_SECOND = 16 << 20  # well under what zlib's fastest level does on one core

ROUTE_PATIENCE_SECONDS = 12  # then a small bundle takes the relay while the login is still pending
PATIENT_BYTES = 32 << 20  # a larger one waits for the login
SMALL_BYTES = 1 << 20  # of whole outputs: their bundle fits in one message
HELD_BYTES = 16 << 20  # of small outputs that came with their replies


def _digest(*outputs: TaskOutput) -> str:
    return pieces.digest_of_names([(output.task, output.version) for output in outputs])


class Compression:
    """Has a host compress its bundles, for as long as that saves more time than it takes."""

    def __init__(self) -> None:
        self.wanted = False
        self._rate: float | None = None  # of the link, once it has been seen to be slow

    def note(self, plain: int, sent: int, packing: float, sending: float, sharing: int) -> None:
        """Takes a bundle's sizes and seconds, and how many copies shared the link."""
        if plain < MEASURABLE_BYTES:
            return
        if self._rate is None:
            rate = sent * sharing / sending
            if sending >= MEASURABLE_SECONDS and rate < SLOW_LINK_BYTES_PER_SECOND:
                self._rate, self.wanted = rate, True
        elif self.wanted and sent != plain:
            # A host that is short of CPU looks like a slow link, until it tries this.
            self.wanted = (plain - sent) * sharing / self._rate > packing


class Transfers:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._mode = fleet, fleet.cluster.shuffle
        self.background = Background()
        self._routes = Routes(self.background, fleet.cluster)
        self._sending: Counter[str] = Counter()
        self._compression: dict[str, Compression] = defaultdict(Compression)  # by source
        self._held: dict[str, bytes] = {}  # by attempt
        self._held_bytes = 0

    def wants_content(self, order: Order, scheduler: Scheduler) -> bool:
        """Whether a small output would be of use here, on its way to the result or to one host."""
        if self._held_bytes > HELD_BYTES:
            return False
        if (sink := scheduler.ledger.tasks[order.task].sink) is None:
            return not self._fleet.job.keep_remote
        hosts = {shard.host for shard in sink.shards.values()} or set(scheduler.hosts)
        return len(sink.shards) <= 1 and hosts != {order.host} and self._mode != "direct"

    def hold(self, attempt: str, content: bytes) -> None:
        self._held[attempt] = content
        self._held_bytes += len(content)

    def take_held(self, attempt: str) -> bytes | None:
        """Gives an output up, so that a copy that is made again comes from the host's disk."""
        content = self._held.pop(attempt, None)
        self._held_bytes -= len(content or b"")
        return content

    async def ship(self, order: Ship, event: CopyEvent) -> Acknowledgement:
        """Has the shard accept the pieces, and fills in the event's route and bytes."""
        taken = ((output.attempt, self.take_held(output.attempt)) for output in order.outputs)
        held = {attempt: content for attempt, content in taken if content and order.whole}
        source, target = self._fleet.nodes[order.source], self._fleet.nodes[order.destination]
        attempts = [output.attempt for output in order.outputs]
        partitions, small = list(order.partitions), order.size <= SMALL_BYTES
        if source is target:
            request = Request(pieces.adopt, order.shard, attempts, partitions)
            receipt = await source.session.call(request, inline=small)
            event.route, event.bytes = "local", receipt["size"]
            return receipt
        if HERE in (source.name, target.name):  # which has no sshd
            order = replace(order, direct=False)
        if small and not order.direct:
            contents = [(_digest(o), held[o.attempt]) for o in order.outputs if o.attempt in held]
            if rest := [output for output in order.outputs if output.attempt not in held]:
                pack = Request(pieces.pack_small, [output.attempt for output in rest], partitions)
                contents.append((_digest(*rest), await source.session.call(pack, inline=True)))
            event.route, event.bytes = "relay", sum(len(content) for _, content in contents)
            bundle = order.shard, order.transfer, contents, partitions
            return await target.session.call(Request(pieces.accept_small, *bundle), inline=True)
        return await self._send_bundle(order, attempts, event)

    async def _send_bundle(
        self, order: Ship, attempts: list[str], event: CopyEvent
    ) -> Acknowledgement:
        source, target = self._fleet.nodes[order.source], self._fleet.nodes[order.destination]
        name, partitions = order.transfer, list(order.partitions)
        compression = self._compression[source.name]
        event.compressed = compression.wanted
        route = self._routes.between(source, target) if order.direct else None  # logs in meanwhile
        try:
            began = time.monotonic()
            pack = Request(pieces.pack, name, attempts, partitions, event.compressed)
            packed = await source.session.call(pack)
            event.bytes, packing = packed["size"], time.monotonic() - began
            if route and not route.settled.is_set():
                is_hasty = self._mode == "auto" and event.bytes < PATIENT_BYTES
                left = route.opened + ROUTE_PATIENCE_SECONDS - time.monotonic()
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(route.settled.wait(), left if is_hasty else None)
            self._sending[source.name] += 1
            try:
                began = time.monotonic()
                arrived = await self._carry(route, source, target, name, event)
                sending, sharing = time.monotonic() - began, self._sending[source.name]
            finally:
                self._sending[source.name] -= 1
            compression.note(packed["plain"], packed["size"], packing, sending, sharing)
            bundle = order.shard, arrived, packed["digest"], _digest(*order.outputs), partitions
            guarded = self._fleet.cluster.peer_auth == "job-key"
            accept = Request(pieces.accept, *bundle, compressed=event.compressed, guarded=guarded)
            return await target.session.call(accept)
        except BaseException as error:
            is_torn = isinstance(error, CallFailed) and error.problem.kind == "damaged"
            if is_torn and route and self._mode == "auto" and event.route == "direct":
                route.failure = NOT_WHOLE
            self._discard(target, f"inbox/{name}", f"inbox/{name}r")
            raise
        finally:
            self._discard(source, f"outbox/{name}")

    def _discard(self, node: Node, *paths: str) -> None:
        self.background.start(node.session.call(Request(discard, list(paths)), inline=True))

    async def _carry(
        self, route: Route | None, source: Node, target: Node, name: str, event: CopyEvent
    ) -> str:
        """Returns the bundle's name in the target's inbox."""
        failure = await self._scp(route, name) if route else None
        if route and not failure:
            event.route = "direct"
            return name
        event.route, event.obstacle = "relay", failure.reason if failure else None
        arrived = f"{name}r"  # invariant 2: a stalled scp may yet write to the first name
        async with aclosing(source.session.download(f"outbox/{name}", event.bytes)) as data:
            await target.session.upload(f"inbox/{arrived}", data)
        return arrived

    async def _scp(self, route: Route, name: str) -> RouteFailure | None:
        """Returns what kept the copy from being made."""
        is_slow = self._mode == "auto" and not route.settled.is_set()
        failure = SLOW_LOGIN if is_slow else route.failure
        if not failure and (failure := await self._routes.copy(route, name)):
            # sftp reports a full disk as a bare "Failure", so the target is asked.
            await route.target.call(Request(check_space))
            if self._mode == "auto":
                route.failure = failure
        if failure and self._mode == "direct":
            if route.failure:
                self._routes.forget(route)  # or the retries would only repeat this answer
            await route.source.call(Request(check_space))  # a full sender cannot even log in
            details = {"cause": failure.reason, "next": f"{failure.fix}; shuffle: auto relays"}
            raise CallFailed(Problem(route.source.name, "error", "scp to a peer failed", details))
        return failure
