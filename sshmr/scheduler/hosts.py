"""The rules for hosts: one is down from a lost connection, and lost when patience runs out."""

from collections.abc import Sequence

from sshmr.scheduler import messages as m
from sshmr.scheduler import transfers
from sshmr.scheduler.in_flight import HostState
from sshmr.scheduler.state import Failed, State

MAX_DROPS = 10
MAX_WIPES = 3


def on_up(state: State, host: HostState, event: m.HostUp) -> None:
    if event.session <= host.session:
        return
    host.claim.slots = host.claim.slots or event.slots
    alone = not _any_is(state, "up")
    on_down(state, host, event.session)
    wiped = state.ledger.disks.get(host.name, event.disk) != event.disk
    host.wipes += wiped
    if host.state == "down" and host.wipes > MAX_WIPES and state.rules.gives_up:
        lose(state, [host])
    if host.state == "lost":
        return
    host.state = "up"
    del state.deadlines[host.name]
    if alone:
        # The outage may have been the coordinator's, so the others get their time afresh.
        state.deadlines = dict.fromkeys(state.deadlines, state.now + state.rules.host_timeout)
    if wiped:
        host.full = False
        for shard in state.shards_on(host):
            state.place(list(shard.tasks), [host])
        state.redo_lost(list(state.ledger.uncollected[host.name]))
    if state.ledger.disks.get(host.name) != event.disk:
        # Last, so that after a crash the loss is noticed again.
        state.decide(m.DiskSeen(host.name, event.disk))
    for shard in state.shards_on(host):
        state.request_missing_outputs(shard)
    for task in state.ledger.uncollected[host.name]:
        transfers.collect(state, task)
    _reopen_outboxes(state, host)


def on_down(state: State, host: HostState, session: int) -> None:
    if session < host.session:
        return
    host.session = session
    if host.state not in ("joining", "up"):
        return
    host.state = "down"
    if state.rules.detached and any(state.now - a.started > 1 for a in host.running.values()):
        host.drops = 0  # its outcomes were collected, though a task that attends never ends
    host.drops += 1
    state.deadlines[host.name] = state.now + state.rules.host_timeout
    # The worker kills its tasks and keeps its data. No attempt is charged for this.
    interrupted = [attempt.task for attempt in host.running.values()]
    for work in [*host.running, *host.transfers]:
        state.cancel(work)
    for task in interrupted:
        state.requeue(task)
    state.set_waiting(host, False)
    if host.drops > MAX_DROPS and state.rules.gives_up:
        lose(state, [host])


def on_tick(state: State, now: float) -> None:
    state.now = max(state.now, now)
    overdue = [state.hosts[name] for name, end in state.deadlines.items() if end < state.now]
    if overdue and _any_is(state, "up", "joining"):
        lose(state, overdue)
    elif overdue and len(overdue) == len(state.deadlines):
        # The fault may well be the coordinator's, so nothing is written off.
        raise Failed(m.Abort("no-hosts", hosts=tuple(state.hosts)))


def _any_is(state: State, *states: str) -> bool:
    return any(host.state in states for host in state.hosts.values())


def lose(state: State, hosts: Sequence[HostState]) -> None:
    """All at once, so that no work moves between them and a failure lists all their files."""
    for host in hosts:
        host.state = "lost"
        state.deadlines.pop(host.name, None)
        state.commands.append(m.Abandon(host.name))
    if not _any_is(state, "joining", "up", "down"):
        raise Failed(m.Abort("no-hosts", hosts=tuple(state.hosts)))
    state.give_up_lost_input()
    state.redo_lost([task for host in hosts for task in state.ledger.uncollected[host.name]])
    for host in hosts:
        for shard in state.shards_on(host):
            state.place(list(shard.tasks))
        for task in host.queue:
            if task.spec and state.needs_attempt(task):
                state.requeue(task)
        _reopen_outboxes(state, host)
    state.mark_ready(host for host in state.hosts.values() if host.full)  # as the last resort


def _reopen_outboxes(state: State, host: HostState) -> None:
    for send_queue in host.send_queues.values():
        send_queue.begin_round(host.rank)
    state.ready[host] = None
