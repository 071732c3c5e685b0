"""The keywords that `map`, executors and the joblib backend share."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from sshmr.errors import UsageError
from sshmr.inventory import Cluster
from sshmr.job.flags import LIMITS, NEEDS
from sshmr.job.options import Job, job_flags, make_job
from sshmr.worker.unpickling.calls import keep_shared

SWEEP_OPTIONS = {"file", "env", "packages", "trusted"}
SWEEP_OPTIONS |= {name for name, flag in job_flags().items() if flag.heading in (NEEDS, LIMITS)}


class SweepOptions(NamedTuple):
    job: Job
    is_trusted: bool  # results may be unpickled
    retries_errors: bool  # otherwise only an item that ends or stalls its process is retried
    max_workers: int | None = None  # of an executor: the most calls that run at once

    def whole(self, function: Any) -> Any:
        """The function as hosts call it. With trust, its results keep what their parts share."""
        return partial(keep_shared, function) if self.is_trusted else function

    @classmethod
    def of(cls, cluster: Cluster, options: Mapping[str, Any]) -> "SweepOptions":
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() - SWEEP_OPTIONS:
            raise UsageError(f"{name}= has no meaning for map", next="use run or map_reduce")
        trusted = given.pop("trusted", all(host.is_local for host in cluster.hosts))
        if not isinstance(trusted, bool):
            raise UsageError(f"trusted= is True or False, not {trusted!r}")
        job = make_job(**{"task_timeout": 0, **given}, program="sweep", resumable=False)
        return cls(job, trusted, "retries" in given)
