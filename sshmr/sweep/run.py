"""The caller's side of a sweep: a generator, with the job running behind it."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sshmr.coordinator.client import Client
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.lifecycle import Factory, run_job
from sshmr.errors import Interrupted, JobFailed, UsageError
from sshmr.inventory import Cluster
from sshmr.job import flags, pickling
from sshmr.job.packages.resolution import requirements_key
from sshmr.job.payload import Payload
from sshmr.shipping import shipped
from sshmr.store.record import JobRecord
from sshmr.sweep import format1, results
from sshmr.sweep.batches import Batcher
from sshmr.sweep.checkpoint import Checkpoint
from sshmr.sweep.detached import DetachedJob, record_for
from sshmr.sweep.items import Items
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
    program: Factory[None],
    outcomes: Outcomes,
    record: JobRecord | None = None,
) -> Iterator[None]:
    """Runs a sweep's job in a thread, so that it goes on while the caller works on a result.

    Leaving the block ends the job, and waits for its hosts to be tidied.
    """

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
        self._checkpoint: Checkpoint | None = None
        self._old_files: list[Path] = []  # in format 1, with results that still hold
        self._items = taken = Items(items, not ordered)
        self._code = pickling.Code(function, self._job, taken.classes, taken.values)
        if checkpoint is not None:
            self._open_checkpoint(Path(flags.absolute_path("checkpoint=", checkpoint)), function)
        taken.checkpoint, taken.are_seeds = self._checkpoint, self._code.is_random

    def _open_checkpoint(self, folder: Path, function: Callable[[Any], Any]) -> None:
        job, payload, deciding = self._code.job, Payload(self._job).digest, settings.deciding()
        given = payload, requirements_key(job.packages), sorted(job.env.items()), deciding
        call, seeds = pickling.job_fingerprints((function, given))
        self._checkpoint = Checkpoint(folder, call, seeds, self._code.may_draw)
        self._checkpoint.warn_of_other_seeds()
        if not (old_files := format1.files_in(folder)):
            return
        if not (job.packages or deciding or self._code.is_random):
            self._old_files = format1.proven(old_files, function, payload, job.env)
        if not self._old_files and self._checkpoint.is_new:
            warnings.warn(
                f"{folder} has results of an earlier sshmr, which did not record enough to prove "
                "that they are of this code and these packages: the items are computed again, "
                "and the old files stay",
                stacklevel=4,
            )

    def _look_up(self, outcomes: Outcomes, versions: Mapping[str, Iterable[str]]) -> Batcher:
        """Passes on the stored results, and returns the other items."""
        packages = pickling.fingerprint({name: sorted(versions[name]) for name in sorted(versions)})
        stored, total = self._items.look_up(packages, self._old_files), len(self._items)
        outcomes.put(stored.items())
        return Batcher([n for n in range(total) if n not in stored] if stored else range(total))

    def results(self, where: Client | Cluster, progress: bool) -> Generator[Any, None, None]:
        items, total = self._items, len(self._items)
        outcomes = Outcomes(self._ordered, self._raises)
        with ExitStack() as stack:
            if self._checkpoint:
                stack.enter_context(closing(self._checkpoint))
            # The packages' versions, on which stored results depend, are chosen for the hosts.
            needs_hosts = self._checkpoint and self._job.packages and total
            batcher = None if needs_hosts else self._look_up(outcomes, {})
            show = _progress_bar(total, outcomes, stack) if progress else lambda: None
            if batcher is None or batcher.unsettled:
                stack.enter_context(self._job_running(where, batcher, outcomes))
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

    def _job_running(
        self, where: Client | Cluster, batcher: Batcher | None, outcomes: Outcomes
    ) -> AbstractContextManager[None]:
        def look_up(fleet: Fleet) -> Batcher:
            versions = fleet.packages.digests() if fleet.packages else {}
            return batcher or self._look_up(outcomes, versions)

        def program(fleet: Fleet) -> SweepJob:
            kind = DetachedJob if record else SweepJob
            return kind(fleet, self._items, look_up, outcomes, self._options)

        checkpoint = self._checkpoint if self._job.detach else None
        record = record_for(checkpoint, where) if checkpoint else None
        return in_background(self._code, where, program, outcomes, record)
