"""The state of one run, and the moves that the rules for tasks, transfers and hosts share."""

from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Sequence

from sshmr.scheduler import in_flight, policy
from sshmr.scheduler import messages as m
from sshmr.scheduler.capacity import Capacity, Claim
from sshmr.scheduler.in_flight import Attempt, Collection, HostState, SendQueue, Shipment
from sshmr.scheduler.ledger import Exchange, Ledger, Outbox, Shard, Task

MAX_DATA_LOSSES = 8


class Failed(Exception):
    """Ends the run. Its one argument is the `Abort`."""


class State:
    def __init__(
        self,
        work: m.Work,
        rules: m.Policy,
        facts: Iterable[m.Fact] = (),
        capacity: Capacity | None = None,
        job: str = "",
    ) -> None:
        """The client's jobs share its `capacity`, and are known there by their `job` ids."""
        self.rules, self.job = rules, job
        self.ledger = Ledger(work, facts)
        accounts = Capacity() if capacity is None else capacity
        self.hosts: dict[str, HostState] = {}
        for rank, (name, slots) in enumerate(work.slots.items()):
            claim = Claim(job, slots, work.needs, work.gpus.get(name, ()))
            self.hosts[name] = HostState(
                name, rank, accounts[name], claim, "down" if slots else "joining"
            )
        self.offered = in_flight.Pool(list(self.hosts.values()), deque())  # maps for any host
        self.attempts: dict[str, Attempt] = {}
        self.transfers: dict[str, Shipment | Collection] = {}
        self.deadlines: dict[str, float] = {}  # for hosts that are down
        self.pauses: list[tuple[float, str, Shipment]] = []  # failed copies, as a heap
        self.tries: dict[Task, in_flight.TaskAttempts] = defaultdict(in_flight.TaskAttempts)
        self.pace = policy.Pace()
        self.now = 0.0
        self.commands: list[m.Command] = []
        self.ready: dict[HostState, None] = {}  # hosts that may be able to start something
        self.parts_unverified = rules.keep_remote  # they may have been lost since they were checked
        self._serial = 0

    def decide(self, fact: m.Fact) -> None:
        self.commands.append(fact)
        for task in self.ledger.apply(fact):
            self.cancel_attempts(task)
            if collection := self.tries[task].collection:
                self.cancel(collection.id)
            self.requeue(task)

    def new_id(self, prefix: str) -> str:
        # Invariant 2: a stalled process may still write to whatever an old id names.
        self._serial += 1
        return f"{prefix}-{self.ledger.epoch}x{self._serial}"

    def mark_ready(self, hosts: Iterable[HostState]) -> None:
        self.ready.update(dict.fromkeys(hosts))

    # Ending what is in flight

    def end_attempt(self, name: str) -> Attempt | None:
        if attempt := self.attempts.pop(name, None):
            del attempt.host.running[name]
            attempt.host.account.give_back(attempt.host.claim, attempt.gpus)
            self.tries[attempt.task].running.remove(attempt)
            self.ready[attempt.host] = None
        return attempt

    def end_transfer(self, name: str) -> Shipment | Collection | None:
        transfer = self.transfers.pop(name, None)
        if isinstance(transfer, Shipment):
            source = self.hosts[transfer.send_queue.outbox.host]
            del source.transfers[name]
            self.hosts[transfer.shard.host].transfers.pop(name, None)
            source.sending -= 1
            transfer.send_queue.busy.remove(transfer.shard)
            self.ready[source] = None
        elif transfer:
            del self.hosts[transfer.won.host].transfers[name]
            self.tries[transfer.task].collection = None
        return transfer

    def cancel(self, work: str) -> None:
        if self.end_attempt(work) or self.end_transfer(work):
            self.commands.append(m.Cancel(work))

    def cancel_attempts(self, task: Task) -> None:
        tries = self.tries[task]
        tries.wants_backup = False
        for attempt in list(tries.running):
            self.cancel(attempt.id)

    # Queues

    def candidates(self, task: Task) -> Iterator[HostState]:
        """The hosts, not yet lost, that could run the task."""
        names = task.spec.hosts if task.spec and self.ledger.files_of(task) else ()
        return (h for h in map(self.hosts.__getitem__, names or self.hosts) if h.state != "lost")

    def has_space_for(self, task: Task) -> bool:
        return any(not host.full for host in self.candidates(task))

    def needs_attempt(self, task: Task) -> bool:
        if task.winner or task.id not in self.ledger.tasks:
            return False
        return not self.tries[task].running or self.tries[task].wants_backup

    def set_waiting(self, host: HostState, is_waiting: bool) -> None:
        """Joins or leaves the host's line, and wakes the job whose turn it is."""
        if (turn := host.account.set_waiting(host.claim, is_waiting)) not in (None, self.job):
            self.commands.append(m.Wake(str(turn), host.name))

    def drop(self, task: Task, problem: m.Problem | None) -> None:
        self.decide(m.Dropped(task.id, task.partition, problem))
        self.tries.pop(task, None)

    def is_awaited(self, shard: Shard) -> bool:
        """Whether the job cannot go on without it. A backup's shard is only a convenience."""
        return any(not (task.winner or self.tries[task].running) for task in shard.tasks)

    def requeue(self, task: Task, is_urgent: bool = True) -> None:
        if task.shard:
            self.offer(task.shard)
            self.request_missing_outputs(task.shard)  # it was not served while nothing awaited it
        elif task.spec and (hosts := list(self.candidates(task))):
            tries = self.tries[task]
            failures = Counter([*tries.data_losses, *(problem.host for problem in tries.problems)])
            if self.ledger.is_open:  # where a busy host may stay so for ever
                hosts = [host for host in hosts if host.has_room and not host.full] or hosts
            host = min(hosts, key=lambda h: (h.full, failures[h.name], h.state != "up", h.load))
            (host.queue.appendleft if is_urgent else host.queue.append)(task)
            self.ready[host] = None
        elif task.spec:
            self.give_up_lost_input()

    def offer(self, shard: Shard) -> None:
        if shard.complete:
            host = self.hosts[shard.host]
            waiting = sorted(filter(self.needs_attempt, shard.tasks), key=policy.size_of)
            host.queue.extend(reversed(waiting))
            self.ready[host] = None

    # Shards

    def shards_on(self, host: HostState) -> list[Shard]:
        return [shard for shard in self.ledger.shards.values() if shard.host == host.name]

    def place(self, tasks: list[Task], among: Sequence[HostState] = ()) -> None:
        """Gives consumers of one exchange new, empty shards, and retires those left unused."""
        if not tasks:
            return
        hosts = among or [host for host in self.hosts.values() if host.state != "lost"]
        best = min((host.full, host.state != "up") for host in hosts)
        slots = {h.name: h.claim.slots for h in hosts if (h.full, h.state != "up") == best}
        load: Counter[str] = Counter()
        for shard in self.ledger.shards.values():
            unfinished = (task for task in shard.tasks if not (task.winner or task.ranges))
            load[shard.host] += sum(task.stage == tasks[0].stage for task in unfinished)
        old = dict.fromkeys(task.shard for task in tasks if task.shard)
        for name, hand in policy.deal(tasks, slots, load).items():
            self.decide(placed := m.Placed(self.new_id("s"), name, tuple(t.id for t in hand)))
            self.offer(self.ledger.shards[placed.shard])  # complete if there are no producers
            self.request_missing_outputs(self.ledger.shards[placed.shard])
        for shard in (shard for shard in old if not shard.tasks):
            host = self.hosts[shard.host]
            for transfer in list(host.transfers.values()):
                if isinstance(transfer, Shipment) and transfer.shard is shard:
                    self.cancel(transfer.id)
            host.retired.append(shard)
            self.ready[host] = None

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
        can_run = (any(h.state == "up" for h in self.candidates(t)) for t in self.ledger.maps)
        if others and (self.can_copy_input(task) or all(can_run)):
            self.place([task], others)

    def vacate(self, host: HostState) -> None:
        """Moves what can be moved off a full disk."""
        if not host.full:
            host.full = True
            self.mark_ready(self.hosts.values())  # one that was full may now be the last resort
        others = [h for h in self.hosts.values() if h.state != "lost" and not h.full]
        for shard in self.shards_on(host) if others else ():
            self.place([task for task in shard.tasks if not self.tries[task].running], others)

    def send_queue(self, outbox: Outbox) -> SendQueue:
        queues = self.hosts[outbox.host].send_queues
        return queues.get(outbox) or queues.setdefault(outbox, SendQueue(outbox))

    def request_missing_outputs(self, shard: Shard) -> None:
        """Queues transfers of the map outputs that this shard lacks."""
        for outbox in shard.exchange.outboxes.values():
            if outbox.cursors[shard.id] < len(outbox.log):
                self.send_queue(outbox).waiting.append(shard)
                self.ready[self.hosts[outbox.host]] = None

    def begin_rounds(self, exchange: Exchange) -> None:
        for outbox in exchange.outboxes.values():
            host = self.hosts[outbox.host]
            self.send_queue(outbox).begin_round(host.rank)
            self.ready[host] = None

    # Lost data

    def note_data_loss(self, task: Task, problem: m.Problem) -> None:
        data_losses = self.tries[task].data_losses
        data_losses.append(problem.host)
        if len(data_losses) > MAX_DATA_LOSSES:
            raise Failed(m.Abort("transfer", task.id, (problem,), (problem.host,)))
        if problem.kind == "damaged" and data_losses.count(problem.host) > 1:
            self.move_away(task, data_losses)  # that disk may spoil whatever it is given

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
        if self.ledger.is_open:
            for task in filter(self._is_stranded, needed):
                self.drop(task, None)
            return
        files: dict[str, set[int]] = defaultdict(set)
        for task in needed:
            if task.spec and self._is_stranded(task):
                files[task.spec.hosts[0]].update(self.ledger.files_of(task))
        if files and not self.rules.allow_partial:
            lost = tuple(name for name, host in self.hosts.items() if host.state == "lost")
            held = filter(self._is_stranded, self.ledger.maps)
            listed = {file for task in held for file in self.ledger.files_of(task)}
            raise Failed(m.Abort("lost-input", hosts=lost, files=tuple(sorted(listed))))
        for name, numbers in files.items():
            if remaining := sorted(numbers - self.ledger.skipped.keys()):
                self.decide(m.Skipped(tuple(remaining), name, "the host was lost"))
