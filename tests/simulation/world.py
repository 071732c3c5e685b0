"""Plays one scenario: the clock, the network, the coordinator's driver and journal, and the user.

When the coordinator dies, the user resumes the job. When the job fails, the user first mends what
is broken, or goes without a lost host. So every scenario ends with a result to check.
Open work cannot be resumed, so it is checked however it ends. Several worlds may share one client.
"""

import heapq
import json
import random
from collections import Counter
from math import inf

import msgspec

from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m
from sshmr.scheduler.capacity import Capacity
from tests.simulation import records
from tests.simulation.faults import FAULTS
from tests.simulation.machine import Link, Machine, Trouble
from tests.simulation.referee import Referee, require
from tests.simulation.scenario import RAM

TICK_SECONDS = 0.5
SILENCE_SECONDS = 1.0  # until heartbeats find a dead link
MAX_SECONDS = 2000


def play_together(worlds):
    """Runs the worlds as jobs of one client, on one clock."""
    capacity, jobs = Capacity(), {f"job{n}": world for n, world in enumerate(worlds)}
    for name, world in jobs.items():
        world.name, world.capacity, world.jobs = name, capacity, jobs
        for host in world.scenario.slots:
            capacity[host].all_ram = RAM
    for world in worlds:
        world.begin_run()
    while going := [world for world in worlds if not world.is_over]:
        min(going, key=lambda world: world.next_time).step()
    require(
        not any(a.used or a.line or a.ram or a.gpus for a in capacity.values()),
        "every slot is given back",
    )
    return worlds


class World:
    def __init__(self, scenario, make_scheduler=Scheduler, trace=None):
        self.scenario, self.work, self.rules = scenario, scenario.work, scenario.rules
        self.rng = random.Random(~scenario.seed)
        self.machines = {name: Machine(name, scenario) for name in self.work.slots}
        self.now = 0.0
        self.mishaps = Counter()  # failures that await the next task or copy
        self.journal = []
        self.parts = {}  # on the coordinator's disk, by attempt
        self.names = set()
        self.arrived = {}  # by shard and attempt: the journal's length when it was acknowledged
        self.read_by = {}  # by attempt: the pieces that it read
        self.seen = Counter()  # commands, faults and endings, by name
        self.writes = 0
        self.is_over = False
        self.referee = None
        self.absent = set()  # hosts that could not join
        self.wakes = Counter()  # by host: those that are on their way to this job
        self._make_scheduler, self._trace = make_scheduler, trace
        self._faults = scenario.faults[::-1]
        self._agenda = []
        self._serial = self._events = self._durable = self._runs = 0

    def play(self):
        return play_together([self])[0]

    # The coordinator

    def begin_run(self):
        self._runs += 1
        self._ending = None
        self.referee = Referee(self)
        journal, client = self._read_journal(), (self.capacity, self.name)
        self.scheduler = self._make_scheduler(self.work, self.rules, journal, *client)
        self._obey(self.scheduler.start(self.now, self.referee.lost_parts))
        for machine in self.machines.values():
            machine.link.state = "dead"
            machine.link = Link()
            self._after(self.scenario.joins.get(machine.name, 0), self._connect, machine)
        self._after(TICK_SECONDS, self._tick)
        if self.scenario.cancelled_at is not None:
            self._after(self.scenario.cancelled_at, self.end_run, "cancelled")
        for time in self.scenario.sleeps:
            self._after(time, FAULTS["sleep"], self, None)

    @property
    def next_time(self):
        return self.now if self._ending else self._agenda[0][0]

    def step(self):
        if self._ending:
            return self._after_run(self._ending)
        self.now, _, run, action, arguments = heapq.heappop(self._agenda)
        if run in (None, self._runs):
            action(*arguments)
        while self._faults and self._faults[-1][0] <= self._events and not self._ending:
            _, kind, host = self._faults.pop()
            self._note(kind, host)
            FAULTS[kind](self, self.machines[host])

    def _after_run(self, ending):
        self.referee.flying.clear()
        self.wakes.clear()
        for wake in self.scheduler.stop():
            self._wake(wake)
        if ending.startswith("failed"):
            require(not self.scenario.recoverable, "a recoverable schedule succeeds")
        self.is_over = self.work.is_open or ending == "finished"
        if self.work.is_open:
            return self._check_open_work(ending)
        if ending == "finished":
            return self._check_result()
        self._lose_unsynced_facts()
        if ending.startswith("failed"):
            self._mend(ending)
        self.begin_run()

    def _wake(self, order):
        other = self.jobs[order.job]
        other.now = max(other.now, self.now)
        other.wakes[order.host] += 1
        other._after(0, other._take_turn, order.host)

    def _take_turn(self, host):
        self.wakes[host] -= 1
        self._handle(m.SlotFreed(host))

    def end_run(self, ending):
        self._note(ending)
        self._ending = ending

    def _note(self, name, *details):
        self.seen[name] += 1
        if self._trace:
            self._trace(f"{self.now:8.2f} !! {name}", *details)

    def _read_journal(self):
        text = json.dumps(msgspec.to_builtins(self.journal, str_keys=True))
        return msgspec.convert(json.loads(text), list[m.Fact], str_keys=True)

    def _lose_unsynced_facts(self):
        if self._ending != "crashed":
            self._durable = len(self.journal)
        elif self.rng.random() < 0.5:  # the power failed, and not just the process
            del self.journal[self.rng.randint(self._durable, len(self.journal)) :]
        self.arrived = {key: at for key, at in self.arrived.items() if at < len(self.journal)}

    def _mend(self, ending):
        gone = [machine for machine in self.machines.values() if machine.away_until == inf]
        for machine in self.machines.values():
            machine.mend()
        if ending == "failed: lost-input" and self.rng.random() < 0.5:
            self.rules = msgspec.structs.replace(self.rules, allow_partial=True)
            for machine in gone:
                machine.away_until = inf

    def _after(self, seconds, action, *arguments, outlives_run=False):
        self._serial += 1
        run = None if outlives_run else self._runs
        heapq.heappush(self._agenda, (self.now + seconds, self._serial, run, action, arguments))

    def _tick(self):
        require(self.now < MAX_SECONDS, "invariant 11: the job ends")
        self._after(TICK_SECONDS, self._tick)
        self._handle(m.Tick(self.now))
        self.referee.check_lines()

    def _post(self, event):
        delay = 0.0
        if self.scenario.noisy:
            delay = self.rng.random() ** 4
            if self.rng.random() < 0.15:
                self._after(self.rng.uniform(0, 4), self._handle, event)
        self._after(delay, self._handle, event)

    def _handle(self, event):
        self._hand_over(event)
        offers, ledger = self.scenario.offers, self.scheduler.ledger
        while not self._ending and self.scheduler.wants_map:
            if ledger.offers == len(offers):
                self._hand_over(m.NoMoreMaps())
            elif offers[ledger.offers][0] <= self.now:
                if shunning := self.scenario.shunnings.get(ledger.offers):
                    self._hand_over(shunning)
                self._hand_over(offer := m.MapOffered(ledger.offers, offers[ledger.offers][1]))
                self._hand_over(offer)  # a repeat, which must change nothing
            else:
                break

    def _hand_over(self, event):
        if self._ending:
            return
        stale = self.referee.hear(event)
        commands = self.scheduler.handle(event)
        if self._trace and (commands or not isinstance(event, m.Tick)):
            self._trace(f"{self.now:8.2f} <- {event}")
        if stale:
            self.seen["stale"] += 1
            require(not commands, "invariant 4: a stale or repeated event changes nothing")
        else:
            self._events += not isinstance(event, m.Tick | m.SlotFreed)
        self._obey(commands)

    def _obey(self, commands):
        for command in commands:
            if self._ending and not isinstance(command, m.Wake):
                continue
            if self._trace:
                self._trace(f"{self.now:8.2f}    -> {command}")
            self.seen[type(command).__name__] += 1
            self.referee.judge(command)
            self._carry_out(command)
        if not self._ending:
            self.referee.check_state(self.scheduler)

    def _carry_out(self, command):
        if isinstance(command, m.Fact):
            self._write(command)
            return
        match command:
            case m.Ship():
                hosts = command.source, command.destination
                self._begin(self._ship, command, command.transfer, 0.3, *hosts)
            case m.RunMap() | m.RunReduce():
                seconds = 8.0 if command.host == self.scenario.slow_host else 1.0
                self._begin(self._run_task, command, command.attempt, seconds, command.host)
            case m.Collect():
                self._begin(self._collect, command, command.transfer, 0.3, command.host)
            case m.DropShard():
                self._durable = len(self.journal)
                self.machines[command.host].shards.pop(command.shard, None)
            case m.Wake():
                self._wake(command)
            case m.Finish():
                self.end_run("finished")
            case m.Abort():
                self.end_run(f"failed: {command.cause}")

    def _write(self, fact):
        self.journal.append(fact)
        self.referee.account.apply(fact)
        self.writes += 1
        if self.writes in self.scenario.crashes:
            self.end_run("crashed")
        elif isinstance(fact, m.Began):
            self._durable = len(self.journal)

    # Connections

    def _connect(self, machine):
        is_joining = machine.name in self.scenario.joins and not machine.link.session
        if is_joining and (machine.name in self.scenario.absent or machine.away_until > self.now):
            self.absent.add(machine.name)
            return self._post(m.HostAbsent(machine.name))
        if machine.name in self.referee.abandoned or machine.away_until == inf:
            return
        if machine.away_until > self.now:
            self._after(machine.away_until - self.now + 0.01, self._connect, machine)
            return
        if machine.link.session or self._runs > 1:
            self._sweep(machine)
        machine.link = Link(machine.link.session + 1, "up")
        slots = self.scenario.slots[machine.name]
        self._post(m.HostUp(machine.name, machine.link.session, f"disk{machine.disk}", slots))
        if machine.after_connecting:
            self._after(0.1, machine.after_connecting, self, machine)

    def _sweep(self, machine):
        """On a reconnection the driver deletes what the journal does not mention."""
        self._durable = len(self.journal)
        won = {fact.attempt for fact in self.journal if isinstance(fact, m.Won)}
        placed = set(self.referee.account.shard_of.values())
        machine.outputs = {name: kept for name, kept in machine.outputs.items() if name in won}
        machine.shards = {name: kept for name, kept in machine.shards.items() if name in placed}

    def break_link(self, machine, away=0.0, state="dead"):
        machine.away_until = max(machine.away_until, self.now + away)
        if machine.link.state == "up":
            machine.link.state = state
            closed = state == "dead" and self.rng.random() < 0.5
            self._after(0 if closed else SILENCE_SECONDS, self._notice_break, machine)

    def _notice_break(self, machine):
        machine.link.state = "dead"
        self._post(m.HostDown(machine.name, machine.link.session))
        self._after(self.rng.uniform(0.1, 0.4), self._connect, machine)

    # Work on the hosts

    def _begin(self, work, order, name, seconds, *hosts):
        ends = [(mc, mc.link, mc.boots) for mc in map(self.machines.get, hosts)]
        if all(link.state in ("up", "mute") for _, link, _ in ends):
            seconds *= 0.5 + self.rng.random()
            seconds = max(seconds, self.scenario.runners_end - self.now)
            self._after(seconds, self._complete, work, order, name, ends, outlives_run=True)

    def _complete(self, work, order, name, ends):
        """Work that was cancelled or cut off may still write to a disk, and still report."""
        if any(machine.boots != boots for machine, _, boots in ends):
            return
        heard = all(link.state in ("up", "deaf") for _, link, _ in ends)
        if (heard and name in self.referee.flying) or self.rng.random() < 0.5:
            try:
                event = work(order)
            except Trouble as trouble:
                failed = m.TaskFailed if work == self._run_task else m.TransferFailed
                event = failed(name, trouble.problem)
            if heard:
                self._post(event)

    def _suffer(self, mishap, machine, kind):
        if self.mishaps[mishap]:
            self.mishaps[mishap] -= 1
            raise Trouble(machine, kind)

    def _run_task(self, order):
        machine = self.machines[order.host]
        self._suffer("task", machine, "error")
        salt = 0 if self.scenario.repeatable else self._serial
        self._serial += 1
        run = machine.run_map if isinstance(order, m.RunMap) else machine.run_reduce
        event = run(order, salt)
        if machine.after_a_task:
            self._after(0.05, machine.after_a_task, self, machine)
        return event

    def _ship(self, order):
        source, target = self.machines[order.source], self.machines[order.destination]
        bundle = source.pack(order)
        self._suffer("copy", source, "error")
        self._suffer("garble", target, "damaged")
        return target.accept(order, bundle)

    def _collect(self, order):
        machine = self.machines[order.host]
        self._suffer("copy", machine, "error")
        self._suffer("garble", machine, "damaged")
        self.parts[order.attempt] = machine.read_part(order)
        return m.PartCollected(order.transfer)

    # The result

    def _check_open_work(self, ending):
        ends = Counter(f.task for f in self.journal if isinstance(f, m.Won | m.Dropped))
        require(set(ends.values()) <= {1}, "a map of open work ends once")
        if ending == "finished":
            require(len(ends) == len(self.scenario.offers), "open work ends when all its maps have")
            kept = self.scheduler.ledger.tasks, self.scheduler.ledger.maps, self.scheduler.tries
            require(not any(kept), "open work forgets what has ended")

    def _check_result(self):
        ledger, scenario = self.scheduler.ledger, self.scenario
        result = [record for task in ledger.parts() for record in self.parts[task.winner.attempt]]
        expected = records.run_each_task_once(self.work, ledger.skipped, result, scenario.skewed)
        require(sorted(result) == sorted(expected), "the result is that of each task run once")
        require(not (scenario.recoverable and ledger.skipped), "a recoverable result is complete")
        if self.work.shuffles and self.work.shuffles[-1].ranges:
            keys = [origin[1] for _, origin in result]
            require(keys == sorted(keys), "key ranges are published in order")
        if not (scenario.faults or scenario.crashes or self.rules.speculate):
            runs = self.seen["RunMap"] + self.seen["RunReduce"]
            require(runs == len(ledger.tasks), "invariant 12: without faults each task runs once")
