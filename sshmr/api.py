"""The library. It prints only what a sweep's function does, and raises `sshmr.errors`."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from sshmr.coordinator import client as coordinator
from sshmr.errors import UsageError
from sshmr.inventory import Cluster, choose_cluster
from sshmr.job.flags import INPUT, OUTPUT, several
from sshmr.job.options import job_flags, make_job
from sshmr.library import Data, PathLike, Scattered, reduce_data, run_steps
from sshmr.library import Result as Result
from sshmr.query.table import Table as Table
from sshmr.store.record import JobRecord
from sshmr.sweep.options import SWEEP_OPTIONS, SweepOptions
from sshmr.worker.jobapi import Part, Step
from sshmr.worker.operators.records import Pair

if TYPE_CHECKING:
    from sshmr.executor import ClientExecutor
    from sshmr.query.definitions import Definitions

_NOT_FOR_DATA = [name for name, flag in job_flags().items() if flag.heading in (INPUT, OUTPUT)]


def run(
    job: PathLike | Step | Sequence[Step] | None = None,
    *,
    cluster: PathLike | None = None,
    hosts: str | Sequence[str] | None = None,
    spark: str | None = None,
    **options: Any,
) -> Result:
    """Runs a job file, steps, or functions and commands. The options are those of `sshmr run`."""
    _check_keywords(options)
    return run_steps(_cluster(cluster, hosts, spark), JobRecord.create(), job, options, spark=spark)


def map_reduce(
    data: Data,
    mapper: Part = None,
    reducer: Part = None,
    *,
    cluster: PathLike | None = None,
    hosts: str | Sequence[str] | None = None,
    **options: Any,
) -> list[Pair]:
    """Maps each item of `data`, keyed by its key or position. Returns the pairs in key order."""
    with Client(_cluster(cluster, hosts)) as client:
        return client.map_reduce(data, mapper, reducer, **options)


def map(
    function: Callable[[Any], Any],
    items: Iterable[Any],
    *,
    ordered: bool = True,
    errors: Literal["raise", "return"] = "raise",
    checkpoint: PathLike | None = None,
    progress: bool = False,
    detach: bool = False,
    cluster: PathLike | None = None,
    hosts: str | Sequence[str] | None = None,
    **options: Any,
) -> Generator[Any, None, None]:
    """Yields `function(item)` for each item, in order and as soon as it can.

    Without `ordered` it yields `(item, result)` as they finish. A failure raises `ItemFailed`, or
    with `errors="return"` is yielded in the result's place. With a `checkpoint` folder, the same
    call made again computes only what is missing, and with `detach` the hosts go on meanwhile.
    """
    from sshmr.sweep.run import Sweep

    _check_keywords(options, "trusted")
    where = _cluster(cluster, hosts)
    checked = SweepOptions.of(where, options)
    sweep = Sweep(function, items, ordered, errors, checkpoint, checked, detach)
    return sweep.results(where, progress)


def sql(
    query: str,
    *,
    cluster: PathLike | None = None,
    hosts: str | Sequence[str] | None = None,
    **options: Any,
) -> Table:
    """Answers one SELECT over the hosts' files. The options are those of `sshmr sql`."""
    with Client(_cluster(cluster, hosts)) as client:
        return client.sql(query, **options)


def connect(
    *, cluster: PathLike | None = None, hosts: str | Sequence[str] | None = None, **options: Any
) -> Client:
    """A client that keeps its logins and workers over many jobs. Options apply to each of them."""
    client = Client(_cluster(cluster, hosts), options)
    try:
        client._client.log_in(make_job(host_timeout=options.get("host_timeout")).host_timeout)
    except BaseException:
        client.close()
        raise
    return client


def _cluster(
    cluster: PathLike | None, hosts: str | Sequence[str] | None, spark: str | None = None
) -> Cluster:
    if not isinstance(cluster, str | os.PathLike | None):
        raise UsageError("cluster= is the path of an inventory", next="list hosts as hosts=")
    names = hosts if isinstance(hosts, str | None) else ",".join(hosts)
    return choose_cluster(cluster, names, spark)


class Client(AbstractContextManager["Client"]):
    """Runs jobs on one cluster, from any number of threads. `sshmr.connect` makes one."""

    def __init__(self, cluster: Cluster, defaults: Mapping[str, Any] | None = None) -> None:
        _check_keywords(defaults or {}, "trusted")
        self._client = coordinator.Client(cluster, lasting=defaults is not None)
        self._defaults = dict(defaults or {})

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Interrupts the jobs that are still running, and ends every worker."""
        self._client.close()

    def run(self, job: PathLike | Step | Sequence[Step] | None = None, **options: Any) -> Result:
        """As `sshmr.run`."""
        options = self._with_defaults(options, job_flags())
        return run_steps(self._client, JobRecord.create(), job, options)

    def map_reduce(
        self,
        data: Data,
        mapper: Part = None,
        reducer: Part = None,
        *,
        combiner: Part = None,
        **options: Any,
    ) -> list[Pair]:
        """As `sshmr.map_reduce`."""
        if callable(data) and not isinstance(data, Iterable):
            raise UsageError("the data comes first", next="call map_reduce(data, mapper, reducer)")
        for name in _NOT_FOR_DATA:
            if options.get(name):
                raise UsageError(f"{name}= has no meaning for data in memory", next="use run")
        step = Step(mapper, reducer, combiner)
        return reduce_data(self._client, data, step, self._with_defaults(options, job_flags()))

    def scatter(self, data: Data) -> Scattered:
        """Sends the items to the hosts now, so that `map_reduce` can use them again and again."""
        self._client.check_usable()
        return Scattered(self._client, data)

    def map(
        self,
        function: Callable[[Any], Any],
        items: Iterable[Any],
        *,
        ordered: bool = True,
        errors: Literal["raise", "return"] = "raise",
        checkpoint: PathLike | None = None,
        progress: bool = False,
        detach: bool = False,
        **options: Any,
    ) -> Generator[Any, None, None]:
        """As `sshmr.map`."""
        from sshmr.sweep.run import Sweep

        checked = SweepOptions.of(self._client.cluster, self._with_defaults(options, SWEEP_OPTIONS))
        sweep = Sweep(function, items, ordered, errors, checkpoint, checked, detach)
        return sweep.results(self._client, progress)

    def executor(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        **options: Any,
    ) -> ClientExecutor:
        """A `concurrent.futures.Executor` on the hosts. The options are those of `map`."""
        from sshmr.executor import ClientExecutor

        checked = self._for_executor(max_workers, options)
        return ClientExecutor(self._client, checked, initializer, initargs)

    def joblib(self, **options: Any) -> Any:
        """A backend for `joblib.parallel_config`. The options are those of `executor`."""
        from sshmr.executor.joblib import JoblibBackend

        self.executor(**options)  # which checks them
        slots = self._client.count_slots(options.get("slots") or self._defaults.get("slots"))
        return JoblibBackend(lambda: self.executor(**options), slots)

    def _for_executor(self, max_workers: int | None, options: Mapping[str, Any]) -> SweepOptions:
        """An executor starts jobs as it goes, so by default a host that is away holds none up."""
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        given = {"allow_partial": True, "host_timeout": 15}
        given |= self._with_defaults(options, SWEEP_OPTIONS)
        return SweepOptions.of(self._client.cluster, given)._replace(max_workers=max_workers)

    def sql(self, query: str, *, spark: str | None = None, **options: Any) -> Table:
        """As `sshmr.sql`."""
        from sshmr.query.job import OPTIONS, fetch, refuse_spark

        refuse_spark(spark)
        return fetch(self._client, query, self._definitions, self._with_defaults(options, OPTIONS))

    @cached_property
    def _definitions(self) -> Definitions:
        from sshmr.query.definitions import Definitions

        return Definitions()

    def _with_defaults(self, options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
        """Adds the client's options that the job knows. Its own replace them, but packages add."""
        self._client.check_usable()
        _check_keywords(options, *known)
        defaults = {name: value for name, value in self._defaults.items() if name in known}
        merged = {**defaults, **options}
        if shared := defaults.get("packages"):
            own = options.get("packages") or ()
            merged["packages"] = several("--with", shared) + several("--with", own)
        return merged


def _check_keywords(options: Mapping[str, object], *others: str) -> None:
    for name in options.keys() - job_flags().keys() - set(others):
        raise TypeError(f"sshmr has no option {name!r}")
