"""Moves the outputs of a planned job's tasks: to the shards that reduce them, and home."""

from contextlib import suppress

from sshmr.coordinator.concurrency import Background
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Node
from sshmr.coordinator.output.parts import PartStore, collect
from sshmr.coordinator.shuffle.transfer import Transfers
from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m
from sshmr.store import history
from sshmr.transport.link import LinkDown
from sshmr.transport.session import CallFailed
from sshmr.worker.runtime import cleanup
from sshmr.worker.runtime.calls import Request

HELD_BYTES = 16 << 20  # of small outputs that came with their replies


class Mover:
    def __init__(self, fleet: Fleet, parts: PartStore, scheduler: Scheduler) -> None:
        self._fleet, self._parts, self._scheduler = fleet, parts, scheduler
        self.background = Background()
        self._transfers = Transfers(fleet, self.background)
        self._held: dict[str, bytes] = {}  # by attempt
        self._held_bytes = 0

    def wants_content(self, order: m.Order) -> bool:
        """Whether a small output would be of use here, on its way to the result or to one host."""
        if self._held_bytes > HELD_BYTES:
            return False
        if (sink := self._scheduler.ledger.tasks[order.task].sink) is None:
            return not self._fleet.job.keep_remote
        hosts = {shard.host for shard in sink.shards.values()} or set(self._scheduler.hosts)
        gathered = len(sink.shards) <= 1 and hosts != {order.host}
        return gathered and self._fleet.cluster.shuffle != "direct"

    def hold(self, attempt: str, content: bytes) -> None:
        self._held[attempt] = content
        self._held_bytes += len(content)

    def _take_held(self, attempt: str) -> bytes | None:
        """Each is used at most once, so a copy that is made again comes from the host's disk."""
        content = self._held.pop(attempt, None)
        self._held_bytes -= len(content or b"")
        return content

    async def ship(self, order: m.Ship, entry: history.CopyEvent) -> m.Shipped:
        taken = ((output.attempt, self._take_held(output.attempt)) for output in order.outputs)
        held = {attempt: content for attempt, content in taken if content and order.whole}
        receipt = await self._transfers.ship(order, entry, held)
        return m.Shipped(
            order.transfer, {p: receipt["records"].get(p, 0) for p in order.partitions}
        )

    async def collect(self, order: m.Collect, entry: history.Timed) -> m.PartCollected:
        await collect(self._fleet, self._parts, order, self._take_held(order.attempt))
        assert isinstance(entry, history.CollectEvent)
        entry.bytes = order.produced.size
        return m.PartCollected(order.transfer)

    def drop_shard(self, order: m.DropShard) -> None:
        self._fleet.record.flush(durably=True)  # invariant 9
        discard = Request(cleanup.discard, [f"shards/{order.shard}"])
        self.background.start(self._fleet.nodes[order.host].session.call(discard))

    async def discard_leftovers(self, node: Node) -> None:
        """Frees what the work that was cut short left behind, before any new work starts."""
        ledger = self._scheduler.ledger
        # Revoked outputs stay too, since a shard on the same host may read them where they are.
        boxes = (exchange.outboxes.get(node.name) for exchange in ledger.exchanges)
        wins = [won for box in boxes if box for won in box.log]
        wins += (task.winner for task in ledger.parts() if task.winner)
        outputs = [won.attempt for won in wins if won.host == node.name]
        shards = [shard.id for shard in ledger.shards.values() if shard.host == node.name]
        self._fleet.record.flush(durably=True)  # invariant 9
        with suppress(LinkDown, CallFailed):  # the driver looks at the session
            await node.session.call(Request(cleanup.keep_only, outputs, shards), timeout=0)
