"""A backend for joblib. Each call of `Parallel` gets an executor, and so the values of its time."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib._parallel_backends import ParallelBackendBase, SequentialBackend

from sshmr.executor import ClientExecutor
from sshmr.executor.freezing import in_one_piece


class JoblibBackend(ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, new_executor: Callable[[], ClientExecutor], slots: int) -> None:
        super().__init__()
        self._new_executor, self._slots = new_executor, slots
        self._executors: list[ClientExecutor] = []  # the last is in use. Calls may be nested
        self._users = 0

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """For 1, joblib runs the calls itself, so a share of the hosts is never less than 2."""
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        n_jobs = n_jobs or self.default_n_jobs
        return n_jobs if n_jobs > 0 else max(2, self._slots + 1 + n_jobs)

    def start_call(self) -> None:
        self._executors.append(self._new_executor())
        self._users += 1

    def stop_call(self) -> None:
        self._users -= 1
        while self._executors and not self._users:
            self._executors.pop().terminate_workers()  # what still runs is of a call that failed

    def submit(self, func: Any, callback: Callable[[Any], object] | None = None) -> Future[Any]:
        func.items = [(f, tuple(map(in_one_piece, args)), kwargs) for f, args, kwargs in func.items]
        future = self._executors[-1].submit(func)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def get_nested_backend(self) -> tuple[Any, None]:
        return SequentialBackend(nesting_level=(self.nesting_level or 0) + 1), None
