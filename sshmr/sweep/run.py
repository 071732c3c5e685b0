"""The caller's side of a sweep: a generator, with the job running behind it."""

import atexit
import os
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sshmr.coordinator.client import Client
from sshmr.coordinator.lifecycle import run_job
from sshmr.errors import Interrupted, JobFailed, UsageError
from sshmr.inventory import Cluster
from sshmr.job import flags, pickling
from sshmr.job.packages import short_digest
from sshmr.job.payload import Payload
from sshmr.shipping import shipped
from sshmr.store.record import JobRecord
from sshmr.sweep import format1, results
from sshmr.sweep.checkpoint import Checkpoint
from sshmr.sweep.detached import DetachedJob, record_for
from sshmr.sweep.items import Items, ItemSource
from sshmr.sweep.options import SweepOptions
from sshmr.sweep.outcomes import ItemProblem, Outcome, Outcomes
from sshmr.sweep.program import SweepJob
from sshmr.worker import errors as worker_errors
from sshmr.worker.unpickling import settings

WAIT_SECONDS = 0.2  # also lets in a Ctrl-C that the kernel gave to another thread
GRACE_SECONDS = 1  # for tasks that have sent all their results, and whose processes may stay
REDRAW_SECONDS = 0.2
LOG_SECONDS = 30  # where stderr is a file, which keeps every line


@contextmanager
def in_background(
    code: pickling.Code,
    where: Client | Cluster,
    items: ItemSource,
    outcomes: Outcomes,
    options: SweepOptions,
) -> Iterator[None]:
    """Runs a sweep's job in a thread, so that it goes on while the caller works on a result.

    Leaving the block ends the job, and waits for its hosts to be tidied.
    """
    checkpoint = items.checkpoint
    record = record_for(checkpoint, where, code) if checkpoint and code.job.detach else None
    kind = DetachedJob if record else SweepJob

    def serve() -> None:
        try:
            with shipped(code, where, its_record := record or JobRecord.create()) as job:
                run_job(where, job, lambda fleet: kind(fleet, items, outcomes, options), its_record)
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
        outcomes.wake_job()
        # The garbage collector may close the generator in a thread that the job needs.
        while thread.is_alive() and not threading.current_thread().name.startswith("sshmr-"):
            thread.join(WAIT_SECONDS)

    pid, thread = os.getpid(), threading.Thread(target=serve, name="sshmr-sweep", daemon=True)
    atexit.register(stop)  # a script may end with the generator half read
    thread.start()
    try:
        yield
        thread.join(GRACE_SECONDS)
    finally:
        stop()
        atexit.unregister(stop)


def _progress_bar(total: int, outcomes: Outcomes, stack: ExitStack) -> Callable[[], None]:
    """Starts a line on stderr, and returns the function that brings it up to date."""
    from tqdm import tqdm

    pause = REDRAW_SECONDS if sys.stderr.isatty() or "ipykernel" in sys.modules else LOG_SECONDS
    bar = tqdm(
        total=total, initial=outcomes.count, unit="item", smoothing=0, miniters=0, mininterval=pause
    )
    stack.enter_context(bar)

    def show() -> None:
        bar.postfix = f"{outcomes.failures:,} failed" if outcomes.failures else None
        bar.update(outcomes.count - bar.n)

    return show


class Sweep:
    def __init__(
        self,
        function: Callable[[Any], Any],
        items: Iterable[Any],
        ordered: bool,
        errors: str,
        checkpoint: object,
        options: SweepOptions,
        detach: bool = False,
    ) -> None:
        """Checks the call, and takes the function as it is now. Nothing runs yet."""
        if not callable(function):
            raise UsageError("the function comes first", next="call map(function, items)")
        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            raise UsageError(
                f"map needs an iterable of items, not {type(items).__name__}",
                next="give a list; scattered data goes to map_reduce",
            )
        if errors not in ("raise", "return"):
            raise UsageError(f'errors= is "raise" or "return", not {errors!r}')
        if detach and (checkpoint is None or options.job.task_timeout or options.job.speculate):
            rule = "needs checkpoint=, and takes no task_timeout= or speculate="
            raise UsageError(f"detach=True {rule}")
        self._options, self._job = options, replace(options.job, detach=bool(detach))
        self._ordered, self._raises = ordered, errors == "raise"
        self._items = taken = Items(items, not ordered)
        self._code = pickling.Code(options.whole(function), self._job, taken.classes, taken.values)
        taken.are_seeds = self._code.is_random
        if checkpoint is not None:
            self._open_checkpoint(Path(flags.absolute_path("checkpoint=", checkpoint)), function)

    def _open_checkpoint(self, folder: Path, function: Callable[[Any], Any]) -> None:
        job, payload, deciding = self._code.job, Payload(self._job).digest, settings.deciding()
        given = payload, short_digest(list(job.packages)), sorted(job.env.items()), deciding
        call, seeds = pickling.job_fingerprints((function, given))
        self._items.checkpoint = checkpoint = Checkpoint(folder, call, seeds, self._code.may_draw)
        checkpoint.warn_of_other_seeds()
        if not (old_files := format1.files_in(folder)):
            return
        if not (job.packages or deciding or self._code.is_random):
            self._items.old_files = format1.proven(old_files, function, payload, job.env)
        if not self._items.old_files and checkpoint.is_new:
            warnings.warn(
                f"{folder} has results of an earlier sshmr, which did not record enough to prove "
                "that they are of this code and these packages: the items are computed again, "
                "and the old files stay",
                stacklevel=4,
            )

    def results(self, where: Client | Cluster, progress: bool) -> Generator[Any, None, None]:
        code, items, total = self._code, self._items, len(self._items)
        outcomes = Outcomes(self._ordered, self._raises)
        with ExitStack() as stack:
            if items.checkpoint:
                stack.enter_context(closing(items.checkpoint))
            # The packages' versions, on which stored results depend, are chosen for the hosts.
            needs_hosts = items.checkpoint and self._job.packages and total
            is_complete = not (needs_hosts or items.look_up({}, outcomes).unsettled)
            show = _progress_bar(total, outcomes, stack) if progress else lambda: None
            if not is_complete:
                stack.enter_context(in_background(code, where, items, outcomes, self._options))
            left = total
            while left:
                left -= len(taken := outcomes.take(WAIT_SECONDS))
                outcomes.warn()
                for position, outcome in taken:
                    show()
                    if self._ordered:  # no variable may keep a result while the next is decoded
                        yield self._result(position, outcome)
                    else:
                        yield items[position], self._result(position, outcome)
                show()
        outcomes.warn()

    def _result(self, position: int, outcome: Outcome) -> Any:
        if not isinstance(outcome, ItemProblem):
            try:
                return self._items.decode(position, outcome, self._options.is_trusted)
            except worker_errors.Failure as error:
                outcome = ItemProblem("", error.message, error.details)
        failed = results.item_failed("the item", self._items[position], position, outcome)
        failed.__cause__ = results.raised(outcome, self._items.classes, self._options.is_trusted)
        if self._raises:
            raise failed
        return failed
