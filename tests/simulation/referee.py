"""Judges every command against the invariants, from its own account of events and facts."""

from collections import Counter, defaultdict

from sshmr.scheduler import messages as m
from tests.simulation.scenario import RAM

PATIENCE_SLACK = 1.0  # the scheduler knows the time only from ticks


class Violation(Exception):
    pass


def require(condition, rule):
    if not condition:
        raise Violation(rule)


class Account:
    """What the journal says. An exchange is named by its stage, or by the task that was cut."""

    def __init__(self, work, facts):
        self.specs = {f"m{index:05}": spec for index, spec in enumerate(work.maps)}
        self.reads = {
            f"r{stage}-{partition:05}": stage
            for stage, shuffle in enumerate(work.shuffles, 1)
            for partition in range(shuffle.partitions)
        }
        self.writes = {
            task: stage + 1 if stage < len(work.shuffles) else None
            for task, stage in (dict.fromkeys(self.specs, 0) | self.reads).items()
        }
        self.partitions = {task: (int(task[-5:]),) for task in self.reads}
        self.wins, self.versions, self.disks = {}, {}, {}
        self.shard_of, self.shard_hosts = {}, {}
        self.collected, self.skipped = set(), set()
        self.changed = set()  # tasks that have won with more than one version
        self.confirmed = set()  # parts collected since the last win
        self.doubted = set()  # attempts whose output is known to be gone or damaged
        for fact in facts:
            self.apply(fact)

    def consumers(self, exchange):
        return [task for task, source in self.reads.items() if source == exchange]

    def pieces(self, exchange):
        producers = (task for task, sink in self.writes.items() if sink == exchange)
        return {task: self.wins.get(task) for task in producers}

    def files(self, task):
        return tuple(file for file in self.specs[task].files if file not in self.skipped)

    def see_disk(self, host, disk):
        if self.disks.get(host, disk) != disk:
            self.doubted.update(won.attempt for won in self.wins.values() if won.host == host)

    def apply(self, fact):
        void = ()
        match fact:
            case m.Won(task=task, produced=produced):
                if self.versions.get(task, produced.digest) != produced.digest:
                    void = self.consumers(self.writes[task])
                    self.changed.add(task)
                self.wins[task], self.versions[task] = fact, produced.digest
                self.confirmed.clear()
            case m.Placed():
                self.shard_of.update(dict.fromkeys(fact.tasks, fact.shard))
                self.shard_hosts[fact.shard] = fact.host
            case m.DiskSeen():
                self.see_disk(fact.host, fact.disk)
                self.disks[fact.host] = fact.disk
            case m.MapAdded(index=index):
                self.specs[task := m.map_id(index)] = fact.spec
                self.writes[task] = None
            case m.Dropped():
                del self.writes[fact.task]
            case m.Collected():
                self.collected.add(fact.task)
                self.confirmed.add(fact.task)
            case m.Unverified():
                self.collected.remove(fact.task)
            case m.Revoked():
                void = [fact.task]
            case m.Divided(task=task):
                for index in range(fact.ranges):
                    self.reads[f"{task}.{index}"] = task
                    self.partitions[f"{task}.{index}"] = (index,)
                    self.writes[f"{task}.{index}"] = self.writes[task]
                self.writes[task] = task
            case m.Coalesced():
                tasks = self.consumers(fact.stage)
                leaders = {tasks[len(tasks) * n // fact.tasks] for n in range(fact.tasks)}
                for task in tasks:
                    if task in leaders:
                        leader = task
                    else:
                        self.partitions[leader] += self.partitions.pop(task)
                        del self.reads[task], self.writes[task]
            case m.Skipped(files=files):
                self.skipped.update(files)
                void = [task for task, spec in self.specs.items() if set(spec.files) & set(files)]
        for task in void:
            self.wins.pop(task, None)
            self.collected.discard(task)


class Referee:
    """For one coordinator's run. What outlasts a run is in the world."""

    def __init__(self, world):
        self.world = world
        self.account = Account(world.work, world.journal)
        self.flying = {}  # commands whose end the scheduler awaits, by their id
        self.sessions = dict.fromkeys(world.machines, 0)
        self.down = dict.fromkeys(world.machines, world.now)  # since when
        self.joining = set(world.scenario.joins)
        self.abandoned = set()
        self.begun = set()  # tasks
        self.cannot_pack = set()
        self.drops, self.wipes, self.copy_failures = Counter(), Counter(), Counter()
        self.data_losses = Counter()  # by task: damaged input or output, and failed collections
        self.problems = defaultdict(list)  # by task, since it last won
        self.lost_parts = [
            task
            for task, won in self.account.wins.items()
            if task in self.account.collected and won.attempt not in world.parts
        ]
        self.event = self.ended = None  # the latest event, and the command that it answered

    # Events

    def hear(self, event):
        """Returns whether the event is stale."""
        self.event, self.ended = event, None
        match event:
            case m.Tick() | m.SlotFreed() | m.HostShunned():
                return False
            case m.HostAbsent():
                return event.host not in self.joining
            case m.MapOffered(index=index):
                return index != len(self.account.specs) or m.Closed() in self.world.journal
            case m.NoMoreMaps():
                return m.Closed() in self.world.journal
            case m.HostUp() | m.HostDown():
                return self._hear_of_host(event)
            case m.TaskFinished(attempt=name) | m.TaskFailed(attempt=name):
                self.ended = order = self.flying.pop(name, None)
            case _:
                self.ended = order = self.flying.pop(event.transfer, None)
        match order, event:
            case None, _:
                return True
            case _, m.Shipped():
                for output in order.outputs:
                    self.world.arrived[order.shard, output.attempt] = len(self.world.journal)
                self.copy_failures[order.source, order.shard] = 0
            case _, m.TaskFailed(problem=problem):
                self.problems[order.task].append(problem)
                self.data_losses[order.task] += problem.kind == "damaged"
            case m.Ship(), m.TransferFailed(problem=problem):
                self.copy_failures[order.source, order.shard] += 1
                self.account.doubted.add(problem.attempt)
                if (problem.kind, problem.host) == ("disk-full", order.source):
                    self.cannot_pack.add(order.source)
                self.data_losses.update(
                    o.task for o in order.outputs if o.attempt == problem.attempt
                )
            case m.Collect(), m.TransferFailed(problem=problem):
                self.data_losses[order.task] += 1
                if problem.kind == "damaged":
                    self.account.doubted.add(order.attempt)
        return False

    def _hear_of_host(self, event):
        host, is_up = event.host, isinstance(event, m.HostUp)
        if event.session < self.sessions[host] + is_up or host in self.abandoned:
            return True
        self.sessions[host] = event.session
        if host not in self.down or host in self.joining:
            self.drops[host] += 1
            self.down[host] = self.world.now
        self.joining.discard(host)
        if is_up:
            del self.down[host]
            self.wipes[host] += self.account.disks.get(host, event.disk) != event.disk
            self.account.see_disk(host, event.disk)
        return False

    def check_state(self, scheduler):
        require(
            self.flying.keys() == scheduler.attempts.keys() | scheduler.transfers.keys(),
            "invariant 11: the scheduler awaits exactly the work that it started",
        )
        is_in_line = any(host.claim in host.account.line for host in scheduler.hosts.values())
        is_timed = scheduler.deadlines or scheduler.pauses or self.joining
        require(
            self.flying or is_timed or is_in_line or scheduler.wants_map,
            "invariant 11: an unfinished job has work in flight or a timer set",
        )

    def check_lines(self):
        """No slot stays idle while this job has a map that could use it."""
        world, account, running = self.world, self.account, {o.task for o in self._attempts()}
        # A wiped disk has room again before the scheduler can know.
        is_full = any(host.full for host in world.scheduler.hosts.values())
        if world.work.is_open and not (world._ending or self.abandoned or is_full):
            unstarted = account.writes.keys() - account.wins.keys() - running
            for host in world.machines.keys() - self.down.keys() if unstarted else ():
                is_idle = not any(job.referee.busy(host) for job in world.jobs.values())
                is_waking = any(job.wakes[host] or job._ending for job in self._live_jobs())
                is_wanted = any(not account.specs[task].hosts for task in unstarted - self.begun)
                require(not (is_idle and is_wanted) or is_waking, "no slot idles beside a map")

    def _live_jobs(self):
        return [job for job in self.world.jobs.values() if not job.is_over]

    def busy(self, host):
        return sum(order.host == host for order in self._attempts())

    # Commands

    def judge(self, command):
        if check := CHECKS.get(type(command)):
            check(self, command)

    def _new_name(self, name):
        require(name not in self.world.names, "invariant 2: no id is used twice")
        self.world.names.add(name)

    def _start(self, name, command, *hosts):
        self._new_name(name)
        require(self.down.keys().isdisjoint(hosts), "work goes to hosts that are up")
        self.flying[name] = command

    def _attempts(self):
        return [c for c in self.flying.values() if isinstance(c, m.RunMap | m.RunReduce)]

    def _run(self, order):
        require(order.task not in self.account.wins, "a task that has a winner is not run again")
        running = self._attempts()
        rivals = [other for other in running if other.task == order.task]
        require(len(rivals) <= self.world.rules.speculate, "only --speculate runs a task twice")
        host, world = order.host, self.world
        require(self.busy(host) < world.scenario.slots[host], "a host runs one task to a slot")
        busy = {job: job.referee.busy(host) for job in world.jobs.values() if job.referee}
        slots = max(job.scenario.slots[host] for job in busy if busy[job] or job is world)
        tasks = [world.work.needs, *(job.work.needs for job in busy for _ in range(busy[job]))]
        cpus, _, ram = map(sum, zip(*tasks, strict=True))
        require(cpus <= slots and ram <= RAM, "a client's jobs together never overdraw a host")
        others = (one for job in busy for one in job.referee._attempts() if one.host == host)
        free = set(world.work.gpus.get(host, ())).difference(*(one.gpus for one in others))
        require(len(free & set(order.gpus)) == tasks[0].gpus, "a task has its GPUs to itself")
        self.begun.add(order.task)
        self._start(order.attempt, order, order.host)

    def _run_map(self, order):
        self._run(order)
        holders = self.account.specs[order.task].hosts
        require(order.files == self.account.files(order.task), "invariant 1: all files are read")
        require(not (order.files and holders) or order.host in holders, "a map runs by its input")

    def _run_reduce(self, order):
        self._run(order)
        wins = self.account.pieces(self.account.reads[order.task])
        require(all(wins.values()), "invariant 6: every producer has a winner")
        require(order.partitions == self.account.partitions[order.task], "no partition is left out")
        versions = {task: won.produced.digest for task, won in wins.items()}
        total = sum(int(version, 16) for version in versions.values()) % 2**256
        require(
            order.producers[:2] == (len(wins), f"{total:064x}")
            and order.producers.changed.items() <= versions.items(),
            "invariant 6: a reduce reads one piece from the winner of every producer",
        )
        require(
            order.producers.changed.keys() <= self.account.changed,
            "a reduce is sent the name of no map whose output never changed",
        )
        self.world.read_by[order.attempt] = versions.items()
        require(
            self.account.shard_hosts[order.shard] == order.host
            and all((order.shard, won.attempt) in self.world.arrived for won in wins.values()),
            "invariant 5: a piece has arrived only when its receiver says so",
        )

    def _is_winner(self, task, attempt, host):
        won = self.account.wins.get(task)
        return won and (won.attempt, won.host) == (attempt, host)

    def _ship(self, order):
        self._start(order.transfer, order, order.source, order.destination)
        mode = self.world.rules.shuffle
        if mode != "auto":
            require(order.direct == (mode == "direct"), "the inventory's route is taken")
        elif self.world.scenario.record_bytes != 1 << 20:
            is_bulk = self.world.scenario.record_bytes > 1 << 20
            require(order.direct == is_bulk or not order.size, "only bulk data is worth a login")
        for output in order.outputs:
            require(
                self._is_winner(output.task, output.attempt, order.source),
                "invariant 3: only winners are shipped",
            )
            require(
                (order.shard, output.attempt) not in self.world.arrived,
                "a piece that has arrived is not sent again",
            )

    def _coalesced(self, fact):
        spec, tasks = self.world.work.shuffles[fact.stage - 1], self.account.consumers(fact.stage)
        require(spec.adaptive and spec.reducer != "command", "a command keeps its partitions")
        require(self.account.shard_of.keys().isdisjoint(tasks), "coalescing comes before placing")

    def _collect(self, order):
        self._start(order.transfer, order, order.host)
        require(
            self._is_winner(order.task, order.attempt, order.host),
            "invariant 3: only winners are collected",
        )
        require(order.task not in self.account.collected, "a part is collected once")

    def _cancel(self, order):
        require(self.flying.pop(order.work, None), "only work in flight is cancelled")

    def _drop_shard(self, order):
        users = [getattr(command, "shard", None) for command in self.flying.values()]
        require(
            order.shard not in [*users, *self.account.shard_of.values()],
            "invariant 9: nothing needed is deleted",
        )

    def _won(self, fact):
        require(fact.task not in self.account.wins, "invariant 3: a task has one winner")
        require(self.ended and self.ended.attempt == fact.attempt, "invariant 3: a winner finished")
        if read := self.world.read_by.setdefault(fact.attempt, ()):
            require(
                all(self.account.versions[task] == v for task, v in read),
                "invariant 7: a reduce of a superseded version does not win",
            )
        self.problems.pop(fact.task, None)

    def _revoked(self, fact):
        if self.event is None:
            require(fact.task in self.lost_parts, "a resume keeps what was finished")
            return
        won = self.account.wins[fact.task]
        lost = won.attempt in self.account.doubted or won.host in self.abandoned | self.cannot_pack
        require(lost and self._is_needed(fact.task), "only what is missing and needed is redone")

    def _is_needed(self, task):
        account = self.account
        if task not in account.wins or account.writes[task] is None:
            return task not in account.collected
        running = {order.task for order in self._attempts()}
        return any(
            not (consumer in account.wins or consumer in running)
            and (account.shard_of.get(consumer), account.wins[task].attempt)
            not in self.world.arrived
            for consumer in account.consumers(account.writes[task])
        )

    def _has_timed_out(self, host):
        waited = self.world.now - self.down.get(host, self.world.now)
        return waited + PATIENCE_SLACK >= self.world.rules.host_timeout

    def _abandon(self, order):
        host = order.host
        require(
            host in self.world.absent
            if host in self.joining
            else self._has_timed_out(host) or self.drops[host] > 10 or self.wipes[host] > 3,
            "a host is given its time to come back",
        )
        self.abandoned.add(host)
        self.joining.discard(host)
        self.down[host] = self.world.now

    def _stranded(self):
        """The maps with files that only abandoned hosts hold."""
        return [
            task
            for task, spec in self.account.specs.items()
            if spec.hosts and self.abandoned.issuperset(spec.hosts) and self.account.files(task)
        ]

    def _is_beyond_retries(self, task):
        problems = [problem for problem in self.problems[task] if problem.kind != "damaged"]
        hopeless = any(problem.kind in ("refused", "bad-input") for problem in problems)
        return hopeless or len(problems) > self.world.rules.retries

    def _skipped(self, fact):
        require(self.world.rules.allow_partial, "only --allow-partial goes without input")
        needed = filter(self._is_needed, self._stranded())
        excused = {file for task in needed for file in self.account.files(task)}
        if isinstance(self.event, m.TaskFailed) and self._is_beyond_retries(self.ended.task):
            excused.add(self.event.problem.file)
        require(excused.issuperset(fact.files), "only input that cannot be had is skipped")

    def _dropped(self, fact):
        is_hopeless = self._is_beyond_retries(fact.task) or fact.task in self._stranded()
        require(is_hopeless, "only a map that cannot be done is dropped")

    def _fail(self, order):
        match order.cause:
            case "task":
                justified = self._is_beyond_retries(order.task)
            case "transfer" if order.task:
                justified = self.data_losses[order.task] > 8
            case "transfer":
                most = max(self.copy_failures.values(), default=0)
                justified = most > self.world.rules.retries + 2
            case "no-hosts":
                justified = all(
                    h in self.abandoned or self._has_timed_out(h) for h in self.sessions
                )
            case "lost-input":
                stranded = self._stranded()
                files = {file for task in stranded for file in self.account.files(task)}
                justified = any(map(self._is_needed, stranded)) and files == set(order.files)
            case _:
                justified = False
        require(justified, f"a job fails only for a true reason, unlike {order.cause}")

    def _finish(self, order):
        account = self.account
        require(account.wins.keys() == account.writes.keys(), "every task has a winner at the end")
        parts = {task for task, sink in account.writes.items() if sink is None}
        parts = set() if self.world.work.is_open else parts
        require(account.collected == parts, "invariant 10: every part was verified")
        if self.world.rules.keep_remote:
            require(account.confirmed == parts, "invariant 10: kept parts are checked at the end")
        for won in account.wins.values():
            require(
                all(account.versions[task] == v for task, v in self.world.read_by[won.attempt]),
                "invariant 7: all reduces of a step read the same versions",
            )


CHECKS = {
    m.RunMap: Referee._run_map,
    m.RunReduce: Referee._run_reduce,
    m.Ship: Referee._ship,
    m.Collect: Referee._collect,
    m.Cancel: Referee._cancel,
    m.DropShard: Referee._drop_shard,
    m.Abandon: Referee._abandon,
    m.Abort: Referee._fail,
    m.Finish: Referee._finish,
    m.Coalesced: Referee._coalesced,
    m.Won: Referee._won,
    m.Revoked: Referee._revoked,
    m.Dropped: Referee._dropped,
    m.Skipped: Referee._skipped,
    m.Placed: lambda referee, fact: referee._new_name(fact.shard),
}
