"""Every transition of a job.

A task waits in a queue, runs as one or more attempts, and is won by the first that finishes.
Only a winner's output is shipped to shards or collected. A consumer starts once its shard holds
the current winner of every producer. Lost data is made again only when something needs it: the
winner is revoked and the task queued, which may in turn reopen the shard that it reads.

Lasting decisions are facts. `_decide` applies one to the ledger and puts it among the commands,
ahead of those that rely on it. A crash may keep any prefix of the facts, and `start` repairs
what a prefix leaves half done. Events name an attempt, a transfer or a session, and one that
names nothing in flight is stale and changes nothing.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence

from sshmr.scheduler import messages as m
from sshmr.scheduler import policy
from sshmr.scheduler.flight import (
    COPIES_PER_HOST,
    Attempt,
    Collection,
    Effort,
    Host,
    Routes,
    Shipment,
)
from sshmr.scheduler.ledger import Exchange, Ledger, Outbox, Shard, Task

MAX_DROPS = 10
MAX_SETBACKS = 8
MAX_BACKUPS = 2
EXTRA_COPY_RETRIES = 2  # a copy runs no user code, so it gets more tries than a task


class _Failed(Exception):
    def __init__(self, failure: m.Fail) -> None:
        self.failure = failure


class Scheduler:
    def __init__(self, work: m.Work, rules: m.Policy, facts: Iterable[m.Fact] = ()) -> None:
        self.rules = rules
        self.ledger = Ledger(work, facts)
        self.hosts = {n: Host(n, slots, i) for i, (n, slots) in enumerate(work.slots.items())}
        self.attempts: dict[str, Attempt] = {}
        self.transfers: dict[str, Shipment | Collection] = {}
        self.deadlines: dict[str, float] = {}  # for hosts that are down
        self.pauses: list[tuple[float, str, Shipment]] = []  # failed copies, as a heap
        self.ended = False
        self.now = 0.0
        self._efforts: dict[Task, Effort] = defaultdict(Effort)
        self._pace = policy.Pace()
        self._serial = 0
        self._commands: list[m.Command] = []
        self._stirred: dict[Host, None] = {}  # hosts that may be able to start something

    def start(self, now: float, lost_parts: Iterable[str] = ()) -> list[m.Command]:
        """Begins or resumes the job, with every host down until its `HostUp`.

        `lost_parts` names tasks whose collected part is no longer on the coordinator's disk.
        """
        self.now = now
        self._decide(m.Began(self.ledger.epoch + 1))
        for name in lost_parts:
            self._decide(m.Revoked(name))
        self.deadlines = dict.fromkeys(self.hosts, now + self.rules.host_timeout)
        for exchange in self.ledger.exchanges:
            self._place([task for task in exchange.consumers if task.shard is None])
            self._begin_rounds(exchange)
            self._offer(exchange.shards.values())
        self._queue_maps([task for task in self.ledger.maps if task.winner is None])
        return self.handle(m.Tick(now))

    def handle(self, event: m.Event) -> list[m.Command]:
        if self.ended:
            return []
        try:
            self._dispatch(event)
            self._settle()
        except _Failed as failed:
            self.ended = True
            self._commands.append(failed.failure)
        commands, self._commands = self._commands, []
        return commands

    def _dispatch(self, event: m.Event) -> None:
        match event:
            case m.Shipped() | m.PartCollected() | m.TransferFailed():
                if transfer := self._end_transfer(event.transfer):
                    self._on_transfer_ended(transfer, event)
            case m.TaskFinished():
                if attempt := self._end_attempt(event.attempt):
                    self._on_task_finished(attempt, event)
            case m.TaskFailed():
                if attempt := self._end_attempt(event.attempt):
                    self._on_task_failed(attempt, event.problem)
            case m.Tick():
                self._on_tick(event.now)
            case m.HostUp():
                self._on_host_up(self.hosts[event.host], event)
            case m.HostDown():
                self._on_host_down(self.hosts[event.host], event.session)

    def _settle(self) -> None:
        while self._stirred:
            host, _ = self._stirred.popitem()
            self._fill_slots(host)
            self._send(host)
        if self.ledger.outstanding == 0:
            if not all(exchange.reconciles() for exchange in self.ledger.exchanges):
                raise _Failed(m.Fail("mismatch"))
            self.ended = True
            self._commands.append(m.Finish())

    def _decide(self, fact: m.Fact) -> None:
        self._commands.append(fact)
        void = self.ledger.apply(fact)
        for task in void:
            self._cancel_attempts(task)
            if collection := self._efforts[task].collection:
                self._cancel(collection.id)
            self._requeue(task)
        for source in dict.fromkeys(task.source for task in void if task.source):
            self._begin_rounds(source)  # shards that had finished were no longer served

    def _new_id(self, prefix: str) -> str:
        # Invariant 2: a stalled process may still write to whatever an old id names.
        self._serial += 1
        return f"{prefix}-{self.ledger.epoch}x{self._serial}"

    # Tasks

    def _candidates(self, task: Task) -> list[Host]:
        """The hosts, not yet lost, that could run the task."""
        names = task.spec.hosts if task.spec and self.ledger.files_of(task) else ()
        return [h for h in map(self.hosts.__getitem__, names or self.hosts) if h.state != "lost"]

    def _queue_maps(self, tasks: Sequence[Task]) -> None:
        queues: dict[tuple[str, ...], deque[Task]] = defaultdict(deque)
        for task in sorted(tasks, key=policy.size_of, reverse=True):
            assert task.spec
            names = (task.spec.preferred,) if task.spec.preferred else task.spec.hosts
            queues[names if self.ledger.files_of(task) else ()].append(task)
        # A host first does what the fewest others could do for it.
        for names in sorted(queues, key=lambda names: len(names or self.hosts)):
            for name in names or self.hosts:
                self.hosts[name].queues.append(queues[names])

    def _requeue(self, task: Task) -> None:
        if task.shard:
            self._offer([task.shard])
        elif task.spec:
            hosts = self._candidates(task)
            if not hosts:
                self._give_up_lost_input()
                return
            failures = Counter(problem.host for problem in self._efforts[task].problems)
            host = min(hosts, key=lambda h: (failures[h.name], h.state != "up", _busyness(h)))
            host.queues[0].append(task)
            self._stirred[host] = None

    def _offer(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            if shard.complete:
                host = self.hosts[shard.host]
                waiting = sorted(filter(self._needs_attempt, shard.tasks), key=policy.size_of)
                host.queues[0].extend(reversed(waiting))
                self._stirred[host] = None

    def _needs_attempt(self, task: Task) -> bool:
        effort = self._efforts[task]
        return task.winner is None and (not effort.running or effort.wants_backup)

    def _fill_slots(self, host: Host) -> None:
        for queue in host.queues:
            while queue and host.has_room:
                # Queues are not searched when things change, so an entry may be out of date.
                task = queue.popleft()
                shard = task.shard
                ready = shard is None or (shard.host == host.name and shard.complete)
                if ready and self._needs_attempt(task):
                    self._run(task, host)

    def _run(self, task: Task, host: Host) -> None:
        effort = self._efforts[task]
        if task.source and not (task.version or task.ranges or effort.running):
            self._divide_if_skewed(task)
        name = self._new_id(task.id)
        attempt = self.attempts[name] = host.running[name] = Attempt(name, task, host, self.now)
        effort.running.append(attempt)
        effort.wants_backup = False
        command: m.Command
        if task.shard:
            source = task.shard.id, task.partition, task.shard.exchange.pieces()
            command = m.RunReduce(name, task.id, host.name, task.stage, *source, task.ranges)
        else:
            command = m.RunMap(name, task.id, host.name, task.partition, self.ledger.files_of(task))
        self._commands.append(command)

    def _divide_if_skewed(self, task: Task) -> None:
        if ranges := policy.ranges_for(task):
            self._decide(m.Divided(task.id, ranges))
            assert task.sink
            self._place(task.sink.consumers)

    def _end_attempt(self, name: str) -> Attempt | None:
        attempt = self.attempts.pop(name, None)
        if attempt:
            del attempt.host.running[name]
            self._efforts[attempt.task].running.remove(attempt)
            self._stirred[attempt.host] = None
        return attempt

    def _cancel(self, work: str) -> None:
        if self._end_attempt(work) or self._end_transfer(work):
            self._commands.append(m.Cancel(work))

    def _cancel_attempts(self, task: Task) -> None:
        for attempt in list(self._efforts[task].running):
            self._cancel(attempt.id)

    def _on_task_finished(self, attempt: Attempt, event: m.TaskFinished) -> None:
        task, host = attempt.task, attempt.host
        host.drops = 0
        self._pace.note(task, self.now - attempt.started)
        for rival in self._efforts[task].running:
            rival.host.outrun |= rival.started < attempt.started
        # Invariant 3: the rivals end here, so whatever they report later is stale.
        self._cancel_attempts(task)
        self._efforts[task].wants_backup = False
        self._decide(
            m.Won(task.id, attempt.id, host.name, event.produced, event.consumed, event.report)
        )
        if task.sink is None:
            self._collect(task)
        elif not task.sink.unfinished:
            self._begin_rounds(task.sink)
        else:
            routes = self._routes(task.sink.outboxes[host.name])
            routes.held_bytes += event.produced.size
            if routes.round_is_due() or not (host.running or any(host.queues)):
                routes.begin_round(host.rank)

    def _on_task_failed(self, attempt: Attempt, problem: m.Problem) -> None:
        task, host, effort = attempt.task, attempt.host, self._efforts[attempt.task]
        if problem.kind == "damaged" and task.shard:
            self._count_setback(task, problem)
            self._place([task], [host])  # a new shard is sent every piece again
            return
        if problem.kind == "disk-full":
            self._vacate(host)
            if task.shard and task.shard.host != host.name:
                self._requeue(task)
                return
        effort.problems.append(problem)
        tried = {problem.host for problem in effort.problems}
        untried = [other for other in self._candidates(task) if other.name not in tried]
        hopeless = problem.kind == "refused" or (problem.kind == "bad-input" and not untried)
        if hopeless or len(effort.problems) > self.rules.retries:
            if not effort.running:
                self._give_up(task, problem)
        elif task.shard and untried and len(effort.problems) > 1:
            self._place([task], untried)  # two failures may be the host's fault
        else:
            self._requeue(task)

    def _give_up(self, task: Task, problem: m.Problem) -> None:
        problems = self._efforts[task].problems
        if problem.file is None or not self.rules.allow_partial:
            alike = {
                other.host
                for effort in self._efforts.values()
                for other in effort.problems
                if other.message == problem.message
            }
            raise _Failed(m.Fail("task", task.id, tuple(problems), tuple(sorted(alike))))
        problems.clear()
        self._decide(m.Skipped((problem.file,), problem.host, problem.message))

    def _count_setback(self, task: Task, problem: m.Problem) -> None:
        self._efforts[task].setbacks += 1
        if self._efforts[task].setbacks > MAX_SETBACKS:
            raise _Failed(m.Fail("transfer", task.id, (problem,), (problem.host,)))

    def _back_up_stragglers(self) -> None:
        idle = [h for h in self.hosts.values() if h.has_room and not (h.outrun or h.full)]
        for attempt in list(self.attempts.values()) if idle else ():
            task, effort = attempt.task, self._efforts[attempt.task]
            if len(effort.running) > 1 or effort.wants_backup or effort.backups >= MAX_BACKUPS:
                continue
            if not self._pace.is_slow(task, self.now - attempt.started):
                continue
            able = set(self._candidates(task)) - {attempt.host}
            if host := next((h for h in idle if h in able and h.has_room), None):
                effort.backups += 1
                if task.shard:
                    effort.wants_backup = True
                    idle.remove(host)
                    self._place([task], [host])
                else:
                    self._run(task, host)

    # Transfers

    def _place(self, tasks: Sequence[Task], among: Sequence[Host] = ()) -> None:
        """Gives consumers of one exchange new, empty shards."""
        if not tasks:
            return
        hosts = among or [host for host in self.hosts.values() if host.state != "lost"]
        best = min((host.full, host.state != "up") for host in hosts)
        slots = {h.name: h.slots for h in hosts if (h.full, h.state != "up") == best}
        load: Counter[str] = Counter()
        for shard in self.ledger.shards.values():
            load[shard.host] += sum(
                t.stage == tasks[0].stage and not (t.winner or t.ranges) for t in shard.tasks
            )
        old = dict.fromkeys(task.shard for task in tasks if task.shard)
        for name, hand in policy.deal(tasks, slots, load).items():
            self._decide(m.Placed(self._new_id("s"), name, tuple(task.id for task in hand)))
        for shard in old:
            if not shard.tasks:
                self._drop(shard)
        exchange = tasks[0].source
        assert exchange
        self._begin_rounds(exchange)

    def _drop(self, shard: Shard) -> None:
        host = self.hosts[shard.host]
        for transfer in list(host.transfers.values()):
            if isinstance(transfer, Shipment) and transfer.shard is shard:
                self._cancel(transfer.id)
        # Invariant 9: an attempt whose task has moved on may still be reading it.
        if host.state == "up" and not any(a.task.shard for a in host.running.values()):
            self._commands.append(m.DropShard(host.name, shard.id))

    def _vacate(self, host: Host) -> None:
        """Moves what can be moved off a full disk."""
        host.full = True
        others = [h for h in self.hosts.values() if h.state != "lost" and not h.full]
        for shard in self._shards_on(host) if others else ():
            self._place([task for task in shard.tasks if not self._efforts[task].running], others)

    def _shards_on(self, host: Host) -> list[Shard]:
        return [shard for shard in self.ledger.shards.values() if shard.host == host.name]

    def _routes(self, outbox: Outbox) -> Routes:
        routes = self.hosts[outbox.host].routes
        if outbox not in routes:
            routes[outbox] = Routes(outbox)
        return routes[outbox]

    def _begin_rounds(self, exchange: Exchange) -> None:
        for outbox in exchange.outboxes.values():
            host = self.hosts[outbox.host]
            self._routes(outbox).begin_round(host.rank)
            self._stirred[host] = None

    def _send(self, host: Host) -> None:
        for routes in host.routes.values():
            while routes.waiting and host.state != "down" and host.sending < COPIES_PER_HOST:
                shard = routes.waiting.popleft()
                behind = routes.outbox.cursors[shard.id] < len(routes.outbox.log)
                reachable = self.hosts[shard.host].state == "up"
                if behind and reachable and shard not in routes.busy and shard.wanted:
                    self._ship(host, routes, shard)

    def _ship(self, host: Host, routes: Routes, shard: Shard) -> None:
        batch, cursor = routes.next_batch(shard)
        winners = list(filter(self.ledger.is_winner, batch))
        if host.state == "lost":
            self._redo_lost([self.ledger.tasks[won.task] for won in winners])
            winners = []
        if not winners:
            self._deliver(routes, shard, cursor, {})
            return
        name = self._new_id("c")
        outputs = tuple(m.Output(won.task, won.attempt, won.produced.digest) for won in winners)
        shipment = self.transfers[name] = Shipment(name, routes, shard, outputs, cursor)
        host.transfers[name] = self.hosts[shard.host].transfers[name] = shipment
        host.sending += 1
        routes.busy.add(shard)
        partitions = tuple(task.partition for task in shard.tasks)
        self._commands.append(m.Ship(name, host.name, shard.host, shard.id, partitions, outputs))

    def _deliver(self, routes: Routes, shard: Shard, cursor: int, records: dict[int, int]) -> None:
        self._decide(m.Delivered(shard.id, routes.outbox.host, cursor, records))
        if cursor < routes.released:
            routes.waiting.append(shard)
        self._offer([shard])

    def _collect(self, task: Task) -> None:
        won, effort = task.winner, self._efforts[task]
        if won and not (task.collected or effort.collection):
            name = self._new_id("p")
            effort.collection = self.transfers[name] = Collection(name, task, won)
            self.hosts[won.host].transfers[name] = effort.collection
            self._commands.append(m.Collect(name, won.host, task.id, won.attempt, won.produced))

    def _end_transfer(self, name: str) -> Shipment | Collection | None:
        transfer = self.transfers.pop(name, None)
        if isinstance(transfer, Shipment):
            source = self.hosts[transfer.routes.outbox.host]
            del source.transfers[name]
            self.hosts[transfer.shard.host].transfers.pop(name, None)
            source.sending -= 1
            transfer.routes.busy.remove(transfer.shard)
            self._stirred[source] = None
        elif transfer:
            del self.hosts[transfer.won.host].transfers[name]
            self._efforts[transfer.task].collection = None
        return transfer

    def _on_transfer_ended(self, transfer: Shipment | Collection, event: m.Event) -> None:
        match transfer, event:
            case Shipment(), m.Shipped(records=records):
                # Invariant 5: this is the only event that moves a cursor over a winner.
                self.hosts[transfer.shard.host].drops = 0
                transfer.routes.failures.pop(transfer.shard.id, None)
                self._deliver(transfer.routes, transfer.shard, transfer.cursor, records)
            case Shipment(), m.TransferFailed(problem=problem):
                self._on_shipment_failed(transfer, problem)
            case Collection(), m.PartCollected():
                self._decide(m.Collected(transfer.task.id))
            case Collection(), m.TransferFailed(problem=problem):
                self._count_setback(transfer.task, problem)
                if problem.kind == "damaged":
                    self._decide(m.Revoked(transfer.task.id))
                else:
                    self._collect(transfer.task)

    def _on_shipment_failed(self, shipment: Shipment, problem: m.Problem) -> None:
        routes, shard = shipment.routes, shipment.shard
        if output := next((o for o in shipment.outputs if o.attempt == problem.attempt), None):
            task = self.ledger.tasks[output.task]
            if task.winner and task.winner.attempt == output.attempt:
                self._count_setback(task, problem)
                self._decide(m.Revoked(task.id))
            routes.waiting.append(shard)
            return
        if problem.kind == "disk-full":
            self._vacate(self.hosts[problem.host])
        routes.failures[shard.id] += 1
        if routes.failures[shard.id] > self.rules.retries + EXTRA_COPY_RETRIES:
            raise _Failed(m.Fail("transfer", None, (problem,), (routes.outbox.host, shard.host)))
        routes.busy.add(shard)
        resume_at = self.now + 0.1 * 2 ** min(routes.failures[shard.id], 8)
        heapq.heappush(self.pauses, (resume_at, shipment.id, shipment))

    # Hosts and time

    def _on_host_up(self, host: Host, event: m.HostUp) -> None:
        if event.session <= host.session:
            return
        self._on_host_down(host, host.session)
        host.session = event.session
        if host.state == "lost":
            return
        host.state = "up"
        del self.deadlines[host.name]
        self._stirred[host] = None
        if self.ledger.disks.get(host.name, event.disk) != event.disk:
            for shard in self._shards_on(host):
                self._place(list(shard.tasks), [host])
            for task in self._outputs_on(host):
                self._decide(m.Revoked(task.id))
        if self.ledger.disks.get(host.name) != event.disk:
            self._decide(m.DiskSeen(host.name, event.disk))
        for shard in self._shards_on(host):
            for outbox in shard.exchange.outboxes.values():
                self._routes(outbox).waiting.append(shard)
                self._stirred[self.hosts[outbox.host]] = None
        for routes in host.routes.values():
            routes.begin_round(host.rank)
        if event.session > 1 or self.ledger.epoch > 1:
            for task in self._outputs_on(host):
                if task.sink is None:
                    self._collect(task)

    def _outputs_on(self, host: Host) -> list[Task]:
        tasks = self.ledger.tasks.values()
        return [t for t in tasks if t.winner and t.winner.host == host.name and not t.collected]

    def _on_host_down(self, host: Host, session: int) -> None:
        if session < host.session:
            return
        host.session = session
        if host.state != "up":
            return
        host.state = "down"
        host.drops += 1
        patience = self.rules.host_timeout if host.drops <= MAX_DROPS else 0
        self.deadlines[host.name] = self.now + patience
        # The worker kills its tasks and keeps its data. No attempt is charged for this.
        interrupted = [attempt.task for attempt in host.running.values()]
        for work in [*host.running, *host.transfers]:
            self._cancel(work)
        for task in interrupted:
            self._requeue(task)
        if host.drops > MAX_DROPS:
            self._lose(host)

    def _on_tick(self, now: float) -> None:
        self.now = max(self.now, now)
        while self.pauses and self.pauses[0][0] <= self.now:
            shipment = heapq.heappop(self.pauses)[2]
            shipment.routes.busy.remove(shipment.shard)
            shipment.routes.waiting.append(shipment.shard)
            self._stirred[self.hosts[shipment.routes.outbox.host]] = None
        overdue = [name for name, deadline in self.deadlines.items() if deadline < self.now]
        if overdue and any(host.state == "up" for host in self.hosts.values()):
            for name in overdue:
                self._lose(self.hosts[name])
        elif overdue and len(overdue) == len(self.deadlines):
            # The fault may well be the coordinator's, so nothing is written off.
            raise _Failed(m.Fail("no-hosts", hosts=tuple(self.hosts)))
        if self.rules.speculate:
            self._back_up_stragglers()

    def _lose(self, host: Host) -> None:
        host.state = "lost"
        del self.deadlines[host.name]
        self._commands.append(m.Abandon(host.name))
        if all(other.state == "lost" for other in self.hosts.values()):
            raise _Failed(m.Fail("no-hosts", hosts=tuple(self.hosts)))
        self._give_up_lost_input()
        for shard in self._shards_on(host):
            self._place(list(shard.tasks))
        self._redo_lost([task for task in self._outputs_on(host) if task.sink is None])
        for queue in host.queues:
            for task in list(queue):
                if task.spec and (queue is host.queues[0] or task.spec.preferred == host.name):
                    self._requeue(task)
        for routes in host.routes.values():
            routes.begin_round(host.rank)
        self._stirred[host] = None

    def _redo_lost(self, tasks: Sequence[Task]) -> None:
        # Checked before revoking, so that a resume can still use what the host had finished.
        if not all(map(self._candidates, tasks)):
            self._give_up_lost_input(tasks)
        for task in tasks:
            if task.winner:
                self._decide(m.Revoked(task.id))

    def _give_up_lost_input(self, finished: Sequence[Task] = ()) -> None:
        """Fails the job, or skips the files, where needed input is on lost hosts alone."""
        needed = [*finished, *(task for task in self.ledger.maps if task.winner is None)]
        files: dict[str, set[int]] = defaultdict(set)
        for task in needed:
            if task.spec and task.spec.hosts and not self._candidates(task):
                files[task.spec.hosts[0]].update(self.ledger.files_of(task))
        if files and not self.rules.allow_partial:
            lost = tuple(name for name, host in self.hosts.items() if host.state == "lost")
            held = (t for t in self.ledger.maps if not self._candidates(t))
            listed = {file for task in held for file in self.ledger.files_of(task)}
            raise _Failed(m.Fail("lost-input", hosts=lost, files=tuple(sorted(listed))))
        for name, numbers in files.items():
            if remaining := sorted(numbers - self.ledger.skipped.keys()):
                self._decide(m.Skipped(tuple(remaining), name, "the host was lost"))


def _busyness(host: Host) -> float:
    return (len(host.running) + len(host.queues[0])) / host.slots
