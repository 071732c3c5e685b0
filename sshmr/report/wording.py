"""A job's request in a few words."""

from __future__ import annotations

import os
import re
import shlex

from sshmr.job.options import Job
from sshmr.wording import one_line


def _quoted(word: str) -> str:
    """shlex would bury an awk program's own quotes under more."""
    return '"{}"'.format(re.sub(r'["$`\\]', r"\\\g<0>", word)) if "'" in word else shlex.quote(word)


def describe_work(job: Job) -> str:
    """The options that say what the job computes, as they would be typed."""
    words = [os.path.basename(job.script)] if job.script and not job.in_memory else []
    for name in ("mapper", "combiner", "reducer", "aggregate", "top"):
        if (value := getattr(job, name)) is not None:
            words += [f"--{name}", str(value)]
    if job.in_memory:
        return "map_reduce()"
    if job.query is not None:
        words = ["sql", " ".join(job.query.split())]
    plain = "no mapper or reducer" if job.program == "steps" else job.program
    return " ".join(map(_quoted, words)) or plain


def describe_input(job: Job) -> str:
    options = {"-i": job.input, "--shared-input": job.shared_input, "--upload": job.upload}
    options |= {"--source": job.source, "--from": job.earlier}
    words = (word for name, found in options.items() for glob in found for word in (name, glob))
    return "" if job.in_memory else shlex.join(words)


def describe_job(job: Job) -> str:
    return one_line(f"{describe_work(job)} {describe_input(job)}".strip())
