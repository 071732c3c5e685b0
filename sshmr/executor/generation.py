"""One of an executor's jobs, with the thread that resolves its futures."""

import threading
import time
from concurrent.futures import BrokenExecutor, Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any

from sshmr.coordinator.client import Client
from sshmr.errors import JobFailed
from sshmr.executor.freezing import FrozenCall
from sshmr.job import pickling
from sshmr.job.pickling.pickler import Call
from sshmr.sweep import results
from sshmr.sweep.checkpoint import Stored
from sshmr.sweep.items import ItemSource
from sshmr.sweep.options import SweepOptions
from sshmr.sweep.outcomes import ItemProblem, Outcome, Outcomes
from sshmr.sweep.run import WAIT_SECONDS, in_background
from sshmr.worker.errors import Failure
from sshmr.worker.unpickling.calls import definition

SECOND_CHANCE_SECONDS = 300  # after which a new job tries the hosts that were lost or sick


class Generation(ItemSource):
    def __init__(
        self,
        client: Client,
        options: SweepOptions,
        code: pickling.Code,
        definitions: list[Any],
        earlier: list["Generation"],
    ) -> None:
        self._calls_ahead = [one._calls for one in earlier]
        self._options, self._code, self._definitions = options, code, definitions
        is_local = all(host.is_local for host in client.cluster.hosts)
        self.has_current_data = code.project.watch_data(is_local)
        self._places = {id(one): index for index, one in enumerate(definitions)}
        self.classes, self.is_open = code.classes, True
        self.broken: BrokenExecutor | None = None
        self._calls: dict[int, tuple[Future[Any], FrozenCall]] = {}  # that have no outcome yet
        self._count, self._lock = 0, threading.Lock()
        self._error: BaseException | None = None  # that ended the job
        self._outcomes = Outcomes(ordered=False, stops_at_failure=False)
        self._thread = threading.Thread(target=self._serve, args=[client], daemon=True)
        self.is_alive = self._thread.is_alive
        self._thread.start()

    @property
    def is_current(self) -> bool:
        """Whether new calls should come here."""
        lacks_hosts = time.monotonic() - self._outcomes.lost_a_host > SECOND_CHANCE_SECONDS
        return self.is_open and not lacks_hosts and self._code.is_current()

    def add(self, future: Future[Any], call: FrozenCall) -> None:
        known = [
            Call(definition, self._places[id(one)]) if id(one) in self._places else one
            for one in call.frozen.definitions
        ]
        call = call._replace(frozen=call.frozen._replace(definitions=known))
        with self._lock:
            self._calls[self._count] = future, call
            self._count += 1
        if self._error:
            self._fail_all(self._error)
        self._outcomes.wake_job()

    def close(self) -> None:
        self.is_open = False
        self._outcomes.wake_job()

    def cancel_waiting(self) -> None:
        for future, _ in list(self._calls.values()):
            future.cancel()

    def abandon(self) -> None:
        self._outcomes.end(JobFailed("the executor's workers were terminated"))
        self.wait()

    def wait(self) -> None:
        while self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(WAIT_SECONDS)

    # What the job asks, on the client's loop

    def __len__(self) -> int:
        return self._count

    def has_room(self, batches: int) -> bool:
        """Leaves a worker for each call of the earlier generations, which get no more of them."""
        most = self._options.max_workers
        return not most or batches + sum(map(len, self._calls_ahead)) < most

    def start(self, position: int) -> bool:
        future = self._calls[position][0]
        return future.running() or future.set_running_or_notify_cancel()

    def kept_files(self, positions: list[int]) -> set[str]:
        return {digest for n in positions for digest in self._calls[n][1].digests}

    def dump(self, positions: list[int]) -> tuple[bytes, int]:
        labels = [b"%d" % n for n in positions] if self._code.is_random else None
        calls = [self._calls[n][1].frozen for n in positions]
        return pickling.dump_items(labels, calls, self.classes)

    # The thread

    def _serve(self, client: Client) -> None:
        outcomes = self._outcomes
        try:
            with in_background(self._code, client, self, outcomes, self._options):
                while self.is_open or self._calls:
                    for position, outcome in outcomes.take(WAIT_SECONDS):
                        self._resolve(position, outcome)
                    outcomes.warn()
        except BaseException as error:
            self._error, self.is_open = error, False
            self._fail_all(error)
        outcomes.warn()

    def _fail_all(self, error: BaseException) -> None:
        with self._lock:
            calls = [self._calls.popitem()[1] for _ in range(len(self._calls))]
        for future, call in reversed(calls):
            call.holds.close()
            with suppress(RuntimeError):  # its waiters have heard of its cancellation already
                if future.running() or future.set_running_or_notify_cancel():
                    future.set_exception(error)

    def _resolve(self, position: int, outcome: Outcome) -> None:
        future, call = self._calls.pop(position)
        call.holds.close()
        if future.cancelled():
            return
        is_trusted = self._options.is_trusted
        if not isinstance(outcome, ItemProblem):
            assert not isinstance(outcome, Stored)
            try:
                return future.set_result(results.decode_result(outcome, self.classes, is_trusted))
            except Failure as failure:
                outcome = ItemProblem("", failure.message, failure.details)
        if not (error := results.raised(outcome, self.classes, is_trusted)):
            error = results.item_failed("the call of", call.name, position, outcome)
            if outcome.error:
                error.advise("with trusted=True, the exception itself is raised")
        if type(error) is BrokenProcessPool and outcome.message.endswith("the initializer failed"):
            self.broken = error
        future.set_exception(error)
