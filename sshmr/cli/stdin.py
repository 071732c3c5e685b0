"""Says so where a job does not do with stdin what its user may expect."""

from __future__ import annotations

import os
import stat

from sshmr.cli.terminal import say
from sshmr.inventory import Cluster
from sshmr.job.options import Job


def mention_stdin(job: Job, cluster: Cluster) -> None:
    if "-" in job.upload and os.isatty(0):
        say("reading the input from the terminal; Ctrl-D ends it")
    if job.names_input:
        return  # a job in a `while read` loop has a pipe that is not meant for it
    mode = os.fstat(0).st_mode
    if stat.S_ISFIFO(mode) or stat.S_ISREG(mode):
        note = "note: stdin is read only with --upload -"
        if any(host.inputs for host in cluster.hosts):
            note += "; this job reads the inventory's inputs"
        say(note)
