"""Takes pieces to their shard: by scp where the pair can, and otherwise through this process."""

from __future__ import annotations

import asyncio
import time
from collections import Counter, defaultdict
from contextlib import aclosing, suppress
from typing import Any

from sshmr.coordinator.fleet import Background, Fleet, Node
from sshmr.coordinator.shuffle import route_failures
from sshmr.coordinator.shuffle.compression import Compression
from sshmr.coordinator.shuffle.route_failures import RouteFailure
from sshmr.coordinator.shuffle.routes import Route, Routes
from sshmr.scheduler.messages import Ship
from sshmr.transport.link import CallFailed, Fault
from sshmr.worker.runtime.protocol import Json

ROUTE_PATIENCE_SECONDS = 12  # then small bundles take the relay while the login is still pending
SMALL_BUNDLE_BYTES = 32 << 20


class Transfers:
    def __init__(self, fleet: Fleet, background: Background) -> None:
        self._fleet = fleet
        self._mode = fleet.cluster.shuffle
        self._timeout = fleet.job.task_timeout
        self._background = background
        self._routes = Routes(background, fleet.cluster.peer_auth)
        self._sending: Counter[str] = Counter()
        self._compression: dict[str, Compression] = defaultdict(Compression)  # by source

    def warm_up(self, source: Node, target: Node) -> None:
        """Logs in while the first maps run."""
        if self._mode != "relay" and source is not target and source.connected and target.connected:
            self._routes.between(source, target)

    async def ship(self, order: Ship, notes: dict[str, Any]) -> Json:
        """Returns the receiver's acknowledgement. `notes` gets the route taken and the bytes."""
        source, target = self._fleet.nodes[order.source], self._fleet.nodes[order.destination]
        pieces: dict[str, Any] = {
            "outputs": [(output.task, output.attempt, output.version) for output in order.outputs],
            "partitions": order.partitions,
            "timeout": self._timeout,
        }
        if source is target:
            adopted = (
                await source.link.call("shuffle.bundles.adopt", shard=order.shard, **pieces)
            ).result
            notes.update(route="local", bytes=adopted["size"])
            return adopted
        name, compress = order.transfer, self._compression[source.name].wanted
        try:
            began = time.monotonic()
            packed = (
                await source.link.call(
                    "shuffle.bundles.pack", name=name, compress=compress, **pieces
                )
            ).result
            packed["seconds"] = time.monotonic() - began
            notes.update(bytes=packed["size"], compressed=compress)
            route = await self._choose_route(source, target, packed["size"])
            arrived = await self._carry(route, source, target, name, packed, notes)
            try:
                accepted = await target.link.call(
                    "shuffle.bundles.accept",
                    shard=order.shard,
                    name=arrived,
                    digest=packed["digest"],
                    compressed=compress,
                    guarded=self._fleet.cluster.peer_auth == "job-key",
                    **pieces,
                )
            except CallFailed as failure:
                if failure.fault.kind == "damaged":
                    await source.link.call("shuffle.bundles.verify_outputs", **pieces)
                    if route and self._mode == "auto" and notes["route"] == "direct":
                        route.obstacle = route_failures.NOT_WHOLE
                raise
            return accepted.result
        except BaseException:
            leftovers = [f"inbox/{name}", f"inbox/{name}r"]
            self._background.start(target.link.call("task.prepare.discard", paths=leftovers))
            raise
        finally:
            self._background.start(
                source.link.call("task.prepare.discard", paths=[f"outbox/{name}"])
            )

    async def _choose_route(self, source: Node, target: Node, size: int) -> Route | None:
        if self._mode == "relay":
            return None
        route = self._routes.between(source, target)
        patience = None
        if self._mode == "auto" and size < SMALL_BUNDLE_BYTES:
            patience = route.opened + ROUTE_PATIENCE_SECONDS - asyncio.get_running_loop().time()
        with suppress(asyncio.TimeoutError):
            if not route.settled.is_set():
                await asyncio.wait_for(route.settled.wait(), patience)
        return route

    async def _carry(
        self,
        route: Route | None,
        source: Node,
        target: Node,
        name: str,
        packed: Json,
        notes: dict[str, Any],
    ) -> str:
        """Returns the bundle's name in the target's inbox."""
        began = time.monotonic()
        self._sending[source.name] += 1
        try:
            obstacle = await self._scp(route, name) if route else None
            arrived = name
            notes["route"] = "direct" if route and not obstacle else "relay"
            notes["obstacle"] = obstacle.reason if obstacle else None
            if notes["route"] == "relay":
                arrived = f"{name}r"  # invariant 2: a stalled scp may yet write to the first name
                async with aclosing(source.link.download(f"outbox/{name}", packed["size"])) as data:
                    await target.link.upload(f"inbox/{arrived}", data)
            seconds = packed["seconds"], time.monotonic() - began
            self._compression[source.name].note(
                packed["plain"], packed["size"], *seconds, self._sending[source.name]
            )
            return arrived
        finally:
            self._sending[source.name] -= 1

    async def _scp(self, route: Route, name: str) -> RouteFailure | None:
        """Returns what kept the copy from being made."""
        obstacle = route.obstacle if route.settled.is_set() else route_failures.SLOW_LOGIN
        if not obstacle and (obstacle := await self._routes.copy(route, name)):
            # sftp reports a full disk as a bare "Failure", so the target is asked.
            await route.target.call("task.prepare.check_space")
            if self._mode == "auto":
                route.obstacle = obstacle
        if obstacle and self._mode == "direct":
            if route.obstacle:
                self._routes.forget(route)  # or the retries would only repeat this answer
            details = {"cause": obstacle.reason, "next": f"{obstacle.fix}; shuffle: auto relays"}
            raise CallFailed(route.source.name, Fault("error", "scp to a peer failed", details))
        return obstacle
