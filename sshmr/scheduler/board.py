"""The state of one run, and the moves that the rules for tasks, transfers and hosts share."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from sshmr.scheduler import messages as m
from sshmr.scheduler import policy
from sshmr.scheduler.flight import Attempt, Collection, Effort, Host, Routes, Shipment
from sshmr.scheduler.ledger import Exchange, Ledger, Outbox, Shard, Task

MAX_SETBACKS = 8


class Failed(Exception):
    def __init__(self, failure: m.Fail) -> None:
        self.failure = failure


class Board:
    def __init__(self, work: m.Work, rules: m.Policy, facts: Iterable[m.Fact] = ()) -> None:
        self.rules = rules
        self.ledger = Ledger(work, facts)
        self.hosts = {n: Host(n, slots, i) for i, (n, slots) in enumerate(work.slots.items())}
        self.attempts: dict[str, Attempt] = {}
        self.transfers: dict[str, Shipment | Collection] = {}
        self.deadlines: dict[str, float] = {}  # for hosts that are down
        self.pauses: list[tuple[float, str, Shipment]] = []  # failed copies, as a heap
        self.efforts: dict[Task, Effort] = defaultdict(Effort)
        self.pace = policy.Pace()
        self.now = 0.0
        self.commands: list[m.Command] = []
        self.stirred: dict[Host, None] = {}  # hosts that may be able to start something
        self.parts_in_doubt = rules.keep_remote  # they may have been lost since they were checked
        self._serial = 0

    def decide(self, fact: m.Fact) -> None:
        self.commands.append(fact)
        for task in self.ledger.apply(fact):
            self.cancel_attempts(task)
            if collection := self.efforts[task].collection:
                self.cancel(collection.id)
            self.requeue(task)

    def new_id(self, prefix: str) -> str:
        # Invariant 2: a stalled process may still write to whatever an old id names.
        self._serial += 1
        return f"{prefix}-{self.ledger.epoch}x{self._serial}"

    def stir(self, hosts: Iterable[Host]) -> None:
        self.stirred.update(dict.fromkeys(hosts))

    # Ending what is in flight

    def end_attempt(self, name: str) -> Attempt | None:
        attempt = self.attempts.pop(name, None)
        if attempt:
            del attempt.host.running[name]
            self.efforts[attempt.task].running.remove(attempt)
            self.stirred[attempt.host] = None
        return attempt

    def end_transfer(self, name: str) -> Shipment | Collection | None:
        transfer = self.transfers.pop(name, None)
        if isinstance(transfer, Shipment):
            source = self.hosts[transfer.routes.outbox.host]
            del source.transfers[name]
            self.hosts[transfer.shard.host].transfers.pop(name, None)
            source.sending -= 1
            transfer.routes.busy.remove(transfer.shard)
            self.stirred[source] = None
        elif transfer:
            del self.hosts[transfer.won.host].transfers[name]
            self.efforts[transfer.task].collection = None
        return transfer

    def cancel(self, work: str) -> None:
        if self.end_attempt(work) or self.end_transfer(work):
            self.commands.append(m.Cancel(work))

    def cancel_attempts(self, task: Task) -> None:
        effort = self.efforts[task]
        effort.wants_backup = False
        for attempt in list(effort.running):
            self.cancel(attempt.id)

    # Queues

    def candidates(self, task: Task) -> Iterator[Host]:
        """The hosts, not yet lost, that could run the task."""
        names = task.spec.hosts if task.spec and self.ledger.files_of(task) else ()
        return (h for h in map(self.hosts.__getitem__, names or self.hosts) if h.state != "lost")

    def has_space_for(self, task: Task) -> bool:
        return any(not host.full for host in self.candidates(task))

    def needs_attempt(self, task: Task) -> bool:
        effort = self.efforts[task]
        return task.winner is None and (not effort.running or effort.wants_backup)

    def is_awaited(self, shard: Shard) -> bool:
        """Whether the job cannot go on without it. A backup's shard is only a convenience."""
        return any(not (task.winner or self.efforts[task].running) for task in shard.tasks)

    def requeue(self, task: Task) -> None:
        if task.shard:
            self.offer(task.shard)
            self.summon(task.shard)  # it was not served while nothing awaited it
        elif task.spec and (hosts := list(self.candidates(task))):
            effort = self.efforts[task]
            failures = Counter([*effort.setbacks, *(problem.host for problem in effort.problems)])
            host = min(hosts, key=lambda h: (h.full, failures[h.name], h.state != "up", h.load))
            host.queue.appendleft(task)
            self.stirred[host] = None
        elif task.spec:
            self.give_up_lost_input()

    def offer(self, shard: Shard) -> None:
        if shard.complete:
            host = self.hosts[shard.host]
            waiting = sorted(filter(self.needs_attempt, shard.tasks), key=policy.size_of)
            host.queue.extend(reversed(waiting))
            self.stirred[host] = None

    # Shards

    def shards_on(self, host: Host) -> list[Shard]:
        return [shard for shard in self.ledger.shards.values() if shard.host == host.name]

    def place(self, tasks: Sequence[Task], among: Sequence[Host] = ()) -> None:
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
            self.decide(placed := m.Placed(self.new_id("s"), name, tuple(t.id for t in hand)))
            self.offer(self.ledger.shards[placed.shard])  # complete if there are no producers
            self.summon(self.ledger.shards[placed.shard])
        for shard in old:
            if not shard.tasks:
                self._retire(shard)

    def _retire(self, shard: Shard) -> None:
        host = self.hosts[shard.host]
        for transfer in list(host.transfers.values()):
            if isinstance(transfer, Shipment) and transfer.shard is shard:
                self.cancel(transfer.id)
        host.retired.append(shard)
        self.stirred[host] = None

    def can_copy_input(self, task: Task) -> bool:
        """If not, a consumer that leaves its shard gives up the only copy of some pieces."""
        assert task.source
        return not any(
            box.winners(0, box.wiped if self.hosts[box.host].state == "up" else len(box.log))
            for box in task.source.outboxes.values()
        )

    def move_away(self, task: Task, suspects: Container[str]) -> None:
        """Moves a consumer to a better host, unless that would risk its input."""
        if not (task.shard and task.shard.host in suspects):
            return
        healthy = (host for host in self.hosts.values() if host.state == "up" and not host.full)
        others = [host for host in healthy if host.name not in suspects]
        if others and (self.can_copy_input(task) or all(map(self._can_run_now, self.ledger.maps))):
            self.place([task], others)

    def _can_run_now(self, task: Task) -> bool:
        return any(host.state == "up" for host in self.candidates(task))

    def vacate(self, host: Host) -> None:
        """Moves what can be moved off a full disk."""
        if not host.full:
            host.full = True
            self.stir(self.hosts.values())  # hosts that were full before may be the last resort
        others = [h for h in self.hosts.values() if h.state != "lost" and not h.full]
        for shard in self.shards_on(host) if others else ():
            self.place([task for task in shard.tasks if not self.efforts[task].running], others)

    def routes(self, outbox: Outbox) -> Routes:
        routes = self.hosts[outbox.host].routes
        if outbox not in routes:
            routes[outbox] = Routes(outbox)
        return routes[outbox]

    def summon(self, shard: Shard) -> None:
        """Has every outbox that the shard is behind serve it."""
        for outbox in shard.exchange.outboxes.values():
            if outbox.cursors[shard.id] < len(outbox.log):
                self.routes(outbox).waiting.append(shard)
                self.stirred[self.hosts[outbox.host]] = None

    def begin_rounds(self, exchange: Exchange) -> None:
        for outbox in exchange.outboxes.values():
            host = self.hosts[outbox.host]
            self.routes(outbox).begin_round(host.rank)
            self.stirred[host] = None

    # Lost data

    def suffer_setback(self, task: Task, problem: m.Problem) -> None:
        setbacks = self.efforts[task].setbacks
        setbacks.append(problem.host)
        if len(setbacks) > MAX_SETBACKS:
            raise Failed(m.Fail("transfer", task.id, (problem,), (problem.host,)))
        if problem.kind == "damaged" and setbacks.count(problem.host) > 1:
            self.move_away(task, setbacks)  # that disk may spoil whatever it is given

    def redo_lost(self, tasks: Sequence[Task]) -> None:
        # Checked before revoking, so that a resume can still use what the host had finished.
        if any(map(self._is_stranded, tasks)):
            self.give_up_lost_input(tasks)
        for task in tasks:
            if task.winner:
                self.decide(m.Revoked(task.id))

    def _is_stranded(self, task: Task) -> bool:
        return not any(self.candidates(task))

    def give_up_lost_input(self, finished: Sequence[Task] = ()) -> None:
        """Fails the job, or skips the files, where needed input is on lost hosts alone."""
        needed = [*finished, *(task for task in self.ledger.maps if task.winner is None)]
        files: dict[str, set[int]] = defaultdict(set)
        for task in needed:
            if task.spec and self._is_stranded(task):
                files[task.spec.hosts[0]].update(self.ledger.files_of(task))
        if files and not self.rules.allow_partial:
            lost = tuple(name for name, host in self.hosts.items() if host.state == "lost")
            held = filter(self._is_stranded, self.ledger.maps)
            listed = {file for task in held for file in self.ledger.files_of(task)}
            raise Failed(m.Fail("lost-input", hosts=lost, files=tuple(sorted(listed))))
        for name, numbers in files.items():
            if remaining := sorted(numbers - self.ledger.skipped.keys()):
                self.decide(m.Skipped(tuple(remaining), name, "the host was lost"))
