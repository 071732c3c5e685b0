"""`sshmr resume`: continues a job from its record."""

from msgspec.structs import replace

from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.lifecycle import Factory
from sshmr.coordinator.planned import Consumer
from sshmr.coordinator.planning.steps import StepsJob
from sshmr.errors import UsageError
from sshmr.job.inherited import inherited_digests
from sshmr.store.manifest import Manifest
from sshmr.store.record import JobRecord, Status


def resumption(record: JobRecord, consume: Consumer, allow_partial: bool) -> Factory[Manifest]:
    """Gives `run_job` the program that continues the job, or says why there is none."""
    request = record.request
    if allow_partial:
        record.request = replace(request, job=replace(request.job, allow_partial=True))

    def checked(fleet: Fleet) -> StepsJob:
        status = record.last_status()
        # Only the front end that started it knows how to plan another kind of program.
        if not status.resumable or (request.job.program != "steps" and record.plan() is None):
            finished = status.state in ("done", "partial")
            why = "has finished" if finished else "left nothing to resume"
            raise UsageError(f"the job {record.id} {why}", next="start it anew with sshmr run")
        changed = ["the job file or a shipped file"] * (fleet.payload.digest != request.code)
        if request.inherited is not None:
            now = inherited_digests(request.job, record.id)
            changed += sorted(name for name, _ in now.items() ^ request.inherited.items())
        if changed:
            raise UsageError(
                f"{changed[0]} has changed since the job began",
                next=f"restore it, or run the job anew and sshmr clean {record.id}",
            )
        record.save("status", Status("running"))
        return StepsJob(fleet, consume)

    return checked
