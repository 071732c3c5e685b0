"""`concurrent.futures.Executor` on a client's hosts.

    submit ─> Calls ─> SweepJob on the client's loop ─> hosts
    futures <─ the generation's thread <─ Outcomes <─┘

A generation is one sweep without an end. Its job holds the functions and modules that calls have
needed so far. A call that needs more, or finds a value rebound or a file changed, starts the
next generation, and the last one ends when its calls have.
"""

import concurrent.futures
import concurrent.futures.process
import concurrent.futures.thread  # whose exit handler must come after ours
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from sshmr.coordinator.client import Client
from sshmr.errors import SshmrError, UsageError
from sshmr.executor.freezing import CallFreezer
from sshmr.executor.generation import Generation
from sshmr.job.pickling import Code
from sshmr.job.pickling.items import may_reuse_items, paths_in
from sshmr.job.pickling.pickler import Call
from sshmr.sweep.options import SweepOptions
from sshmr.worker.unpickling.calls import Caller
from sshmr.worker.unpickling.paths import MAX_FILES
from sshmr.worker.unpickling.settings import SameVersion

T = TypeVar("T")
KEPT_DEFINITIONS = 64
MOST_GENERATIONS = 16  # at once. Beyond that, submit waits

_open: weakref.WeakSet["ClientExecutor"] = weakref.WeakSet()


def _finish_all() -> None:
    for executor in list(_open):
        executor.shutdown()


threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_open.clear)


class ClientExecutor(concurrent.futures.Executor):
    def __init__(
        self,
        client: Client,
        options: SweepOptions,
        initializer: Callable[..., object] | None,
        initargs: Iterable[object],
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        self._client, self._options = client, options
        self._initializer = initializer and partial(initializer, *initargs)
        self._lock, self._freezer = threading.RLock(), CallFreezer(client)
        self._needed: dict[object, object] = {}  # definitions by their code, and paths
        self._generations: list[Generation] = []
        self._is_shut_down = False
        self._in_map = 0  # the thread whose `map` has looked at the data files for all its calls
        weakref.finalize(self, _close_all, self._generations).atexit = False
        _open.add(self)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._client.check_usable()
            if self._generations and self._generations[-1].broken:
                raise self._generations[-1].broken
            self._close_if_stale()
            future: Future[Any] = Future()
            try:
                call = self._freezer.freeze_call(fn, args, kwargs)
                paths = _paths(list(filter(_is_brief, [*args, *kwargs.values()])))
                generation = self._generation_for([*call.frozen.definitions, *paths])
            except SshmrError as error:
                future.set_exception(error)
            else:
                generation.add(future, call)
            return future

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], **options: Any) -> Iterator[T]:
        with self._lock:  # or each new path would start a generation
            self._close_if_stale()
            paths = _paths(one for one in iterables if isinstance(one, list | tuple))
            if paths and not self._is_shut_down:
                self._generation_for(paths)
        self._in_map = 0 if any(map(may_reuse_items, iterables)) else threading.get_ident()
        try:
            return super().map(fn, *iterables, **options)
        finally:
            self._in_map = 0

    def _close_if_stale(self) -> None:
        is_due = self._generations and self._in_map != threading.get_ident()
        if is_due and not self._generations[-1].has_current_data():
            self._generations[-1].close()

    def _generation_for(self, needs: list[Any]) -> Generation:
        needs = [one for one in needs if type(one) is not SameVersion]
        wanted = {getattr(one, "__code__", one): one for one in needs}
        latest = self._generations[-1] if self._generations else None
        if latest is not None and latest.is_current and wanted.keys() <= self._needed.keys():
            return latest
        paths = sum(isinstance(one, str) for one in self._needed)
        earlier = dict(list(self._needed.items())[-(KEPT_DEFINITIONS + min(paths, MAX_FILES)) :])
        try:
            code = self._code(needed := earlier | wanted)
        except UsageError:  # perhaps for a function that is no longer used
            code = self._code(needed := wanted)
        self._needed, definitions = needed, list(needed.values())
        _close_all(self._generations)
        self._generations[:] = [one for one in self._generations if one.is_alive()]
        for oldest in self._generations[: 1 - MOST_GENERATIONS]:
            oldest.wait()
        latest = Generation(self._client, self._options, code, definitions, self._generations)
        self._generations.append(latest)
        return latest

    def _code(self, needed: dict[object, object]) -> Code:
        caller = Call(Caller, list(needed.values()), self._initializer, self._options.is_trusted)
        paths = [one for one in needed if isinstance(one, str)]
        return Code(self._options.whole(caller), self._options.job, [], paths)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
        _close_all(self._generations)
        for generation in self._generations if cancel_futures else ():
            generation.cancel_waiting()
        for generation in self._generations if wait else ():
            generation.wait()

    def terminate_workers(self) -> None:
        """Shuts down, and also ends the calls that are running."""
        self.shutdown(wait=False, cancel_futures=True)
        for generation in self._generations:
            generation.abandon()


def _close_all(generations: list[Generation]) -> None:
    for generation in generations:
        generation.close()


def _is_brief(argument: object) -> bool:
    """Whether it is worth a search for paths at each call."""
    return not isinstance(argument, list | tuple | set | dict) or len(argument) <= KEPT_DEFINITIONS


def _paths(values: Iterable[object]) -> list[str]:
    """Returns those of the texts that name something in the current folder."""
    here = os.path.join(os.getcwd(), "")
    existing = filter(os.path.exists, paths_in(values))
    return [path for path in existing if os.path.abspath(path).startswith(here)]
