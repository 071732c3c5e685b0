"""What returns to a past job's hosts, from its record: `sshmr resume`, `rerun` and `clean`."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from sshmr.coordinator import explain
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.lifecycle import Factory, open_job
from sshmr.coordinator.nodes import Node, on_each
from sshmr.coordinator.output.manifest import final_state
from sshmr.coordinator.output.parts import PartStore
from sshmr.coordinator.planned import Consumer, PlannedJob
from sshmr.coordinator.planning.steps import StepsJob
from sshmr.errors import HostError, JobFailed, SshmrError, UsageError
from sshmr.inventory import Cluster, Host
from sshmr.job.inherited import inherited_digests
from sshmr.job.options import Job
from sshmr.scheduler.ledger import Ledger, Task
from sshmr.scheduler.messages import Order, RunMap, RunReduce
from sshmr.store.history import AttemptEvent
from sshmr.store.hosts import forget_caches, note_caches, with_caches
from sshmr.store.manifest import Manifest
from sshmr.store.record import JobRecord, Status
from sshmr.transport.session import CallFailed, LinkDown, Reply, Request
from sshmr.worker.host.storage import discard_attempt
from sshmr.worker.packages import cache as package_cache
from sshmr.worker.task import cache
from sshmr.worker.task.report import Report


def resumption(record: JobRecord, consume: Consumer, allow_partial: bool) -> Factory[Manifest]:
    """Gives `run_job` the program that continues the job, or says why there is none."""
    request = record.request
    if allow_partial:
        record.request = replace(request, job=replace(request.job, allow_partial=True))

    def checked(fleet: Fleet) -> StepsJob:
        status = record.last_status()
        if not status.resumable:
            finished = status.state in ("done", "partial")
            why = "has finished" if finished else "left nothing to resume"
            fix = f"start it anew; sshmr clean {record.id}" if status.unclean else "start it anew"
            if request.job.detach:
                fix = "make the same call of map again"
            raise UsageError(f"the job {record.id} {why}", next=fix)
        changed = ["the job file or a shipped file"] * (fleet.payload.digest != request.code)
        if request.inherited is not None:
            now = inherited_digests(request.job, record.id)
            changed += sorted(name for name, _ in now.items() ^ request.inherited.items())
        if changed:
            advice = f"restore it, or run the job anew and sshmr clean {record.id}"
            raise UsageError(f"{changed[0]} has changed since the job began", next=advice)
        record.save("status", Status("running"))
        return StepsJob(fleet, consume)

    return checked


def rerun_task(
    record: JobRecord, name: str, env: dict[str, str], say: Callable[[str], None]
) -> Report:
    """Runs a task or an attempt again, where it last ran. The job's own state stays as it was."""
    if not record.request.cluster.hosts:
        message = f"the job {record.id} ran on Spark, whose tasks cannot be run again"
        raise UsageError(message, next="rehearse it without --spark, with --sample")
    request = record.request
    # Without its cache, which would answer in the task's place.
    job = replace(request.job, incremental=False, env=request.job.env | env)
    record.request = replace(request, job=job)
    with open_job(request.cluster, None, record) as fleet:
        status, plan = record.last_status(), record.plan()
        events = (event for event in record.history() if isinstance(event, AttemptEvent))
        attempts = [event for event in events if name in (event.task, event.id)]
        if not (attempts and plan):
            message = f"the job {record.id} ran no task {name}"
            raise UsageError(message, next=f"sshmr logs {record.id} names the tasks that failed")
        latest = max(attempts, key=lambda event: (event.outcome == "failed", event.end))
        ledger = Ledger(plan.work(), record.facts())
        task = ledger.tasks[latest.task]
        stays = status.resumable and (task.spec or status.unclean)
        if not (stays or (task.spec and explain.can_rerun(plan, record.id))):
            message = f"the input of {task.id} was removed when the job ended"
            raise UsageError(message, next="run the job again, or rehearse it with --sample")
        order = _order(task, latest.host, f"{task.id}-rerun{os.urandom(4).hex()}")
        if lacking := [f"--env {key}=VALUE" for key in record.request.forgotten if key not in env]:
            message = f"the values of --env have been removed from the record of {record.id}"
            raise UsageError(message, next=f"add {' '.join(lacking)}")
        is_new = fleet.payload.digest != request.code
        news = ", with the files that have changed since the job began" if is_new else ""
        say(f"running {name}{explain.on_hosts([order.host])}{news}")
        node = fleet.nodes[order.host]
        fleet.keeps_folders, node.may_have_folder = node.may_have_folder, True
        fleet.save_status(status)  # so that `sshmr clean` knows of the folder after a SIGKILL too
        node.may_have_folder = fleet.keeps_folders
        program = PlannedJob(fleet)
        program.plan = plan
        outcomes, errors = fleet.run(lambda: on_each([node], partial(_attempt, program, order)))
    if errors:
        raise explain.folded(errors)
    if (outcome := outcomes[order.host]).log:
        say(outcome.log.rstrip("\n"))
    if isinstance(outcome, CallFailed):
        problem = outcome.problem
        raise JobFailed(problem.message + explain.on_hosts([problem.host]), **problem.details)
    return outcome.result


def _order(task: Task, host: str, attempt: str) -> Order:
    if task.spec:
        return RunMap(attempt, task.id, host, task.order[0], task.spec.files)
    shard = task.shard
    if not (shard and shard.complete and shard.wanted):
        message = f"the input of {task.id} is no longer on a host"
        raise UsageError(message, next="resume the job, or rehearse it with --sample")
    source = shard.id, task.partitions, shard.exchange.summary()
    return RunReduce(attempt, task.id, shard.host, task.stage, *source, task.ranges)


async def _attempt(program: PlannedJob, order: Order, node: Node) -> Reply[Report] | CallFailed:
    await program.fleet.set_up(node)
    try:
        return await program.compute(order)
    except CallFailed as failure:
        return failure
    finally:
        with suppress(LinkDown, CallFailed):
            await node.session.call(Request(discard_attempt, order.attempt))


def clean_jobs(
    records: Sequence[JobRecord], named: bool, reach: Callable[[Cluster], Cluster | None]
) -> Iterator[str]:
    """Removes what jobs left, and yields a line for each. Raises at the end if a host failed.

    A `named` job must not be running, and only its hosts' caches are emptied. `reach` may give
    new ways to reach those.
    """
    failed: dict[Host, SshmrError] = {}
    for record in records:
        status, hosts = record.status(), record.request.cluster.hosts
        if status.state == "running" and not named:
            continue
        if status.cached:
            note_caches(hosts)
        if not (status.has_leftovers or status.state == "running"):
            record.forget_secrets()
            continue
        errors = _remove_folders(record)
        failed |= {host: errors[host.name] for host in hosts if host.name in errors}
        if folders := [name for name in status.unclean if name not in errors]:
            yield f"{record.id}: removed its work folder{explain.on_hosts(folders)}"
        elif status.resumable and not errors:
            yield f"{record.id}: removed what it kept for a resume"
    # Last, since a job's folder keeps its packages in the cache.
    names = {host.name for host in records[0].request.cluster.hosts} if named else None
    noted = [host for host in with_caches() if names is None or host.name in names]
    while some := {host.name: host for host in noted if host not in failed}:
        noted = [host for host in noted if host is not some.get(host.name)]
        cluster = Cluster(tuple(some.values()))
        emptied, errors = _empty_caches(reach(cluster) or cluster)
        failed |= {some[name]: error for name, error in errors.items()}
        forget_caches(some[name] for name in emptied)
        if emptied:
            yield f"emptied the cache{explain.on_hosts(emptied)}"
    if failed:
        raise explain.folded({host.name: error for host, error in failed.items()})


def _remove_folders(record: JobRecord) -> dict[str, SshmrError]:
    """Returns the errors of the hosts that still have theirs."""
    with open_job(record.request.cluster, None, record) as fleet:
        status = record.last_status()
        if status.resumable and (manifest := PartStore(record).recover()):
            # It was killed while publishing, and the output may name parts kept on the hosts.
            status = replace(status, state=final_state(manifest))
        fleet.keeps_parts = status.state in ("done", "partial")
        if status.state == "detached":
            status = replace(status, state="stopped")
        # First, so that a job that is half removed is never resumed.
        ended = status.ended or time.time()
        fleet.save_status(replace(status, resumable=False, cached=False, ended=ended))
        record.forget_secrets()
        nodes = [fleet.nodes[name] for name in fleet.unclean]
        _, errors = fleet.run(lambda: on_each(nodes, fleet.attach))
    unexplained = HostError("the folder is still there")
    return {name: errors.get(name, unexplained) for name in fleet.unclean}


def _empty_caches(cluster: Cluster) -> tuple[list[str], dict[str, SshmrError]]:
    """Returns the hosts whose caches are gone, as no job was using them, and the errors."""

    async def empty(node: Node) -> bool:
        await fleet.attach(node)
        await node.session.call(Request(cache.clear), timeout=0)
        return await node.session.call(Request(package_cache.clear), timeout=0)

    with open_job(cluster, Job()) as fleet:
        are_gone, errors = fleet.run(lambda: on_each(fleet.nodes.values(), empty))
    return [name for name, is_gone in are_gone.items() if is_gone], errors
