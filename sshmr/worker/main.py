"""The worker's first steps. A small job spends most of its time on a host here."""

import gc
import os
import resource
import sys
from contextlib import suppress

from sshmr.worker.runtime.processes import guard_session, widen_pipe

MAX_DESCRIPTORS = 8192
PIPE_BYTES = 1 << 18  # at the usual 64 KiB, bulk data wakes the worker far more often


def main() -> None:
    guard_session()  # before the imports, so that its fork has little to share
    # Requests follow the worker's code without a pause, so some may be in stdin's buffer already.
    first_frames = sys.stdin.buffer.read1(1 << 20)  # type: ignore[union-attr]
    # The protocol moves off descriptors 0 and 1, where anything might read or print.
    incoming, outgoing = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for pipe in (incoming, outgoing):
        widen_pipe(pipe, PIPE_BYTES)
    # Each operation takes three descriptors.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_DESCRIPTORS)), hard))
    sys.dont_write_bytecode = True
    from sshmr.worker.runtime.server import Server

    gc.freeze()
    gc.enable()  # it was off for the imports
    Server(incoming, outgoing).serve(first_frames)
    os._exit(0)
