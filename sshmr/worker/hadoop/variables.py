"""The variables that Hadoop gives a task."""

from __future__ import annotations

import os
import zlib
from contextlib import contextmanager
from typing import Iterator, Mapping

from sshmr.worker.errors import Refusal
from sshmr.worker.runtime.context import Context

_OLD_NAMES = {
    "mapreduce_job_id": "mapred_job_id",
    "mapreduce_job_local_dir": "job_local_dir",
    "mapreduce_task_id": "mapred_tip_id",
    "mapreduce_task_attempt_id": "mapred_task_id",
    "mapreduce_task_partition": "mapred_task_partition",
    "mapreduce_task_ismap": "mapred_task_is_map",
    "mapreduce_task_output_dir": "mapred_work_output_dir",
}


@contextmanager
def task_variables(context: Context, variables: Mapping[str, object]) -> Iterator[None]:
    """Gives the ids Hadoop's shape, since programs take them apart at the underscores."""
    if "task_attempt_id" in variables:
        job = context.job["id"].replace("-", "_")
        kind = "m" if variables["task_ismap"] == "true" else "r"
        task = f"{job}_{kind}_{variables['task_partition']:06}"
        serial = zlib.crc32(str(variables["task_attempt_id"]).encode())  # Hadoop's is a number
        os.environ.update(
            mapreduce_job_id=f"job_{job}",
            mapreduce_task_id=f"task_{task}",
            mapreduce_task_attempt_id=f"attempt_{task}_{serial}",
        )
    os.mkdir(side_files := os.path.join(context.scratch, "side-files"))
    os.environ.update(mapreduce_task_output_dir=side_files)
    os.environ.update({old: os.environ.get(new, "") for new, old in _OLD_NAMES.items()})
    yield
    if os.path.isdir(side_files) and (written := os.listdir(side_files)):
        raise Refusal(
            "a task wrote to mapreduce_task_output_dir, whose files sshmr does not collect",
            file=min(written),
            next="print the records, or write to a folder of your own",
        )
