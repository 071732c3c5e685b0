"""A job's request in a few words."""

from __future__ import annotations

import os
import shlex

from sshmr.job import Job


def describe_work(job: Job) -> str:
    """The options that say what the job computes, as they would be typed."""
    words = [os.path.basename(job.script)] if job.script and not job.in_memory else []
    for name in ("mapper", "combiner", "reducer", "aggregate", "top"):
        if (value := getattr(job, name)) is not None:
            words += [f"--{name}", str(value)]
    return "map_reduce()" if job.in_memory else shlex.join(words) or "no mapper or reducer"


def describe_input(job: Job) -> str:
    options = {"-i": job.input, "--shared-input": job.shared_input, "--upload": job.upload}
    words = (word for name, found in options.items() for glob in found for word in (name, glob))
    return "" if job.in_memory else shlex.join(words)
