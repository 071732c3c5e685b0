"""The rules for hosts: one is down from a lost connection, and lost when patience runs out."""

from __future__ import annotations

from collections.abc import Sequence

from sshmr.scheduler import messages as m
from sshmr.scheduler import transfers
from sshmr.scheduler.board import Board, Failed
from sshmr.scheduler.flight import Host

MAX_DROPS = 10
MAX_WIPES = 3


def on_up(board: Board, host: Host, event: m.HostUp) -> None:
    if event.session <= host.session:
        return
    alone = not _any_is_up(board)
    on_down(board, host, event.session)
    wiped = board.ledger.disks.get(host.name, event.disk) != event.disk
    host.wipes += wiped
    if host.state == "down" and host.wipes > MAX_WIPES:
        _lose(board, [host])
    if host.state == "lost":
        return
    host.state = "up"
    del board.deadlines[host.name]
    if alone:
        # The outage may have been the coordinator's, so the others get their time afresh.
        board.deadlines = dict.fromkeys(board.deadlines, board.now + board.rules.host_timeout)
    if wiped:
        host.full = False
        for shard in board.shards_on(host):
            board.place(list(shard.tasks), [host])
        board.redo_lost(list(board.ledger.uncollected[host.name]))
    if board.ledger.disks.get(host.name) != event.disk:
        # Last, so that after a crash the loss is noticed again.
        board.decide(m.DiskSeen(host.name, event.disk))
    for shard in board.shards_on(host):
        board.summon(shard)
    for task in board.ledger.uncollected[host.name]:
        transfers.collect(board, task)
    _reopen_outboxes(board, host)


def on_down(board: Board, host: Host, session: int) -> None:
    if session < host.session:
        return
    host.session = session
    if host.state != "up":
        return
    host.state = "down"
    host.drops += 1
    board.deadlines[host.name] = board.now + board.rules.host_timeout
    # The worker kills its tasks and keeps its data. No attempt is charged for this.
    interrupted = [attempt.task for attempt in host.running.values()]
    for work in [*host.running, *host.transfers]:
        board.cancel(work)
    for task in interrupted:
        board.requeue(task)
    if host.drops > MAX_DROPS:
        _lose(board, [host])


def on_tick(board: Board, now: float) -> None:
    board.now = max(board.now, now)
    overdue = [board.hosts[name] for name, end in board.deadlines.items() if end < board.now]
    if overdue and _any_is_up(board):
        _lose(board, overdue)
    elif overdue and len(overdue) == len(board.deadlines):
        # The fault may well be the coordinator's, so nothing is written off.
        raise Failed(m.Fail("no-hosts", hosts=tuple(board.hosts)))


def _any_is_up(board: Board) -> bool:
    return any(host.state == "up" for host in board.hosts.values())


def _lose(board: Board, hosts: Sequence[Host]) -> None:
    """All at once, so that no work moves between them and a failure lists all their files."""
    for host in hosts:
        host.state = "lost"
        del board.deadlines[host.name]
        board.commands.append(m.Abandon(host.name))
    if all(other.state == "lost" for other in board.hosts.values()):
        raise Failed(m.Fail("no-hosts", hosts=tuple(board.hosts)))
    board.give_up_lost_input()
    board.redo_lost([task for host in hosts for task in board.ledger.uncollected[host.name]])
    for host in hosts:
        for shard in board.shards_on(host):
            board.place(list(shard.tasks))
        for task in host.queue:
            if task.spec and board.needs_attempt(task):
                board.requeue(task)
        _reopen_outboxes(board, host)
    board.stir(host for host in board.hosts.values() if host.full)  # now perhaps the last resort


def _reopen_outboxes(board: Board, host: Host) -> None:
    for routes in host.routes.values():
        routes.begin_round(host.rank)
    board.stirred[host] = None
