"""The rules for moving winners' output: where shards go, pieces to them, and parts to the result.

Producers always write the same partitions. What adapts is where those go. A shuffle that is
plainly large is spread over all hosts as soon as that shows, so that its copies overlap the maps.
Any other waits for its last producer, and then takes only as many hosts as its bytes repay.
"""

import heapq
import math

from sshmr.scheduler import messages as m
from sshmr.scheduler.in_flight import COPIES_PER_HOST, Collection, HostState, SendQueue, Shipment
from sshmr.scheduler.ledger import Exchange, Outbox, Shard, Task
from sshmr.scheduler.state import Failed, State

EXTRA_COPY_RETRIES = 2  # a copy runs no user code, so it gets more tries than a task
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
            _coalesce(state, exchange, sum(host.claim.slots for host in hosts))
        elif exchange.size < LARGE_BYTES and not fills_hosts:
            return
    state.place([task for task in exchange.consumers if task.shard is None], hosts)


def _choose_hosts(state: State, exchange: Exchange) -> list[HostState]:
    runs_user_code = exchange.spec.reducer in ("command", "function")

    def preference(host: HostState) -> tuple[bool, bool, int, int]:
        held = exchange.outboxes[host.name].offsets[-1] if host.name in exchange.outboxes else 0
        return host.full, host.state != "up", -host.claim.slots if runs_user_code else 0, -held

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


def _goes_direct(state: State, outbox: Outbox, partitions: int) -> bool:
    """Whether all that this host will send to one shard repays a login between the two."""
    if state.rules.shuffle != "auto":
        return state.rules.shuffle == "direct"
    exchange = outbox.exchange
    from_host = max(outbox.offsets[-1], exchange.expected_size / len(state.hosts))
    for_shard = from_host * partitions / exchange.spec.partitions
    return for_shard >= LOGIN_BYTES or exchange.expected_size >= BULK_BYTES


def pass_on(state: State, task: Task) -> None:
    """Sets a new winner's output on its way, now or with the host's next round."""
    assert task.winner
    if task.sink is None:
        return collect(state, task)
    place_when_due(state, task.sink)
    if not task.sink.unfinished:
        return state.begin_rounds(task.sink)
    host = state.hosts[task.winner.host]
    send_queue = state.send_queue(task.sink.outboxes[host.name])
    send_queue.held_bytes += task.winner.produced.size
    if send_queue.round_is_due() or host.is_idle:
        send_queue.begin_round(host.rank)


def collect(state: State, task: Task) -> None:
    won = task.winner
    assert won
    name = state.new_id("p")
    collection = state.tries[task].collection = Collection(name, task, won)
    state.transfers[name] = state.hosts[won.host].transfers[name] = collection
    state.commands.append(m.Collect(name, won.host, task.id, won.attempt, won.produced))


def confirm_parts(state: State) -> None:
    """Invariant 10: parts that stay on their hosts are all checked again after the last task."""
    holders = {task: state.hosts[task.winner.host] for task in state.ledger.parts() if task.winner}
    if any(host.state == "down" for host in holders.values()):
        return  # the others could be lost while it is awaited
    state.parts_unverified = False
    for task, host in holders.items():
        state.decide(m.Unverified(task.id))
        if host.state == "up":
            collect(state, task)
    state.redo_lost([task for task, host in holders.items() if host.state == "lost"])


def send(state: State, host: HostState) -> None:
    for send_queue in host.send_queues.values():
        while send_queue.waiting and host.state != "down" and host.sending < COPIES_PER_HOST:
            shard = send_queue.waiting.popleft()
            behind = send_queue.outbox.cursors[shard.id] < len(send_queue.outbox.log)
            reachable = state.hosts[shard.host].state == "up"
            if behind and reachable and shard not in send_queue.busy and shard.wanted:
                _serve(state, host, send_queue, shard)


def _serve(state: State, host: HostState, send_queue: SendQueue, shard: Shard) -> None:
    outbox, start = send_queue.outbox, send_queue.outbox.cursors[shard.id]
    gone = len(outbox.log) if host.state == "lost" else outbox.wiped
    cursor = gone if start < gone else send_queue.end_of_batch(start)
    winners = outbox.winners(start, cursor)
    if winners and start >= gone:
        _ship(state, host, Shipment(state.new_id("c"), send_queue, shard, winners, cursor))
    elif not winners or state.is_awaited(shard):
        state.redo_lost([state.ledger.tasks[output.task] for output in winners])
        _deliver(state, send_queue, shard, cursor, {})


def _ship(state: State, source: HostState, shipment: Shipment) -> None:
    name, shard = shipment.id, shipment.shard
    state.transfers[name] = shipment
    source.transfers[name] = state.hosts[shard.host].transfers[name] = shipment
    source.sending += 1
    shipment.send_queue.busy.add(shard)
    partitions = tuple(sorted(p for task in shard.tasks for p in task.partitions))
    outbox = shipment.send_queue.outbox
    size = outbox.offsets[shipment.cursor] - outbox.offsets[outbox.cursors[shard.id]]
    direct = _goes_direct(state, outbox, len(partitions))
    whole = len(partitions) == shard.exchange.spec.partitions
    route = source.name, shard.host, shard.id
    state.commands.append(m.Ship(name, *route, partitions, shipment.outputs, size, direct, whole))


def _deliver(
    state: State, send_queue: SendQueue, shard: Shard, cursor: int, records: dict[int, int]
) -> None:
    state.decide(m.Delivered(shard.id, send_queue.outbox.host, cursor, records))
    if cursor < send_queue.released:
        send_queue.waiting.append(shard)
    state.offer(shard)


def on_ended(state: State, transfer: Shipment | Collection, event: m.Event) -> None:
    match transfer, event:
        case Shipment(send_queue=send_queue, shard=shard), m.Shipped():
            # Invariant 5: this is the only event that moves a cursor over a winner.
            state.hosts[send_queue.outbox.host].drops = state.hosts[shard.host].drops = 0
            send_queue.failures.pop(shard.id, None)
            _deliver(state, send_queue, shard, transfer.cursor, event.records)
        case Shipment(), m.TransferFailed():
            _on_shipment_failed(state, transfer, event.problem)
        case Collection(), m.PartCollected():
            state.hosts[transfer.won.host].drops = 0
            state.decide(m.Collected(transfer.task.id))
        case Collection(), m.TransferFailed():
            state.note_data_loss(transfer.task, event.problem)
            if event.problem.kind == "damaged":
                state.decide(m.Revoked(transfer.task.id))
            else:
                collect(state, transfer.task)


def _on_shipment_failed(state: State, shipment: Shipment, problem: m.Problem) -> None:
    send_queue, outbox, shard = shipment.send_queue, shipment.send_queue.outbox, shipment.shard
    if output := next((o for o in shipment.outputs if o.attempt == problem.attempt), None):
        task = state.ledger.tasks[output.task]
        if task.winner and task.winner.attempt == output.attempt:
            if not state.is_awaited(shard):
                return
            state.note_data_loss(task, problem)
            state.decide(m.Revoked(task.id))
        send_queue.waiting.append(shard)
        return
    if problem.kind == "disk-full":
        state.vacate(state.hosts[problem.host])
    send_queue.failures[shard.id] += 1
    if send_queue.failures[shard.id] <= state.rules.retries + EXTRA_COPY_RETRIES:
        send_queue.busy.add(shard)
        resume_at = state.now + 0.1 * 2 ** min(send_queue.failures[shard.id], 8)
        heapq.heappush(state.pauses, (resume_at, shipment.id, shipment))
    elif state.is_awaited(shard):
        # A host too full to pack a bundle has its outputs made again elsewhere, if all can be.
        unsent = outbox.winners(outbox.cursors[shard.id], len(outbox.log))
        tasks = [state.ledger.tasks[output.task] for output in unsent]
        cannot_pack = problem.kind == "disk-full" and problem.host == outbox.host
        if not (cannot_pack and all(map(state.has_space_for, tasks))):
            raise Failed(m.Abort("transfer", None, (problem,), (outbox.host, shard.host)))
        state.redo_lost(tasks)
        send_queue.waiting.append(shard)


def end_pauses(state: State) -> None:
    while state.pauses and state.pauses[0][0] <= state.now:
        shipment = heapq.heappop(state.pauses)[2]
        shipment.send_queue.busy.remove(shipment.shard)
        shipment.send_queue.waiting.append(shipment.shard)
        state.ready[state.hosts[shipment.send_queue.outbox.host]] = None


def drop_retired(state: State, host: HostState) -> None:
    # Invariant 9: an attempt whose task has moved on may still be reading its old shard.
    in_use = {attempt.shard for attempt in host.running.values()}
    for shard in list(host.retired) if host.state == "up" else ():
        if shard not in in_use:
            host.retired.remove(shard)
            state.commands.append(m.DropShard(host.name, shard.id))
