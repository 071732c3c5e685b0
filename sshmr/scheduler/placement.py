"""The rules that fit a shuffle to its size: which hosts reduce, in how many tasks, by what route.

Producers always write the same partitions. What adapts is where those go. A shuffle that is
plainly large is spread over all hosts as soon as that shows, so that its copies overlap the maps.
Any other waits for its last producer, and then takes only as many hosts as its bytes repay.
"""

import math

from sshmr.scheduler import messages as m
from sshmr.scheduler.in_flight import HostState
from sshmr.scheduler.ledger import Exchange, Outbox
from sshmr.scheduler.state import State

BYTES_PER_HOST = 8 << 20  # about a second of reducing, which is worth a login and a copy
BYTES_PER_TASK = 512 << 10
EVIDENCE_BYTES = 1 << 20  # less than this says little about the rest
LARGE_BYTES = 64 << 20
LOGIN_BYTES = 1 << 20  # between two hosts: the relay would take about as long as a login
BULK_BYTES = 256 << 20  # too much for the coordinator's link, however many pairs share it


def place_when_due(state: State, exchange: Exchange) -> None:
    """Gives shards to the consumers that have none, unless it is too early to tell where."""
    if exchange.is_placed:
        return
    hosts: list[HostState] = []
    if exchange.spec.adaptive and state.rules.shuffle != "direct" and not exchange.shards:
        enough = BYTES_PER_HOST * min(len(state.hosts), len(exchange.consumers)) / 2
        fills_hosts = exchange.size >= EVIDENCE_BYTES and exchange.expected_size >= enough
        if not exchange.unfinished:
            hosts = _choose_hosts(state, exchange)
            _coalesce(state, exchange, sum(host.slots for host in hosts))
        elif exchange.size < LARGE_BYTES and not fills_hosts:
            return
    state.place([task for task in exchange.consumers if task.shard is None], hosts)


def _choose_hosts(state: State, exchange: Exchange) -> list[HostState]:
    runs_user_code = exchange.spec.reducer in ("command", "function")

    def preference(host: HostState) -> tuple[bool, bool, int, int]:
        held = exchange.outboxes[host.name].offsets[-1] if host.name in exchange.outboxes else 0
        return host.full, host.state != "up", -host.slots if runs_user_code else 0, -held

    hosts = sorted((h for h in state.hosts.values() if h.state != "lost"), key=preference)
    return hosts[: max(1, math.ceil(exchange.size / BYTES_PER_HOST))]


def _coalesce(state: State, exchange: Exchange, slots: int) -> None:
    """A command can tell which keys it sees together, so its partitions stay as they are."""
    reducer, tasks = exchange.spec.reducer, exchange.consumers
    if reducer == "command" or len(tasks) < exchange.spec.partitions:
        return
    # A function may take long over few bytes, so it keeps every slot.
    count = slots if reducer == "function" else min(slots, exchange.size // BYTES_PER_TASK + 1)
    if count < len(tasks):
        state.decide(m.Coalesced(tasks[0].stage, count))


def goes_direct(state: State, outbox: Outbox, partitions: int) -> bool:
    """Whether all that this host will send to one shard repays a login between the two."""
    if state.rules.shuffle != "auto":
        return state.rules.shuffle == "direct"
    exchange = outbox.exchange
    from_host = max(outbox.offsets[-1], exchange.expected_size / len(state.hosts))
    for_shard = from_host * partitions / exchange.spec.partitions
    return for_shard >= LOGIN_BYTES or exchange.expected_size >= BULK_BYTES
