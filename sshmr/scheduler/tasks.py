"""The rules for attempts: which starts where, which wins, and what follows a failure."""

from __future__ import annotations

from collections import defaultdict, deque

from sshmr.scheduler import messages as m
from sshmr.scheduler import policy
from sshmr.scheduler.board import Board, Failed
from sshmr.scheduler.flight import Attempt, Host, Pool
from sshmr.scheduler.ledger import Task

MAX_BACKUPS = 2


def queue_maps(board: Board) -> None:
    queues: dict[tuple[str, ...], deque[Task]] = defaultdict(deque)
    for task in sorted(board.ledger.maps, key=policy.size_of, reverse=True):
        if task.spec and task.winner is None:
            names = (task.spec.preferred,) if task.spec.preferred else task.spec.hosts
            queues[names if board.ledger.files_of(task) else ()].append(task)
    # A host first does what the fewest others could do for it.
    for names in sorted(queues, key=lambda names: len(names or board.hosts)):
        readers = [board.hosts[name] for name in names or board.hosts]
        if len(readers) == 1:
            readers[0].queue.extend(queues[names])
        else:
            pool = Pool(readers, queues[names])
            for host in readers:
                host.pools.append(pool)


def fill_slots(board: Board, host: Host) -> None:
    # Queues are not searched when things change, so an entry may be out of date.
    while host.queue and host.has_room:
        task = host.queue.popleft()
        shard = task.shard
        ready = shard is None or (shard.host == host.name and shard.complete)
        if not (ready and board.needs_attempt(task)):
            continue
        if host.full and task.spec and board.has_space_for(task):
            board.requeue(task)
        else:
            _run(board, task, host)
    for pool in host.pools:
        if host.full and any(h.state != "lost" and not h.full for h in pool.readers):
            continue
        while pool.tasks and host.has_room:
            if board.needs_attempt(task := pool.tasks.popleft()):
                _run(board, task, host)


def _run(board: Board, task: Task, host: Host) -> None:
    effort = board.efforts[task]
    if task.source and not (task.version or task.ranges or effort.running):
        _divide_if_skewed(board, task)
    name = board.new_id(task.id)
    attempt = Attempt(name, task, host, board.now, task.shard)
    board.attempts[name] = host.running[name] = attempt
    effort.running.append(attempt)
    effort.wants_backup = False
    command: m.Command
    if task.shard:
        source = task.shard.id, task.partition, task.shard.exchange.pieces()
        command = m.RunReduce(name, task.id, host.name, task.stage, *source, task.ranges)
    else:
        command = m.RunMap(name, task.id, host.name, task.partition, board.ledger.files_of(task))
    board.commands.append(command)


def _divide_if_skewed(board: Board, task: Task) -> None:
    if ranges := policy.ranges_for(task):
        board.decide(m.Divided(task.id, ranges))
        assert task.sink
        board.place(task.sink.consumers)


def on_finished(board: Board, attempt: Attempt, event: m.TaskFinished) -> None:
    task, host, effort = attempt.task, attempt.host, board.efforts[attempt.task]
    host.drops = 0
    board.parts_in_doubt = board.rules.keep_remote
    effort.problems.clear()  # should the output be lost, the task starts with all its retries
    board.pace.note(task, board.now - attempt.started)
    for rival in effort.running:
        rival.host.outrun |= rival.started < attempt.started
    # Invariant 3: the rivals end here, so whatever they report later is stale.
    board.cancel_attempts(task)
    board.decide(
        m.Won(task.id, attempt.id, host.name, event.produced, event.consumed, event.report)
    )


def on_failed(board: Board, attempt: Attempt, problem: m.Problem) -> None:
    task, host = attempt.task, attempt.host
    if problem.kind == "disk-full":
        board.vacate(host)
    if problem.kind == "damaged" and attempt.shard:
        board.suffer_setback(task, problem)
        if task.shard is attempt.shard:
            board.place([task], [host])  # a new shard is sent every piece again
        else:
            board.requeue(task)
    elif problem.kind == "disk-full" and board.has_space_for(task):
        board.requeue(task)  # at no charge, since each host is found full only once
    else:
        _retry(board, task, problem)


def _retry(board: Board, task: Task, problem: m.Problem) -> None:
    effort = board.efforts[task]
    effort.problems.append(problem)
    tried = {problem.host for problem in effort.problems}
    untried = [h for h in board.candidates(task) if h.name not in tried and not h.full]
    hopeless = problem.kind == "refused" or (problem.kind == "bad-input" and not untried)
    if hopeless or len(effort.problems) > board.rules.retries:
        effort.wants_backup = False
        if not effort.running:
            _give_up(board, task, problem)
        return
    if len(effort.problems) > 1:
        board.move_away(task, tried)  # two failures may be the host's fault
    board.requeue(task)


def _give_up(board: Board, task: Task, problem: m.Problem) -> None:
    problems = board.efforts[task].problems
    if problem.file is None or not board.rules.allow_partial:
        alike = {
            other.host
            for effort in board.efforts.values()
            for other in effort.problems
            if other.message == problem.message
        }
        raise Failed(m.Fail("task", task.id, tuple(problems), tuple(sorted(alike))))
    problems.clear()
    board.decide(m.Skipped((problem.file,), problem.host, problem.message))


def back_up_stragglers(board: Board) -> None:
    idle = [h for h in board.hosts.values() if h.has_room and not (h.outrun or h.full)]
    for attempt in list(board.attempts.values()) if idle else ():
        task, effort = attempt.task, board.efforts[attempt.task]
        if len(effort.running) > 1 or effort.wants_backup or effort.backups >= MAX_BACKUPS:
            continue
        if not (attempt.host.outrun or board.pace.is_slow(task, board.now - attempt.started)):
            continue
        able = set(board.candidates(task)) - {attempt.host}
        host = next((h for h in idle if h in able and h.has_room), None)
        if host and task.spec:
            effort.backups += 1
            _run(board, task, host)
        elif host and board.can_copy_input(task):
            effort.backups += 1
            effort.wants_backup = True
            idle.remove(host)
            board.place([task], [host])
