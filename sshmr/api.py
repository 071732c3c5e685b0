"""The library. It prints nothing, and raises the errors of `sshmr.errors`."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from sshmr.coordinator import client as coordinator
from sshmr.coordinator import lifecycle
from sshmr.errors import JobFailed, UsageError
from sshmr.inventory import Cluster, choose_cluster
from sshmr.job import pickling
from sshmr.job.flags import INPUT, OUTPUT, paths, several
from sshmr.job.options import job_flags, make_job
from sshmr.query.table import Table as Table
from sshmr.store.record import JobRecord
from sshmr.worker.codec.keys import encode_key
from sshmr.worker.codec.values import decode_value, shipped_classes
from sshmr.worker.errors import Refusal
from sshmr.worker.jobapi import PARTS, Part, Step

PathLike = str | os.PathLike[str]
Pair = tuple[Any, Any]

_NOT_FOR_DATA = [name for name, flag in job_flags().items() if flag.heading in (INPUT, OUTPUT)]


@dataclass(frozen=True)
class Result:
    job_id: str
    complete: bool  # False only with allow_partial
    counters: dict[str, int]
    output: Path | None
    pairs: list[Pair] | None = field(repr=False)  # the result, where there is no output folder
    manifest: dict[str, Any] = field(repr=False)


def run(
    job: PathLike | Step | Sequence[Step] | None = None,
    *,
    cluster: PathLike | None = None,
    hosts: str | Sequence[str] | None = None,
    spark: str | None = None,
    **options: Any,
) -> Result:
    """Runs a job file, steps, or functions and commands. The options are those of `sshmr run`."""
    with Client(_cluster(cluster, hosts, spark)) as client:
        return client._run(JobRecord.create(), job, options, spark=spark)


def map_reduce(
    data: Mapping[Any, Any] | Iterable[Any],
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
    cluster: PathLike | None = None,
    hosts: str | Sequence[str] | None = None,
    **options: Any,
) -> Generator[Any, None, None]:
    """Yields `function(item)` for each item, in order and as soon as it can.

    Without `ordered` it yields `(item, result)` as they finish. A failure raises `ItemFailed`, or
    with `errors="return"` is yielded in the result's place. With a `checkpoint` folder, the same
    call made again computes only what is missing.
    """
    from sshmr.sweep.run import Sweep

    _check_keywords(options)
    sweep = Sweep(function, items, ordered, errors, checkpoint, options)
    return sweep.results(partial(Client, _cluster(cluster, hosts)), progress)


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
    return Client(_cluster(cluster, hosts), options)


def _cluster(
    cluster: PathLike | None, hosts: str | Sequence[str] | None, spark: str | None = None
) -> Cluster:
    if not isinstance(cluster, str | os.PathLike | None):
        raise UsageError("cluster= is the path of an inventory", next="list hosts as hosts=")
    return choose_cluster(
        cluster, hosts if isinstance(hosts, str | None) else ",".join(hosts), spark
    )


class Client(coordinator.Client):
    """Runs jobs on one cluster, from any number of threads. `sshmr.connect` makes one."""

    def __init__(self, cluster: Cluster, defaults: Mapping[str, Any] | None = None) -> None:
        _check_keywords(defaults or {})
        super().__init__(cluster, lasting=defaults is not None)
        self._defaults = dict(defaults or {})

    def run(self, job: PathLike | Step | Sequence[Step] | None = None, **options: Any) -> Result:
        """As `sshmr.run`."""
        return self._run(JobRecord.create(), job, options)

    def map_reduce(
        self,
        data: Mapping[Any, Any] | Iterable[Any],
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
        record = JobRecord.create()
        try:
            pairs = self._run(record, Step(mapper, reducer, combiner), options, data).pairs or []
        finally:
            record.remove()  # with the data gone, there is nothing to resume or look up
        if not options.get("top"):
            with suppress(Refusal):  # a reducer may yield keys that have no order
                pairs.sort(key=lambda pair: encode_key(pair[0]))
        return pairs

    def map(
        self,
        function: Callable[[Any], Any],
        items: Iterable[Any],
        *,
        ordered: bool = True,
        errors: Literal["raise", "return"] = "raise",
        checkpoint: PathLike | None = None,
        progress: bool = False,
        **options: Any,
    ) -> Generator[Any, None, None]:
        """As `sshmr.map`."""
        from sshmr.sweep.run import OPTIONS, Sweep

        given = {n: v for n, v in self._with_defaults(options).items() if n in (*OPTIONS, *options)}
        sweep = Sweep(function, items, ordered, errors, checkpoint, given)
        return sweep.results(lambda: nullcontext(self), progress)

    def sql(self, query: str, *, spark: str | None = None, **options: Any) -> Table:
        """As `sshmr.sql`."""
        from sshmr.query.job import OPTIONS, fetch, refuse_spark

        refuse_spark(spark)
        _check_keywords(options)
        defaults = {name: value for name, value in self._defaults.items() if name in OPTIONS}
        return fetch(self, query, defaults | options)

    def _with_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A job's options replace the client's, but its packages add to them."""
        _check_keywords(options)
        merged = {**self._defaults, **options}
        if shared := self._defaults.get("packages"):
            own = options.get("packages") or ()
            merged["packages"] = several("--with", shared) + several("--with", own)
        return merged

    def _run(
        self,
        record: JobRecord,
        job: PathLike | Step | Sequence[Step] | None,
        options: dict[str, Any],
        data: Mapping[Any, Any] | Iterable[Any] | None = None,
        spark: str | None = None,
    ) -> Result:
        classes: list[type] = []
        try:
            options = _with_results_as_input(self._with_defaults(options))
            if options.get("output") in (None, "-"):
                if options.get("output_format"):
                    raise UsageError(
                        "output_format= needs output=", next="or use the result's pairs"
                    )
                options["output_format"] = "pairs"
            options |= _code(record, job, options, data, classes)
            what = make_job(**options)
        except BaseException:
            record.remove()
            raise
        pairs: list[Pair] = []

        def consume(blocks: Iterator[bytes]) -> None:
            before = shipped_classes.set(classes)
            try:
                for block in blocks:
                    pairs.extend(builtins.map(decode_value, block[:-1].split(b"\n")))
            except Refusal as error:
                advice = "yield plain values, or import it here"
                raise JobFailed(error.message, next=advice) from None
            finally:
                shipped_classes.reset(before)

        if spark is None:
            manifest = lifecycle.start(self, record, what, consume)
        else:
            from sshmr.spark import run_on_spark

            manifest = run_on_spark(record, what, spark, consume)
        output = Path(what.output) if what.output else None
        complete, counters = manifest["complete"], manifest["counters"]
        return Result(record.id, complete, counters, output, None if output else pairs, manifest)


def _check_keywords(options: Mapping[str, object]) -> None:
    for name in options.keys() - job_flags().keys():
        raise TypeError(f"sshmr has no option {name!r}")


def _with_results_as_input(options: dict[str, Any]) -> dict[str, Any]:
    """input=result is --from."""
    given = several("input", options.get("input"))
    if not (results := [one for one in given if isinstance(one, Result)]):
        return options
    if not all(result.output for result in results):
        raise UsageError(
            "a result can be input only if its job had output=",
            next="pass its pairs to map_reduce",
        )
    patterns = [one for one in given if not isinstance(one, Result)]
    return options | {"input": patterns, "earlier": [result.output for result in results]}


def _code(
    record: JobRecord,
    job: PathLike | Step | Sequence[Step] | None,
    options: dict[str, Any],
    data: Mapping[Any, Any] | Iterable[Any] | None,
    classes: list[type],
) -> dict[str, Any]:
    """The options that carry the job's code. Takes functions out of `options`."""
    if any(callable(options.get(name)) for name in PARTS):
        if job is not None:
            raise UsageError("give either a job, or its mapper, combiner and reducer")
        job = Step(**{name: options.pop(name, None) for name in PARTS})
    if job is None or isinstance(job, str | os.PathLike):
        return {"script": job}
    steps: list[Any] = [job] if isinstance(job, Step) or callable(job) else list(job)
    if not steps or not all(isinstance(step, Step) for step in steps):
        raise UsageError(
            "a job is a path, a sshmr.Step or a list of them",
            next="give functions as mapper= and reducer=",
        )
    code: dict[str, Any] = {}
    if data is not None:
        pickling.store_data(folder := record.folder / "input", data, classes)
        code = {"upload": folder, "format": "whole", "in_memory": True, "resumable": False}
    code |= pickling.store_steps(record.folder, steps, classes)
    return {
        **code,
        "file": [*paths("--file", options.get("file") or ()), *pickling.support_files()],
    }
