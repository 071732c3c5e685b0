"""Runs a sweep's job in a thread, so that it goes on while the caller works on a result."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sshmr.coordinator.client import Client
from sshmr.coordinator.lifecycle import Factory, run_job
from sshmr.errors import Interrupted, JobFailed, UsageError
from sshmr.inventory import Cluster
from sshmr.job.pickling import Code
from sshmr.library.shipping import shipped
from sshmr.store.record import JobRecord
from sshmr.sweep.outcomes import Outcomes

GRACE_SECONDS = 1  # for tasks that have sent all their results, and whose processes may stay


@contextmanager
def in_background(
    code: Code,
    where: Client | Cluster,
    program: Factory[None],
    outcomes: Outcomes,
    record: JobRecord | None = None,
) -> Iterator[None]:
    """Leaving the block ends the job, and waits for its hosts to be tidied."""

    def serve() -> None:
        try:
            with shipped(code, where, its_record := record or JobRecord.create()) as job:
                run_job(where, job, program, its_record)
            outcomes.end(JobFailed("the sweep ended before its last item"))  # if any is left
        except Interrupted:
            advice = "take the results inside the client's with block"
            outcomes.end(UsageError("the client was closed before the sweep ended", next=advice))
        except BaseException as error:
            outcomes.end(error)

    def stop() -> None:
        if pid != os.getpid():  # a fork has no thread to wait for
            return
        outcomes.is_abandoned = True
        with suppress(RuntimeError):  # the loop has closed
            outcomes.on_change()
        # The garbage collector may close the generator in a thread that the job needs.
        while thread.is_alive() and not threading.current_thread().name.startswith("sshmr-"):
            thread.join(0.2)

    pid, thread = os.getpid(), threading.Thread(target=serve, name="sshmr-sweep", daemon=True)
    atexit.register(stop)  # a script may end with the generator half read
    thread.start()
    try:
        yield
        thread.join(GRACE_SECONDS)
    finally:
        stop()
        atexit.unregister(stop)
