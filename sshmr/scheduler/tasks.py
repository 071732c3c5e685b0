"""The rules for attempts: which starts where, which wins, and what follows a failure."""

from collections import defaultdict, deque

from sshmr.scheduler import messages as m
from sshmr.scheduler import policy, transfers
from sshmr.scheduler.in_flight import Attempt, HostState, Pool
from sshmr.scheduler.ledger import Task
from sshmr.scheduler.state import Failed, State

MAX_BACKUPS = 2


def queue_maps(state: State) -> None:
    queues: dict[tuple[str, ...], deque[Task]] = defaultdict(deque)
    for task in sorted(state.ledger.maps, key=policy.size_of, reverse=True):
        if task.spec and task.winner is None:
            names = (task.spec.preferred,) if task.spec.preferred else task.spec.hosts
            queues[names if state.ledger.files_of(task) else ()].append(task)
    # A host first does what the fewest others could do for it.
    for names in sorted(queues, key=lambda names: len(names or state.hosts)):
        readers = [state.hosts[name] for name in names or state.hosts]
        if len(readers) == 1:
            readers[0].queue.extend(queues[names])
        else:
            pool = Pool(readers, queues[names])
            for host in readers:
                host.pools.append(pool)


def offer_map(state: State, event: m.MapOffered) -> None:
    state.decide(m.MapAdded(event.index, event.spec))
    task = state.ledger.maps[-1]
    if event.spec.hosts:
        state.requeue(task, is_urgent=False)
        return
    state.offered.tasks.append(task)
    free = [host for host in state.hosts.values() if host.has_room and not host.full]
    # With no slot free, it waits in every host's line.
    state.mark_ready([min(free, key=lambda host: host.load)] if free else state.hosts.values())


def fill_slots(state: State, host: HostState) -> None:
    while (queue := _next_queue(state, host)) and host.has_room:
        _run(state, queue.popleft(), host)
    state.set_waiting(host, bool(queue))


def _next_queue(state: State, host: HostState) -> deque[Task] | None:
    """The queue whose first task the host is to run next, if it has any to run."""
    if host.state != "up":
        return None
    # Queues are not searched when things change, so an entry may be out of date.
    while host.queue:
        task = host.queue[0]
        shard = task.shard
        ready = shard is None or (shard.host == host.name and shard.complete)
        if not (ready and state.needs_attempt(task)):
            host.queue.popleft()
        elif host.full and task.spec and state.has_space_for(task):
            state.requeue(host.queue.popleft())
        else:
            return host.queue
    for pool in (*host.pools, state.offered):
        while pool.tasks and not state.needs_attempt(pool.tasks[0]):
            pool.tasks.popleft()
        is_spared = host.full and any(h.state != "lost" and not h.full for h in pool.readers)
        if pool.tasks and not is_spared:
            return pool.tasks
    return None


def _run(state: State, task: Task, host: HostState) -> None:
    tries = state.tries[task]
    is_first_try = not (task.version or task.ranges or tries.running)
    if task.source and is_first_try and (ranges := policy.ranges_for(task)):  # it is skewed
        state.decide(m.Divided(task.id, ranges))
        assert task.sink
        state.place(task.sink.consumers)
    name = state.new_id(task.id)
    attempt = Attempt(name, task, host, state.now, task.shard, host.account.take(host.claim))
    state.attempts[name] = host.running[name] = attempt
    tries.running.append(attempt)
    tries.wants_backup = False
    who = name, task.id, host.name
    if task.shard:
        source = task.shard.id, task.partitions, task.shard.exchange.summary()
        state.commands.append(m.RunReduce(*who, task.stage, *source, task.ranges, attempt.gpus))
    else:
        files = state.ledger.files_of(task)
        state.commands.append(m.RunMap(*who, task.partition, files, attempt.gpus))


def on_finished(state: State, attempt: Attempt, event: m.TaskFinished) -> None:
    task, host, tries = attempt.task, attempt.host, state.tries[attempt.task]
    host.drops = 0
    state.parts_unverified = state.rules.keep_remote
    tries.problems.clear()  # should the output be lost, the task starts with all its retries
    state.pace.note(task, state.now - attempt.started)
    for rival in tries.running:
        rival.host.outrun |= rival.started < attempt.started
    # Invariant 3: the rivals end here, so whatever they report later is stale.
    state.cancel_attempts(task)
    outcome = event.produced, event.consumed, event.report
    state.decide(m.Won(task.id, attempt.id, host.name, *outcome))
    if state.ledger.is_open:
        del state.tries[task]
    else:
        transfers.pass_on(state, task)


def on_failed(state: State, attempt: Attempt, problem: m.Problem) -> None:
    task, host = attempt.task, attempt.host
    if problem.kind == "disk-full":
        state.vacate(host)
    if problem.kind == "damaged" and attempt.shard:
        state.note_data_loss(task, problem)
        if task.shard is attempt.shard:
            state.place([task], [host])  # a new shard is sent every piece again
        else:
            state.requeue(task)
    elif problem.kind == "disk-full" and state.has_space_for(task):
        state.requeue(task)  # at no charge, since each host is found full only once
    else:
        _retry(state, task, problem)


def _retry(state: State, task: Task, problem: m.Problem) -> None:
    tries = state.tries[task]
    tries.problems.append(problem)
    tried = {problem.host for problem in tries.problems}
    untried = [h for h in state.candidates(task) if h.name not in tried and not h.full]
    hopeless = problem.kind == "refused" or (problem.kind == "bad-input" and not untried)
    if hopeless or len(tries.problems) > state.rules.retries:
        tries.wants_backup = False
        if not tries.running:
            _give_up(state, task, problem)
        return
    if len(tries.problems) > 1:
        state.move_away(task, tried)  # two failures may be the host's fault
    state.requeue(task)


def _give_up(state: State, task: Task, problem: m.Problem) -> None:
    if state.ledger.is_open:
        return state.drop(task, problem)
    problems = state.tries[task].problems
    if problem.file is None or not state.rules.allow_partial:
        others = (other for tries in state.tries.values() for other in tries.problems)
        alike = {other.host for other in others if other.message == problem.message}
        raise Failed(m.Abort("task", task.id, tuple(problems), tuple(sorted(alike))))
    problems.clear()
    state.decide(m.Skipped((problem.file,), problem.host, problem.message))


def back_up_stragglers(state: State) -> None:
    idle = [h for h in state.hosts.values() if h.has_room and not (h.outrun or h.full)]
    for attempt in list(state.attempts.values()) if idle else ():
        task, tries = attempt.task, state.tries[attempt.task]
        if len(tries.running) > 1 or tries.wants_backup or tries.backups >= MAX_BACKUPS:
            continue
        if not (attempt.host.outrun or state.pace.is_slow(task, state.now - attempt.started)):
            continue
        able = set(state.candidates(task)) - {attempt.host}
        host = next((h for h in idle if h in able and h.has_room), None)
        if host and task.spec:
            tries.backups += 1
            _run(state, task, host)
        elif host and state.can_copy_input(task):
            tries.backups += 1
            tries.wants_backup = True
            idle.remove(host)
            state.place([task], [host])
