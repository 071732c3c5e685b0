"""The rules for moving winners' output: pieces to their shards, and parts to the coordinator."""

from __future__ import annotations

import heapq

from sshmr.scheduler import messages as m
from sshmr.scheduler.board import Board, Failed
from sshmr.scheduler.flight import COPIES_PER_HOST, Collection, Host, Routes, Shipment
from sshmr.scheduler.ledger import Shard, Task

EXTRA_COPY_RETRIES = 2  # a copy runs no user code, so it gets more tries than a task


def pass_on(board: Board, task: Task) -> None:
    """Sets a new winner's output on its way, now or with the host's next round."""
    assert task.winner
    if task.sink is None:
        collect(board, task)
    elif not task.sink.unfinished:
        board.begin_rounds(task.sink)
    else:
        host = board.hosts[task.winner.host]
        routes = board.routes(task.sink.outboxes[host.name])
        routes.held_bytes += task.winner.produced.size
        if routes.round_is_due() or host.is_idle:
            routes.begin_round(host.rank)


def collect(board: Board, task: Task) -> None:
    won = task.winner
    assert won
    name = board.new_id("p")
    collection = board.efforts[task].collection = Collection(name, task, won)
    board.transfers[name] = board.hosts[won.host].transfers[name] = collection
    board.commands.append(m.Collect(name, won.host, task.id, won.attempt, won.produced))


def confirm_parts(board: Board) -> None:
    """Invariant 10: parts that stay on their hosts are all checked again after the last task."""
    holders = {task: board.hosts[task.winner.host] for task in board.ledger.parts() if task.winner}
    if any(host.state == "down" for host in holders.values()):
        return  # the others could be lost while it is awaited
    board.parts_in_doubt = False
    for task, host in holders.items():
        board.decide(m.Doubted(task.id))
        if host.state == "up":
            collect(board, task)
    board.redo_lost([task for task, host in holders.items() if host.state == "lost"])


def send(board: Board, host: Host) -> None:
    for routes in host.routes.values():
        while routes.waiting and host.state != "down" and host.sending < COPIES_PER_HOST:
            shard = routes.waiting.popleft()
            behind = routes.outbox.cursors[shard.id] < len(routes.outbox.log)
            reachable = board.hosts[shard.host].state == "up"
            if behind and reachable and shard not in routes.busy and shard.wanted:
                _serve(board, host, routes, shard)


def _serve(board: Board, host: Host, routes: Routes, shard: Shard) -> None:
    outbox, start = routes.outbox, routes.outbox.cursors[shard.id]
    gone = len(outbox.log) if host.state == "lost" else outbox.wiped
    cursor = gone if start < gone else routes.end_of_batch(start)
    winners = outbox.winners(start, cursor)
    if not winners:
        _deliver(board, routes, shard, cursor, {})
    elif start >= gone:
        _ship(board, host, Shipment(board.new_id("c"), routes, shard, winners, cursor))
    elif board.is_awaited(shard):
        board.redo_lost([board.ledger.tasks[output.task] for output in winners])
        _deliver(board, routes, shard, cursor, {})


def _ship(board: Board, source: Host, shipment: Shipment) -> None:
    name, shard = shipment.id, shipment.shard
    board.transfers[name] = shipment
    source.transfers[name] = board.hosts[shard.host].transfers[name] = shipment
    source.sending += 1
    shipment.routes.busy.add(shard)
    partitions = tuple([task.partition for task in shard.tasks])
    board.commands.append(
        m.Ship(name, source.name, shard.host, shard.id, partitions, shipment.outputs)
    )


def _deliver(
    board: Board, routes: Routes, shard: Shard, cursor: int, records: dict[int, int]
) -> None:
    board.decide(m.Delivered(shard.id, routes.outbox.host, cursor, records))
    if cursor < routes.released:
        routes.waiting.append(shard)
    board.offer(shard)


def on_ended(board: Board, transfer: Shipment | Collection, event: m.Event) -> None:
    match transfer, event:
        case Shipment(routes=routes, shard=shard), m.Shipped():
            # Invariant 5: this is the only event that moves a cursor over a winner.
            board.hosts[routes.outbox.host].drops = board.hosts[shard.host].drops = 0
            routes.failures.pop(shard.id, None)
            _deliver(board, routes, shard, transfer.cursor, event.records)
        case Shipment(), m.TransferFailed():
            _on_shipment_failed(board, transfer, event.problem)
        case Collection(), m.PartCollected():
            board.hosts[transfer.won.host].drops = 0
            board.decide(m.Collected(transfer.task.id))
        case Collection(), m.TransferFailed():
            board.suffer_setback(transfer.task, event.problem)
            if event.problem.kind == "damaged":
                board.decide(m.Revoked(transfer.task.id))
            else:
                collect(board, transfer.task)


def _on_shipment_failed(board: Board, shipment: Shipment, problem: m.Problem) -> None:
    routes, shard = shipment.routes, shipment.shard
    if output := next((o for o in shipment.outputs if o.attempt == problem.attempt), None):
        task = board.ledger.tasks[output.task]
        if task.winner and task.winner.attempt == output.attempt:
            if not board.is_awaited(shard):
                return
            board.suffer_setback(task, problem)
            board.decide(m.Revoked(task.id))
        routes.waiting.append(shard)
        return
    if problem.kind == "disk-full":
        board.vacate(board.hosts[problem.host])
    routes.failures[shard.id] += 1
    if routes.failures[shard.id] <= board.rules.retries + EXTRA_COPY_RETRIES:
        routes.busy.add(shard)
        resume_at = board.now + 0.1 * 2 ** min(routes.failures[shard.id], 8)
        heapq.heappush(board.pauses, (resume_at, shipment.id, shipment))
    elif board.is_awaited(shard):
        _give_up_shipment(board, shipment, problem)


def _give_up_shipment(board: Board, shipment: Shipment, problem: m.Problem) -> None:
    """A host too full to pack a bundle has its outputs made again elsewhere, if all can be."""
    outbox, shard = shipment.routes.outbox, shipment.shard
    unsent = outbox.winners(outbox.cursors[shard.id], len(outbox.log))
    tasks = [board.ledger.tasks[output.task] for output in unsent]
    cannot_pack = problem.kind == "disk-full" and problem.host == outbox.host
    if not (cannot_pack and all(map(board.has_space_for, tasks))):
        raise Failed(m.Fail("transfer", None, (problem,), (outbox.host, shard.host)))
    board.redo_lost(tasks)
    shipment.routes.waiting.append(shard)


def end_pauses(board: Board) -> None:
    while board.pauses and board.pauses[0][0] <= board.now:
        shipment = heapq.heappop(board.pauses)[2]
        shipment.routes.busy.remove(shipment.shard)
        shipment.routes.waiting.append(shipment.shard)
        board.stirred[board.hosts[shipment.routes.outbox.host]] = None


def drop_retired(board: Board, host: Host) -> None:
    # Invariant 9: an attempt whose task has moved on may still be reading its old shard.
    in_use = {attempt.shard for attempt in host.running.values()}
    for shard in list(host.retired) if host.state == "up" else ():
        if shard not in in_use:
            host.retired.remove(shard)
            board.commands.append(m.DropShard(host.name, shard.id))
