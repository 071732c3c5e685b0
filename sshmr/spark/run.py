"""A job on Spark, from its record to its result."""

import time
from contextlib import ExitStack
from importlib.util import find_spec

from msgspec.structs import replace

from sshmr.coordinator.lifecycle import open_job
from sshmr.coordinator.output.manifest import build_manifest, winners_of
from sshmr.coordinator.output.parts import PartStore
from sshmr.coordinator.planned import Consumer
from sshmr.errors import Interrupted, JobFailed, UsageError
from sshmr.inventory import LOCAL, Cluster, Host
from sshmr.job.options import Job, job_flags
from sshmr.job.payload import Payload
from sshmr.job.plan import Plan, plan_shuffles
from sshmr.scheduler.ledger import Ledger
from sshmr.scheduler.messages import Collected
from sshmr.spark import map_inputs, session
from sshmr.spark.executor import Kit
from sshmr.spark.stages import Stages, unrepeatable
from sshmr.store.manifest import Manifest
from sshmr.store.record import JobRecord, Status
from sshmr.transport.bootstrap import WORKER_ENVIRONMENT

_EVERYWHERE = "use --shared-input, with a path or URL that every executor can read"
# Each option, why it cannot work, and what to do instead.
_REFUSED = {
    "input": ("Spark chooses where a task runs, so no host has files of its own", _EVERYWHERE),
    "upload": ("executors read the input themselves", _EVERYWHERE),
    "source": ("Spark chooses where a task runs, so no host has output of its own", _EVERYWHERE),
    "earlier": ("executors read the input themselves", _EVERYWHERE),
    **dict.fromkeys(("since", "until"), ("Spark cuts the files itself", "filter in the mapper")),
    "keep_remote": ("an executor's files go when it does", "leave it out"),
    "incremental": ("executors keep no cache between jobs", "leave it out"),
    "allow_partial": ("Spark finishes every task or none", "leave it out"),
    "packages": (
        "Spark gives executors packages in its own way, and reads no PEP 723 header",
        "pack an environment with venv-pack, and set spark.archives and PYSPARK_PYTHON",
    ),
    "slots": ("Spark decides how many tasks run at once", "set its cores, as in 'local[4]'"),
    "speculate": ("Spark schedules the tasks", "set spark.speculation"),
    "host_timeout": ("Spark watches its own executors", "set spark.network.timeout"),
}


def run_on_spark(record: JobRecord, job: Job, master: str, consume: Consumer) -> Manifest:
    """Runs a new job and returns its manifest. Without -o, `consume` gets the result."""
    try:
        _check(job)
    except UsageError:
        record.remove()
        raise
    with open_job(Cluster(()), job, record) as fleet:
        try:
            manifest = _run(record, fleet.payload, master, consume)
        except KeyboardInterrupt:
            fleet.status = Status("interrupted", time.time())
            raise Interrupted() from None
        except BaseException as error:
            fleet.status = Status("failed", time.time(), str(error))
            raise
        fleet.status = Status("done", time.time())
        return manifest


def _check(job: Job) -> None:
    defaults = Job()
    for name, (reason, advice) in _REFUSED.items():
        if getattr(job, name) != getattr(defaults, name):
            option = job_flags()[name].short or job_flags()[name].spelling(name)
            raise UsageError(f"{option} does not go with --spark: {reason}", next=advice)
    if not job.shared_input:
        raise UsageError("the job has no input", next=_EVERYWHERE)
    if find_spec("pyspark") is None:
        raise UsageError(
            "--spark needs PySpark, from the extra sshmr[spark]",
            next="in sshmr's source folder: pip install '.[spark]'",
        )


def _run(record: JobRecord, payload: Payload, master: str, consume: Consumer) -> Manifest:
    parts = PartStore(record)
    plan, ledger = _compute(record, payload, master, parts)
    for task in ledger.parts():
        ledger.apply(Collected(task.id))
    if any("files" in won.report for won in winners_of(ledger.tasks.values())):
        raise JobFailed(
            "tasks left files in SSHMR_OUTPUT_DIR, which a job on Spark cannot collect",
            next="write them to storage that the executors share, or run without --spark",
        )
    if parts.missing(ledger):
        raise unrepeatable()
    manifest, winners = build_manifest(record, plan, ledger, None), winners_of(ledger.parts())
    if record.request.job.output:
        parts.publish(winners, manifest)
    else:
        record.save("manifest", manifest)
        consume(parts.joined(winners))
    return manifest


def _compute(
    record: JobRecord, payload: Payload, master: str, parts: PartStore
) -> tuple[Plan, Ledger]:
    """Plans and runs the job, and leaves the parts in the staging folder."""
    job, log = record.request.job, record.folder / "spark.log"
    paths = map_inputs.list_paths(job)
    parts.open()
    host = Host(map_inputs.HOST, transport=LOCAL if session.is_on_this_machine(master) else "auto")
    kit = Kit(
        job.spec(record.id, payload.digest, host, "job"),
        dict(setting.split("=") for setting in WORKER_ENVIRONMENT),
        [file[:3] for file in payload.files],
        b"".join(payload.chunks()),
        job.retries,
        job.task_timeout,
    )
    with session.spark_context(master, f"sshmr {record.id}", log) as context, ExitStack() as stack:
        stages = Stages(stack, context, record, kit)
        shape = stages.load_job()
        slots = context.defaultParallelism  # only now, when some executor has joined
        found, feeds = map_inputs.plan_input(context, job, paths, slots, shape["maps_by_command"])
        maps = [ranges for feed in feeds for ranges in feed.maps]
        hosts = {map_inputs.HOST: slots}
        shuffles = plan_shuffles(shape["shuffles"], hosts)
        plan = Plan(hosts, found.files, maps, shuffles, older_files=found.older)
        if shuffles and shape["shuffles"][0]["total_order"] and shuffles[0].partitions > 1:
            plan = replace(plan, boundaries=stages.sample_boundaries(plan, feeds))
        record.save("plan", plan)
        ledger = Ledger(plan.work())
        result = stages.run(plan, feeds, ledger)
        winners = winners_of(ledger.parts())
        places = {won.task: parts.path(won) for won in winners}
        try:
            for path in places.values():
                path.touch()
            for chunk in stages.fetch(result, winners):
                with open(places[chunk.task], "r+b") as part:
                    part.seek(chunk.offset)
                    part.write(chunk.data)
        except ConnectionError:
            raise  # Spark's
        except OSError as error:
            raise parts.cannot_write(error) from None
    return plan, ledger
