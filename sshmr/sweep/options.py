"""The keywords that `map`, executors and the joblib backend share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from sshmr.errors import UsageError
from sshmr.inventory import Cluster
from sshmr.job.options import Job, make_job

OPTIONS = (
    *("file", "env", "packages", "slots", "memory", "retries", "trusted"),
    *("cpus", "gpus", "ram"),
    *("task_timeout", "host_timeout", "allow_partial", "speculate"),
)


class SweepOptions(NamedTuple):
    job: Job
    is_trusted: bool  # results may be unpickled
    retries_errors: bool  # otherwise only an item that ends or stalls its process is retried

    @classmethod
    def of(cls, cluster: Cluster, options: Mapping[str, Any]) -> SweepOptions:
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() - OPTIONS:
            raise UsageError(f"{name}= has no meaning for map", next="use run or map_reduce")
        trusted = given.pop("trusted", all(host.is_local for host in cluster.hosts))
        if not isinstance(trusted, bool):
            raise UsageError(f"trusted= is True or False, not {trusted!r}")
        job = make_job(**{"task_timeout": 0, **given}, program="sweep", resumable=False)
        return cls(job, trusted, "retries" in given)
